"""The records that the kernel takes."""

import numpy as np

SCRATCH_BYTES = 17 << 16

WINDOW = np.dtype([
    ("box", np.int64, 4),  # y0, x0, y1, x1
    ("image_size", np.int64, 2),
    ("tile", np.int64),
    ("first_tile", np.int64),  # the tiles under the box and its margin follow, row by row
    ("out", np.int64),  # the address for the box's first pixel
    ("strides", np.int64, 3),  # bytes to the next row, column and channel; negative where the image is turned
    ("channels", np.int64),
    ("decoded", np.int64),  # set by the kernel; 0 if the tiles are damaged, or of a kind that it does not take
])  # fmt: skip
