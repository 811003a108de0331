"""TIFF files: plain ones, stacks, scenes and slides."""
