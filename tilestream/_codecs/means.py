"""Weighted means of 8-bit planes in machine code, which is compiled together with the JPEG kernel."""

from collections.abc import Callable

import numpy as np

from tilestream._codecs.jpeg.kernel import call, loading


def compiled_means(width: int) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None:
    """`Kernel.means`, if it is ready and takes planes of this width."""
    return kernel.means if width >= call.MEANS_RUN and (kernel := loading.kernel()) else None
