"""The kernel that reads ranges of files. What goes wrong is left for `_storage/local.py` to meet again and to name."""

import os

from tilestream._kernels.machine import I32, I64, Value, instructions, libc, load64, store64

_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_libc_open, _libc_close = libc("open", I32, I64, I32), libc("close", I32, I32)
_libc_pread = libc("pread", I64, I32, I64, I64, I64)


@instructions
def _open(path: Value) -> Value:
    return _libc_open(path, path * 0 + _FLAGS)


@instructions
def _pread(file: Value, address: Value, length: Value, start: Value) -> Value:
    return _libc_pread(file, address, length, start)


@instructions
def _close(file: Value) -> None:
    _libc_close(file)


def read_ranges(table: int, count: int) -> int:
    """Of rows of paths, buffers, starts and lengths. Returns how many were filled, whose lengths become -1."""
    size = 8 * count
    paths, buffers, starts, lengths = (
        (table, size),
        (table + size, size),
        (table + 2 * size, size),
        (table + 3 * size, size),
    )
    file, opened, whole = -1, 0, 0
    for i in range(count):
        if load64(paths, i) != opened:
            if file >= 0:
                _close(file)
            opened = load64(paths, i)
            file = _open(opened)
        if file >= 0 and _pread(file, load64(buffers, i), load64(lengths, i), load64(starts, i)) == load64(lengths, i):
            store64(lengths, i, -1)
            whole += 1
    if file >= 0:
        _close(file)
    return whole


ENTRIES = [read_ranges]
