"""Runs a build of the Blosc kernel on sound and on damaged tiles. A checked build kills its process at a stray access.

python -m tests.format.blosc_fuzz OBJECT_FILE ROUNDS
"""

import sys
from pathlib import Path

import imagecodecs
import numpy as np

from tests.format.kernel_fuzz import GUARD, damaged
from tests.support.pictures import photo
from tilestream._codecs.blosc.codec import BloscCodec, encode_blosc
from tilestream._codecs.tiled_window import TILED_WINDOW
from tilestream._index.base import TileBytes
from tilestream._kernels.linking import link
from tilestream._schema import orientation


def random_bytes(rng, count):
    """Stretches of noise, of a photo, and of patterns with any period, for literals and matches of all lengths."""
    pieces, longest = [], int(rng.choice([30, 700, 1 << 20]))
    for length in rng.integers(1, longest, 60):
        period = np.frombuffer(rng.bytes(int(rng.choice([rng.integers(1, 40), length]))), np.uint8)
        pieces.append(np.resize(photo(40, 40) // 16 if rng.random() < 0.2 else period, min(length, count)))
        if sum(map(len, pieces)) > count:
            break
    return np.resize(np.concatenate(pieces), count)


def random_image(rng):
    """Some have tiles of several blocks, the last of which is short and therefore not split."""
    dtype = np.dtype(rng.choice(["uint8", "uint8", "uint8", "uint16", "uint16", "float32", "int64"]))
    side, channels = int(rng.choice([16, 48, 64, 176])), int(rng.choice([1, 2, 3, 3, 4, 4, 5]))
    shape = (*rng.integers(side // 2, side + 70, 2), channels)
    pixels = random_bytes(rng, np.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    tiles = encode_blosc(pixels, side)
    if rng.random() < 0.5:
        values = [np.frombuffer(imagecodecs.blosc_decode(tile), f"u{dtype.itemsize}") for tile in tiles]
        tiles = [imagecodecs.blosc_encode(own, 9, compressor="lz4", shuffle=1, blocksize=128) for own in values]
    return pixels, BloscCodec(channels, dtype.name, side), tiles


def random_window(rng, pixels, side, tiles):
    spans = []
    for size in pixels.shape[:2]:
        start = int(rng.choice([0, size - 1, rng.integers(size), rng.integers(size)]))
        spans.append((start, int(rng.choice([size, rng.integers(start, size) + 1]))))
    rows, columns = (range(start // side, (stop - 1) // side + 1) for start, stop in spans)
    (y0, y1), (x0, x1) = spans
    return (y0, x0, y1, x1), [tiles[y * -(-pixels.shape[1] // side) + x] for y in rows for x in columns]


def decode(run, codec, box, tiles, turn, layout):
    """The bytes of the window as stored, or None. It is written turned, amid values that must not change."""
    height, width = (box[2] - box[0], box[3] - box[1])[:: -1 if turn > 4 else 1]
    if layout == "planes":
        memory = np.full((codec.channels, height + 2, width + 2), GUARD, codec.dtype).transpose(1, 2, 0)
    else:
        memory = np.full((height + 2, width + 2, codec.channels + (layout == "spaced")), GUARD, codec.dtype)
    out, window = memory[1:-1, 1:-1, : codec.channels], np.zeros(1, TILED_WINDOW)
    window[["decoded", "tile_size", "tile_count", "orientation"]] = box, codec.side, len(tiles), turn
    decoded = run(window, TileBytes.of(tiles), [out])
    found, out[...] = orientation.stored(out, turn).tobytes(), GUARD
    assert (memory == GUARD).all()
    return found if decoded else None


def with_its_length(chunk):
    """So that a shortened chunk gets past the check of its header."""
    return chunk[:12] + len(chunk).to_bytes(4, "little") + chunk[16:] if len(chunk) > 16 else chunk


def run(kernel, rounds):
    def by_kernel(*arguments):
        return codec.run_kernel(kernel, *arguments).all()

    def by_twin(*arguments):
        try:
            codec.run_twin(*arguments)
        except ValueError:
            return False
        return True

    rng, refused, compared = np.random.default_rng(0), 0, 0
    for number in range(rounds):
        if number % 10 == 0:
            pixels, codec, tiles = random_image(rng)
        box, own = random_window(rng, pixels, codec.side, tiles)
        how = int(rng.choice([1, rng.integers(1, 9)])), rng.choice(["planes", "interleaved", "spaced"])
        expected = pixels[box[0] : box[2], box[1] : box[3]].tobytes()
        assert decode(by_kernel, codec, box, own, *how) == expected, f"round {number}"

        place = rng.integers(len(own))
        own[place] = damaged(rng, own[place])
        own[place] = with_its_length(own[place]) if rng.random() < 0.8 else own[place]
        found, expected = (decode(way, codec, box, own, *how) for way in (by_kernel, by_twin))
        assert None in (found, expected) or found == expected, f"round {number}"
        refused += found is None
        compared += None not in (found, expected)
    return refused, compared


if __name__ == "__main__":
    print(*run(link(Path(sys.argv[1]).read_bytes()), int(sys.argv[2])))
