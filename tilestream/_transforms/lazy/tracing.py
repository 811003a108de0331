"""Where the pixels of a deferred result lie in their image. Nothing is read."""

import numpy as np

from tilestream._transforms.lazy.graph import Node, SourceNode


def trace(node: Node, source: SourceNode) -> np.ndarray | None:
    """The matrix from (y, x, 1) in the node to the same in the source, in pixels. None if there is not just one."""
    found, seen, waiting = {}, set(), [(node, np.eye(3))]
    while waiting:
        node, matrix = waiting.pop()
        if (key := (node, matrix.tobytes())) not in seen:
            seen.add(key)
            if node is source:
                found[key] = matrix
            waiting += [(inner, step @ matrix) for inner, step in node.origins()]
    return found.popitem()[1] if len(found) == 1 else None
