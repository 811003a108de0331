"""The table that `transfers.py` gives to the kernel, with a row of 64-bit numbers for each socket."""

from enum import IntEnum


class SocketColumn(IntEnum):
    DESCRIPTOR = 0
    SESSION = 1
    """OpenSSL's, or 0 without TLS."""
    ADDRESS = 2
    SIZE = 3
    """Of the memory to send or to fill. The kernel replaces it with its count of bytes."""
    BODY = 4
    """Where the body goes if the usual head comes. The kernel clears it otherwise."""
    LENGTH = 5
    """Of the range that was asked for, or 0 if no head is to be looked for."""
    FIRST = 6
