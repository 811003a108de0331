"""Chooses between the lean client and s3fs for each read of a bucket.

Invariants:
- All of this runs on the I/O loop.
- The lean client only repeats what has worked through s3fs, and never decides that a read has failed for good.
"""

import asyncio
from contextlib import suppress

from tilestream._storage import loop
from tilestream._storage.responses import RETRIED_STATUSES, Span, passing_fault, promised_length
from tilestream._storage.retry import Transient
from tilestream._storage.s3.client import Download, S3Client
from tilestream._storage.s3.connections import Connections, Unsuitable
from tilestream._storage.s3.route import Route
from tilestream._storage.scope import Scope

_STRIKES = 3
"""After this many routes in a row were refused where s3fs was not, only s3fs is used."""


class BucketReader:
    def __init__(self, client: S3Client, bucket: str) -> None:
        self._client = client
        self._bucket = bucket
        self._pool = loop.singleton(Connections)
        self._route: Route | None = None
        self._strikes = 0
        self._first_read: asyncio.Event | None = None

    async def get(self, key: str, name: str, span: Span, scope: Scope, stalls: int) -> bytes:
        if self._route is None and self._first_read is not None:
            await self._first_read.wait()  # one round trip is cheaper than hundreds of reads through s3fs
        route = self._route
        if route is not None:
            with suppress(Unsuitable):
                return await self._get_directly(route, key, span, scope, stalls)
        return (await self.get_through_s3fs(key, name, span, scope, stalls, refused=route)).data

    async def get_through_s3fs(
        self, key: str, name: str, span: Span, scope: Scope, stalls: int, refused: Route | None = None
    ) -> Download:
        self._first_read = self._first_read or asyncio.Event()
        scope.add(requests=1)
        try:
            fetched = await self._client.get(self._bucket, key, name, span, stalls)
        finally:
            self._first_read.set()
        if fetched.request is not None and self._route is refused:  # of many reads refused at once, one acts
            self._strikes += refused is not None
            self._route = None
            if self._strikes < _STRIKES:
                try:
                    self._route = self._client.route_like(fetched.request, key)
                except Unsuitable:
                    self._strikes = _STRIKES
        return fetched

    async def _get_directly(self, route: Route, key: str, span: Span, scope: Scope, stalls: int) -> bytes:
        expected, patience = 206 if span else 200, self._client.patience
        async with self._pool.slots():
            try:
                request = route.request(key, span, await self._client.credentials())
            except Exception:
                raise Unsuitable from None  # s3fs will meet the same fault in the credentials, and name it
            scope.add(requests=1)
            response = await self._pool.get(route.origin, request, expected, patience.seconds(stalls))
        if response.status in RETRIED_STATUSES:
            raise passing_fault(response.status, f"HTTP {response.status}", response.retry_after)
        if span and response.status == 416:
            return b""
        if response.status != expected:
            raise Unsuitable
        if span and promised_length(span, response.content_range or "") != len(response.body):
            raise Transient(f"got {len(response.body)} bytes for {response.content_range}")
        patience.saw(response.latency)
        self._strikes = 0
        return response.body
