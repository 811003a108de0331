"""The stored form of a dataset, as docs/format.md specifies it."""
