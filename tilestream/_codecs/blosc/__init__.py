"""Lossless tiles in Zarr's `blosc` codec: shuffled bytes in LZ4, larger than zstd and far quicker to decode."""
