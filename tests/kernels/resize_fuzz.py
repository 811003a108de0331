"""Resizes in random layouts, by a build of the kernel and by its twin. A checked build stops at a stray access.

python -m tests.kernels.resize_fuzz OBJECT_FILE ROUNDS
"""

import sys
from pathlib import Path

import numpy as np

from tilestream._kernels.linking import link
from tilestream._kernels.loading import kernels
from tilestream._read.filters import FILTERS, filter_into

GUARD = 77


def laid_out(rng, height, width, channels):
    """An image amid bytes that must not change: planar, interleaved or spaced."""
    if (layout := rng.integers(3)) == 0:
        memory = np.full((channels, height + 2, width + 2), GUARD, np.uint8).transpose(1, 2, 0)
    else:
        memory = np.full((height + 2, width + 2, channels + layout - 1), GUARD, np.uint8)
    return memory[1:-1, 1:-1, :channels], memory


def cases(rounds):
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        source, size = rng.choice([1, 8, 24, 58, 150], (2, 2)) + rng.integers(0, 10, (2, 2))
        channels = int(rng.choice([1, 2, 3, 3, 4, 5]))
        pixels = laid_out(rng, *source, channels)[0][:: rng.choice([1, 1, -1]), :: rng.choice([1, 1, -1])]
        pixels[...] = rng.integers(0, 256, pixels.shape) if rng.random() < 0.5 else rng.choice([0, 255], pixels.shape)
        box = np.sort(rng.random((2, 2)), axis=0) * source if rng.random() < 0.6 else np.array([(0, 0), source], float)
        yield pixels, box.ravel(), *laid_out(rng, *size, channels), rng.integers(1, 9), rng.choice(list(FILTERS))


def resized(pixels, box, out, memory, turn, method):
    filter_into([out], [pixels], np.zeros(1, int), box[None], np.array([turn]), method)
    found, out[...] = out.copy(), GUARD
    assert (memory == GUARD).all()
    return found


if __name__ == "__main__":
    kernel = link(Path(sys.argv[1]).read_bytes())
    for number, case in enumerate(cases(int(sys.argv[2]))):
        kernels["resize"] = kernel
        found = resized(*case)
        kernels["resize"] = None
        assert np.array_equal(found, resized(*case)), f"round {number}"
    print(number + 1)
