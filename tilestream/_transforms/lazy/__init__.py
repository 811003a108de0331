"""Images that users' code takes for real ones, and that read only the pixels which its result depends on.

An operation on a lazy image adds a node to a graph (`graph.py`, `resize.py`), if `operands.py` finds that it can wait.
Anything else first reads that image's pixels. The same graph serves tensors, PIL images and arrays.
"""
