"""Runs a build of the kernel on sound and on damaged tiles. A checked build kills its process at a stray access.

python -m tests.format.kernel_fuzz OBJECT_FILE ROUNDS
"""

import sys
from pathlib import Path

import numpy as np

from tests.support.pictures import jpeg, noise, photo, reference
from tilestream._codecs.jpeg import cut, splice
from tilestream._codecs.jpeg.codec import run_kernel
from tilestream._codecs.tiled_window import TILED_WINDOW
from tilestream._index.base import TileBytes
from tilestream._kernels.linking import link
from tilestream._kernels.views import views
from tilestream._schema import orientation

LAYOUTS = ["planes", "interleaved", "with alpha", "spaced"]
GUARD = 77


def random_image(rng):
    height, width = int(rng.choice([1, 9, 40, 100])), int(rng.choice([5, 31, 70, 300, 1100]))
    height, width = height + int(rng.integers(17)), width + int(rng.integers(17))
    pixels = noise(height, width, 3, seed=width) if rng.random() < 0.3 else photo(height, width, width)
    sampling, tile = int(rng.integers(4)), int(rng.choice([16, 48, 64, 256]))
    options = {"quality": int(rng.choice([3, 30, 75, 95, 100]))} | ({"subsampling": sampling} if sampling < 3 else {})
    file = jpeg(pixels if sampling < 3 else pixels[..., 0], **options)
    return reference(file), tile, cut.cut(file, tile)[1]


def random_window(rng, pixels, tile, tiles):
    """A box that is often at an edge, and the tiles under it and its margin."""
    spans = []
    for size in pixels.shape[:2]:
        start = int(rng.choice([0, size - 1, rng.integers(size), rng.integers(size)]))
        spans.append((start, int(rng.choice([size, rng.integers(start, size) + 1]))))
    rows, columns = (
        range(max(start - 1, 0) // tile, min(stop, size - 1) // tile + 1)
        for (start, stop), size in zip(spans, pixels.shape, strict=False)
    )
    (y0, y1), (x0, x1) = spans
    return (y0, x0, y1, x1), [tiles[y * -(-pixels.shape[1] // tile) + x] for y in rows for x in columns]


def decode(kernel, pixels, tile, box, tiles, turn, layout):
    """The window as stored, or None. It is written turned, amid bytes that must not change."""
    channels = pixels.shape[2] + (layout == "with alpha")
    size = (box[2] - box[0], box[3] - box[1])[:: -1 if turn > 4 else 1]
    if layout == "planes":
        memory = np.full((channels, size[0] + 2, size[1] + 2), GUARD, np.uint8).transpose(1, 2, 0)
    else:
        memory = np.full((size[0] + 2, size[1] + 2, channels + 2 * (layout == "spaced")), GUARD, np.uint8)
    out = orientation.stored(memory[1:-1, 1:-1, :channels], turn)
    window = np.array([(box, pixels.shape[:2], (tile, tile), len(tiles), 1, 1)], TILED_WINDOW)
    decoded = not len(run_kernel(kernel, window, views([out]), TileBytes.of(tiles)))
    found, out[...] = out.copy(), GUARD
    assert (memory == GUARD).all()
    assert not decoded or (found[..., pixels.shape[2] :] == 255).all()
    return found[..., : pixels.shape[2]] if decoded else None


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), rng.choice([30, 200, 700, 1 << 30]))))
        match rng.integers(6):
            case 0 | 1:
                data[at] ^= 1 << rng.integers(8)
            case 2:
                data[at] = rng.choice([0, 1, 0x11, 0x22, 0x7F, 0xFF])
            case 3:
                data[at : at + 40] = bytes([rng.choice([0, 0xFE, rng.integers(256)])]) * len(data[at : at + 40])
            case 4:
                data[at : at + rng.integers(3)] = rng.bytes(rng.integers(1, 3))
            case _:
                del data[at + 1 :]
    return bytes(data)


def equals_libjpeg_if_altered(kernel, rng, pixels, tile, first):
    """Other quantisation steps or coded bits often leave a valid JPEG, though perhaps of absurd coefficients."""
    steps, data = first.index(b"\xff\xdb", 4 + int.from_bytes(first[4:6])) + 5, bytearray(first)
    for _ in range(rng.integers(1, 9)):
        data[steps + rng.integers(64)] = rng.integers(1, 256)
    data[-rng.integers(3, 6)] ^= 1 << rng.integers(8) if rng.random() < 0.3 else 0
    box = (0, 0, min(pixels.shape[0], tile - 1), min(pixels.shape[1], tile) - 1)
    found = decode(kernel, pixels, tile, box, [bytes(data)], 1, "planes")
    try:
        expected = splice.one_window([bytes(data)], tile, box, pixels.shape[:2]).pixels(0)
    except ValueError:
        return False
    assert found is None or np.array_equal(found, expected)
    return found is not None


def run(kernel, rounds):
    rng, refused, compared = np.random.default_rng(0), 0, 0
    for number in range(rounds):
        if number % 20 == 0:
            pixels, tile, tiles = random_image(rng)
        box, own = random_window(rng, pixels, tile, tiles)
        how = int(rng.integers(1, 9)), LAYOUTS[rng.integers(4)]
        found = decode(kernel, pixels, tile, box, own, *how)
        assert np.array_equal(found, pixels[box[0] : box[2], box[1] : box[3]]), f"round {number}"

        place = rng.choice([0, rng.integers(len(own))])
        own[place] = damaged(rng, own[place])
        found = decode(kernel, pixels, tile, box, own, *how)
        refused += found is None
        compared += equals_libjpeg_if_altered(kernel, rng, pixels, tile, tiles[0])
    return refused, compared


if __name__ == "__main__":
    print(*run(link(Path(sys.argv[1]).read_bytes()), int(sys.argv[2])))
