"""The record that tells a codec what to decode. Kernels read it too."""

import numpy as np

TILED_WINDOW = np.dtype([
    ("decoded", np.int64, 4),  # the box to decode; boxes and sizes are in the stored frame
    ("image_size", np.int64, 2),
    ("tile_size", np.int64, 2),
    ("tile_count", np.int64),  # those under the box and its margin, which come row by row
    ("shrink", np.int64),  # the box is decoded this many times smaller
    ("orientation", np.int64),
])  # fmt: skip
"""A wider record may start with it."""
