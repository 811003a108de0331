"""Windows of JPEG tiles: by the kernel once it is ready, and by libjpeg where it is not, or does not take them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilestream._arrays import expand
from tilestream._codecs.base import Out, copy_pixels, in_runs, select, window_views
from tilestream._codecs.jpeg.kernel import call
from tilestream._codecs.jpeg.splice import Splicer
from tilestream._codecs.jpeg.tile import MARGIN
from tilestream._index.base import TileBytes
from tilestream._kernels.linking import Kernel
from tilestream._kernels.loading import kernels
from tilestream._schema import box, orientation

_BYTES_A_PIXEL = 0.25  # about, while they are coded


@dataclass(frozen=True)
class JpegCodec:
    independent: bool
    """Whether each tile was coded alone and whole, so that chroma stops at its border."""

    max_shrink = 8

    @property
    def margin(self) -> int:
        return 0 if self.independent else MARGIN

    def decode_into(self, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
        kernel = kernels["jpeg"]
        left = (windows["shrink"] > 1) | (kernel is None)
        if kernel and len(rows := np.flatnonzero(~left)):
            records = _records(windows, out, rows)
            if self.independent:
                records, rows = _tile_by_tile(records, rows, windows["tile_count"][rows])
            left[rows[~run_kernel(kernel, records, tiles)]] = True
        if left.any():
            for run in in_runs(*select(windows, tiles, out, left), _BYTES_A_PIXEL):
                (_libjpeg_by_tile if self.independent else _libjpeg)(*run)


def run_kernel(kernel: Kernel, records: np.ndarray, tiles: TileBytes) -> np.ndarray:
    """Whether each `call.WINDOW` was decoded."""
    spans, scratch = tiles.addresses(), np.empty(call.SCRATCH_BYTES, np.uint8)
    kernel["decode_windows"](records.ctypes.data, len(records), spans.ctypes.data, len(spans), scratch.ctypes.data)
    return records["decoded"] != 0


def _records(windows: np.ndarray, out: Out, rows: np.ndarray) -> np.ndarray:
    """The kernel's, for some of the windows."""
    records, counts = np.empty(len(rows), call.WINDOW), windows["tile_count"]
    records["box"], records["image_size"] = windows["decoded"][rows], windows["image_size"][rows]
    records["tile"], records["first_tile"] = windows["tile_size"][rows, 0], (counts.cumsum() - counts)[rows]
    records["out"] = window_views(windows, out, rows, np.uint8)
    return records


class _Pieces(NamedTuple):
    """Windows of independent tiles, divided so that each tile is an image of its own."""

    owner: np.ndarray
    number: np.ndarray
    """Each piece's window, and its tile's place among that window's."""
    box: np.ndarray
    """In its tile."""
    corner: np.ndarray
    """In its window."""

    @classmethod
    def of(cls, boxes: np.ndarray, sides: np.ndarray, counts: np.ndarray) -> "_Pieces":
        owner, number, _ = expand(counts)
        near, far, side = box.starts(boxes)[owner], box.ends(boxes)[owner], sides[owner, None]
        across = (far[:, 1] - 1) // side[:, 0] - near[:, 1] // side[:, 0] + 1
        origin = (near // side + np.column_stack(np.divmod(number, across))) * side
        low, high = np.maximum(near - origin, 0), np.minimum(far - origin, side)
        return cls(owner, number, np.hstack([low, high]), origin + low - near)


def _tile_by_tile(records: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A record for each piece of these windows, and its window's row."""
    pieces = _Pieces.of(records["box"], records["tile"], counts)
    own = records[pieces.owner]
    own["box"], own["image_size"] = pieces.box, own["tile"][:, None]
    own["first_tile"] += pieces.number
    own["out"]["address"] += (pieces.corner * own["out"]["strides"][:, :2]).sum(axis=1)
    own["out"]["size"] = box.sizes(pieces.box)
    return own, rows[pieces.owner]


def _libjpeg(windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
    splicer = Splicer(list(tiles), windows["tile_size"][:, 0], windows["decoded"], windows["image_size"])
    for i, (shrink, turn) in enumerate(windows[["shrink", "orientation"]].tolist()):
        copy_pixels(orientation.upright(splicer.pixels(i, shrink, rgbx=out[i].shape[2] > 2), turn), out[i])


def _libjpeg_by_tile(windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
    sizes = windows["tile_size"]
    owner, _, boxes, corners = _Pieces.of(windows["decoded"], sizes[:, 0], windows["tile_count"])
    splicer = Splicer(list(tiles), sizes[owner, 0], boxes, sizes[owner])
    pieces = np.column_stack([owner, windows["shrink"][owner], windows["orientation"][owner], corners])
    for i, (row, shrink, turn, y0, x0) in enumerate(pieces.tolist()):
        target = orientation.stored(out[row], turn)[y0 // shrink :, x0 // shrink :]
        pixels = splicer.pixels(i, shrink, rgbx=target.shape[2] > 2)
        copy_pixels(pixels, target[: pixels.shape[0], : pixels.shape[1]])
