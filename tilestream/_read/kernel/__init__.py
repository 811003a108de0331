"""The kernels of reading's later steps. `call` is all that a reader imports."""
