"""From a tile's bytes to its pixels."""
