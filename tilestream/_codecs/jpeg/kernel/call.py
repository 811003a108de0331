"""The records that the kernel takes."""

import numpy as np

from tilestream._kernels.views import VIEW

SCRATCH_BYTES = 17 << 16

WINDOW = np.dtype([
    ("box", np.int64, 4),  # y0, x0, y1, x1
    ("image_size", np.int64, 2),
    ("tile", np.int64),
    ("first_tile", np.int64),  # the tiles under the box and its margin follow, row by row
    ("out", VIEW),  # in the stored frame
    ("decoded", np.int64),  # set by the kernel; 0 if the tiles are damaged, or of a kind that it does not take
])  # fmt: skip
