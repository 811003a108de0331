"""Decoding windows of Blosc tiles straight into their outputs. It stays inside its buffers whatever a tile holds."""
