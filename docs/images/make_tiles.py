"""Draws tiles.png from a generated landscape: python docs/images/make_tiles.py"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import tilestream as ts

SHADES = {
    0.0: (14, 52, 110),
    0.38: (30, 120, 185),
    0.46: (110, 205, 220),
    0.47: (245, 230, 175),
    0.5: (130, 190, 95),
    0.64: (50, 125, 70),
    0.8: (150, 135, 110),
    0.92: (250, 250, 250),
}


def landscape(width: int, height: int) -> Image.Image:
    rng = np.random.default_rng(3)
    relief = np.zeros((height // 2, width // 2), np.float32)
    for cells in (4, 8, 16, 32, 64, 128, 256, 512):
        noise = Image.fromarray(rng.standard_normal((cells, cells * 3 // 2), np.float32))
        relief += np.asarray(noise.resize(relief.shape[::-1])) / cells**1.1
    relief = (relief - relief.min()) / np.ptp(relief)
    colours = np.stack([np.interp(relief, list(SHADES), band) for band in zip(*SHADES.values(), strict=True)], axis=2)
    light = 1 + 60 * sum(np.gradient(relief)) * (relief > 0.47)
    return Image.fromarray((colours * light[..., None]).clip(0, 255).astype(np.uint8)).resize((width, height))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        landscape(6144, 3584).save(f"{folder}/coast.jpg", quality=92)
        ds = ts.ingest(folder, f"{folder}/store.zarr", progress=False)
        picture = ds.show(0, box=(1770, 3170, 224, 224)).to_pil()
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(
        Path(__file__).with_name("tiles.png"), optimize=True
    )
