"""The OpenSSL behind Python's `ssl`, so that a kernel can read and write a session that `ssl` has set up and checked.

Python has no interface for this. Wherever something is not as expected, there is no session, and `ssl` does the work.
"""

import _ssl
import ctypes
import ssl
import sys
import weakref
from functools import cache
from typing import NamedTuple


class Functions(NamedTuple):
    """Their addresses."""

    SSL_read: int = 0
    SSL_write: int = 0
    SSL_get_error: int = 0
    ERR_clear_error: int = 0


@cache
def _library() -> ctypes.PyDLL | None:
    """None if Python has its OpenSSL built in and hidden."""
    try:
        library = ctypes.PyDLL(getattr(_ssl, "__file__", None))
        library.OpenSSL_version.restype = ctypes.c_char_p
        complete = all(hasattr(library, name) for name in (*Functions._fields, "SSL_get_fd"))
        return library if complete and library.OpenSSL_version(0).decode() == ssl.OPENSSL_VERSION else None
    except (AttributeError, OSError):
        return None


@cache
def functions() -> Functions:
    if not (library := _library()):
        return Functions()
    return Functions(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in Functions._fields))


def session_of(secured: ssl.SSLSocket) -> int | None:
    """The address of its `SSL`, which lasts until it is closed."""
    inner, library = getattr(secured, "_sslobj", None), _library()
    if not library or sys.implementation.name != "cpython" or type(inner) is not getattr(_ssl, "_SSLSocket", None):
        return None
    # `PySSLSocket` in CPython's Modules/_ssl.c starts with these. The two that we know vouch for the one between them.
    to_socket, session, context = (ctypes.c_size_t * 3).from_address(id(inner) + object.__basicsize__)
    if to_socket not in map(id, weakref.getweakrefs(secured)) or context != id(secured.context):
        return None
    return session if library.SSL_get_fd(ctypes.c_void_p(session)) == secured.fileno() else None
