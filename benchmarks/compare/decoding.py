"""From a whole file to a sample, for the peers that store files."""

import io
import math
import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from .job import Job
from .loading import Sample
from .workloads import CROP


def decoder(job: Job) -> Callable[[bytes], np.ndarray]:
    match job.settings["decoder"]:
        case "simplejpeg":
            import simplejpeg

            return simplejpeg.decode_jpeg
        case "torchvision":
            from torchvision.io import decode_image

            return lambda data: decode_image(torch.frombuffer(data, dtype=torch.uint8)).numpy().transpose(1, 2, 0)
        case "opencv":
            import cv2

            return lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        case "imagecodecs":
            from imagecodecs import png_decode

            return png_decode
        case "pillow":
            return lambda data: np.asarray(Image.open(io.BytesIO(data)))
        case "none":
            return lambda data: np.frombuffer(data, np.uint8).reshape(*job.sources.shapes[0], 3)
    raise ValueError(f"there is no decoder {job.settings['decoder']!r}")


def stored_bytes(job: Job, index: int) -> bytes:
    """What a peer that packs samples keeps of one: the file, or with codec=raw its pixels."""
    return job.sources.pixels(index).tobytes() if job.settings["codec"] == "raw" else job.sources.read(index)


def _resizer(name: str) -> Callable[[np.ndarray], np.ndarray]:
    if name == "opencv":  # its bilinear filter does not antialias, which the pixel error shows
        import cv2

        cv2.setNumThreads(0)
        return lambda pixels: cv2.resize(pixels, (CROP, CROP), interpolation=cv2.INTER_LINEAR)
    if name == "torchvision":
        from torchvision.transforms.v2.functional import resize

        return lambda pixels: resize(torch.from_numpy(pixels).permute(2, 0, 1), [CROP, CROP]).permute(1, 2, 0).numpy()
    raise ValueError(f"there is no resize {name!r}")


def _resized_crop_size(height: int, width: int) -> tuple[int, int]:
    """Distributed as RandomResizedCrop's, without the cost of drawing through torch."""
    while True:
        area, ratio = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            return rows, columns


def sampler(job: Job) -> Callable[[int, bytes], Sample]:
    """A function from a source's index and stored bytes to the workload's sample of it."""
    decode, sampling = decoder(job), job.workload.sampling
    resize = _resizer(job.settings["resize"]) if sampling == "resized crop" else None

    def sample(index: int, data: bytes) -> Sample:
        pixels = decode(data)
        height, width = pixels.shape[:2]
        if sampling == "whole":
            return pixels, (index, 0, 0, height, width)
        rows, columns = _resized_crop_size(height, width) if resize else (CROP, CROP)
        top, left = random.randint(0, height - rows), random.randint(0, width - columns)
        window = pixels[top : top + rows, left : left + columns]
        # A view would keep the whole photo in memory until its batch is full.
        return resize(window) if resize else window.copy("K"), (index, top, left, rows, columns)

    return sample
