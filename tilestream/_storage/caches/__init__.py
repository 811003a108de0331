"""Caches of stored bytes, in memory and on disk."""
