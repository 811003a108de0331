"""The kernels of reading's later steps. `records` is all that a reader imports."""
