"""The records that the kernel takes."""

import numpy as np

ITEM_SIZES = (1, 2, 4, 8)
SLACK = 128
"""The bytes after a decoded stream that copies of whole vectors may reach into."""

BLOSC_WINDOW = np.dtype([
    ("box", np.int64, 4),  # y0, x0, y1, x1
    ("first_tile", np.int64),  # the tiles under the box follow, row by row
    ("out", np.int64),  # the address for the box's first pixel, in the tiles' own channels and dtype
    ("strides", np.int64, 3),  # bytes to the next row, column and channel; negative where the image is turned
    ("decoded", np.int64),  # set by the kernel; 0 if the tiles are damaged, or of a kind that it does not take
])  # fmt: skip


def scratch_bytes(tile_bytes: int) -> int:
    """For a tile, and for a block of it while that is shuffled."""
    return 2 * (tile_bytes + SLACK)
