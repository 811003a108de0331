"""Opening a socket that never blocks, with TLS or without."""

import asyncio
import socket
import ssl
from typing import NamedTuple


class Endpoint(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None


async def connect(origin: Endpoint) -> socket.socket:
    """To the first of the host's addresses that answers."""
    running, error = asyncio.get_running_loop(), OSError()
    for family, kind, protocol, _, address in await running.getaddrinfo(*origin[:2], type=socket.SOCK_STREAM):
        opened = None
        try:
            opened = socket.socket(family, kind, protocol)
            opened.setblocking(False)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await running.sock_connect(opened, address)
            if origin.tls:
                opened = origin.tls.wrap_socket(opened, server_hostname=origin.host, do_handshake_on_connect=False)
                await _shake_hands(opened)
            return opened
        except BaseException as failure:
            if opened:
                opened.close()
            if not isinstance(failure, OSError):
                raise
            error = failure
    raise error


async def _shake_hands(secured: ssl.SSLSocket) -> None:
    """It checks the certificate and the host's name, as the socket's context says."""
    running, ready = asyncio.get_running_loop(), asyncio.Event()
    while True:
        try:
            return secured.do_handshake()
        except ssl.SSLWantReadError:
            add, remove = running.add_reader, running.remove_reader
        except ssl.SSLWantWriteError:
            add, remove = running.add_writer, running.remove_writer
        ready.clear()
        add(secured.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            remove(secured.fileno())
