"""Windows of Blosc tiles: by the kernel once it is ready, and by c-blosc where it is not, or does not take them.

c-blosc is that of imagecodecs, since the first call of numcodecs' fixes the program's multiprocessing start method.
"""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestream._codecs.base import Out, copy_pixels, select, stored_views
from tilestream._codecs.blosc.kernel import call
from tilestream._codecs.whole_tiles import decode_whole, padded_tiles
from tilestream._format.zarr_metadata import BLOSC_COMPRESSOR, BLOSC_LEVEL, blosc_item_size, is_planar
from tilestream._index.base import TileBytes
from tilestream._kernels.linking import Kernel
from tilestream._kernels.loading import kernels
from tilestream._schema import box

_SIZES = struct.Struct("<4xI4xI")
"""In a chunk's header: its bytes when decoded, and as it is."""


@dataclass(frozen=True)
class BloscCodec:
    channels: int
    dtype: str
    side: int

    margin, max_shrink = 0, 1

    def decode_into(self, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
        if (kernel := kernels["blosc"]) and np.dtype(self.dtype).itemsize in call.ITEM_SIZES:
            if (decoded := self.run_kernel(kernel, windows, tiles, out)).all():
                return
            windows, tiles, out = select(windows, tiles, out, ~decoded)
        self.run_twin(windows, tiles, out)

    def run_twin(self, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
        decode_whole(self._stack, self.side, self.channels * np.dtype(self.dtype).itemsize, windows, tiles, out)

    def run_kernel(self, kernel: Kernel, windows: np.ndarray, tiles: TileBytes, out: Out) -> np.ndarray:
        """Whether each window was decoded. Outputs of other channels or another dtype take a second step."""
        dtype = np.dtype(self.dtype)
        if out[0].shape[-1] != self.channels or out[0].dtype != dtype:
            own = [np.zeros((*array.shape[:2], self.channels), dtype) for array in out]
            decoded = self.run_kernel(kernel, windows, tiles, own)
            for pixels, target in zip(own, out, strict=True):
                copy_pixels(pixels, target)
            return decoded
        records, spans = _records(windows, out, self.channels), tiles.addresses()
        scratch = np.empty(call.scratch_bytes(self.side**2 * self.channels * dtype.itemsize), np.uint8)
        tables = records.ctypes.data, len(records), spans.ctypes.data, len(spans)
        shape = self.side, self.channels, dtype.itemsize, is_planar(self.dtype, self.channels)
        kernel["decode_blosc"](*tables, *shape, scratch.ctypes.data)
        return records["decoded"] != 0

    def _stack(self, tiles: TileBytes) -> np.ndarray:
        chunks, side = list(tiles), self.side
        values = np.empty((len(chunks), side * side * self.channels), self.dtype)
        for chunk, own in zip(chunks, values.view(np.uint8), strict=True):
            _decompress(chunk, own.data)
        if is_planar(self.dtype, self.channels):
            return values.reshape(-1, self.channels, side, side).transpose(0, 2, 3, 1)
        return values.reshape(-1, side, side, self.channels)


def _decompress(chunk: bytes, out: memoryview) -> None:
    import imagecodecs

    if len(chunk) < _SIZES.size or _SIZES.unpack_from(chunk) != (len(out), len(chunk)):  # c-blosc trusts the second
        raise ValueError("a chunk of another size than its array's")
    try:
        imagecodecs.blosc_decode(chunk, numthreads=1, out=out)
    except RuntimeError as error:
        raise ValueError(f"a chunk that Blosc cannot decode ({error})") from error


def _records(windows: np.ndarray, out: Out, channels: int) -> np.ndarray:
    records, found = np.empty(len(windows), call.BLOSC_WINDOW), stored_views(out, windows["orientation"])
    if ((found["size"] != box.sizes(windows["decoded"])) | (found["channels"] != channels)[:, None]).any():
        raise AssertionError("an output does not fit its window, which is a bug in tilestream")
    records["box"], records["out"], records["strides"] = windows["decoded"], found["address"], found["strides"]
    records["first_tile"] = windows["tile_count"].cumsum() - windows["tile_count"]
    return records


def encode_blosc(pixels: np.ndarray, side: int) -> list[bytes]:
    """Row by row."""
    dtype, items = pixels.dtype.newbyteorder("<"), f"u{blosc_item_size(pixels.dtype)}"
    axes = (2, 0, 1) if is_planar(dtype, pixels.shape[2]) else (0, 1, 2)
    tiles = (np.ascontiguousarray(tile.transpose(axes), dtype) for tile in padded_tiles(pixels, side))
    return [_compress(tile.view(items)) for tile in tiles]


def _compress(items: Any) -> bytes:
    """An array, in one block if c-blosc lets it, which is up to a megabyte."""
    import imagecodecs

    options: Any = {"compressor": BLOSC_COMPRESSOR, "shuffle": "shuffle", "blocksize": items.nbytes, "numthreads": 1}
    return bytes(imagecodecs.blosc_encode(items, BLOSC_LEVEL, **options))
