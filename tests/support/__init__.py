"""Servers that tests and benchmarks run on loopback."""
