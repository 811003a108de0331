"""Kernels: Python that numba compiles to free-standing machine code, which takes a batch in a call without the GIL.

A reader imports only `loading`. Every kernel has a slower twin that gives the same bits, and serves until it is there.
"""

SOURCES = {
    "jpeg": "tilestream._codecs.jpeg.kernel.windows",
    "means": "tilestream._read.kernel.means",
}
"""Each kernel's module. Its `ENTRIES` are functions of numbers and addresses, which return a number."""
