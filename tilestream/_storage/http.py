"""A read-only store on a web server. `storage_options` are those of fsspec's HTTP file system."""

import asyncio
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import quote, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from tilestream._storage.base import versioned
from tilestream._storage.clients import Client
from tilestream._storage.network import NetworkStore, connection_limit
from tilestream._storage.redact import redact
from tilestream._storage.responses import RETRIED_STATUSES, Patience, Span, passing_fault, range_header, read_body
from tilestream._storage.retry import Stalled, Transient, Unreachable
from tilestream._storage.scope import Scope
from tilestream.errors import AccessError, MissingError, StorageError, TilestreamError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3)  # and none on the whole: a slow read is fine while it progresses


class _HttpClient(Client):
    """fsspec's session, asked directly, because its own reads do not tell a range from a whole object."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.fs = HTTPFileSystem(**{**options, "asynchronous": True, "skip_instance_cache": True})
        self.patience = Patience()
        self.slots = asyncio.Semaphore(min(64, connection_limit()))
        self.session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self.session is not None:
            await self.session.close()


class HttpStore(NetworkStore[_HttpClient]):
    def read_versioned(self, key: str) -> tuple[bytes, str] | None:
        async def attempt(client: _HttpClient, scope: Scope, stalls: int) -> bytes:
            data = await self._get(client, key, None, scope, stalls, fresh=True)
            scope.add(bytes=len(data))
            return data

        try:
            return versioned(self._request(key, attempt))
        except MissingError:
            return None

    def children(self, prefix: str = "") -> list[str]:
        """HTTP has no listing."""
        return []

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise AccessError(f"{self.url} is read-only; write to a folder and upload that")

    write = swap = delete_tree = delete = _refuse

    def _new_client(self) -> _HttpClient:
        return _HttpClient(self._options)

    def _surroundings(self) -> object:
        return urlsplit(self.url).netloc  # each server has its own latency

    async def _get(
        self, client: _HttpClient, key: str, span: Span, scope: Scope, stalls: int, fresh: bool = False
    ) -> bytes:
        base, mark, query = self._location.partition("?")
        url = f"{base.rstrip('/')}/{quote(key)}{mark}{query}"
        arguments = {"timeout": _TIMEOUT, **client.fs.kwargs}
        headers = arguments["headers"] = {**arguments.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = range_header(span)
        if fresh:
            headers["Cache-Control"] = "no-cache"
        try:
            session = client.session = await client.fs.set_session()
            async with client.slots:
                scope.add(requests=1)
                patience, asked = client.patience.seconds(stalls), monotonic()
                async with asyncio.timeout(patience):
                    response = await session.get(client.fs.encode_url(url), **arguments)
                client.patience.saw(monotonic() - asked)
                async with response:
                    if span and response.status == 416:
                        return b""
                    self._check(response.status, key, response.headers.get("Retry-After"))
                    content_range = response.headers.get("Content-Range", "" if response.status == 206 else None)
                    return await read_body(response.content.read, span, content_range, patience)
        except (Transient, TilestreamError):
            raise
        except Exception as error:
            raise self._translate(error, key) from None

    def _check(self, status: int, key: str, retry_after: str | None) -> None:
        if status in RETRIED_STATUSES:
            raise passing_fault(status, f"HTTP {status}", retry_after)
        if status in (404, 410):
            raise MissingError(f"{self.describe(key)} does not exist")
        if status in (401, 403):
            raise AccessError(f"{self.describe(key)}: access is forbidden (HTTP {status})")
        if status not in (200, 206):
            raise StorageError(f"{self.describe(key)}: the server refused the request (HTTP {status})")

    def _translate(self, error: Exception, key: str) -> Exception:
        detail = redact(f"{type(error).__name__}: {error}", self._options, self._location)
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return StorageError(f"{self.describe(key)}: the server's TLS certificate is not trusted ({detail})")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return Unreachable(urlsplit(self.url).netloc, detail, timed_out=isinstance(error, TimeoutError))
        if isinstance(error, TimeoutError):
            return Stalled()
        if isinstance(error, aiohttp.ClientError | ConnectionError) and not isinstance(error, ValueError):
            return Transient(f"the response was broken off, {type(error).__name__}")
        return StorageError(f"{self.describe(key)}: {detail}")
