"""A process's connections, and the requests that wait for one.

It works in *turns*: each receives on all the connections that are ready and then sends on all that are free, in a call
each. A list of requests costs one future, and no task once there are connections.

Invariants:
- All of this runs on the I/O loop.
- Connections that are opening, busy or idle together never number more than `connection_limit()`.
- Requests get their connections in the order in which they came.
"""

import asyncio
import selectors
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from time import monotonic

from tilestream._storage import loop
from tilestream._storage.network import connection_limit
from tilestream._storage.retry import Stalled, Transient
from tilestream._storage.s3 import sockets, transfers
from tilestream._storage.s3.connection import BrokenOff, Connection, Exchange, Unsuitable
from tilestream._storage.s3.sockets import Endpoint
from tilestream._storage.scope import Scope

_IDLE_SECONDS = 15  # S3 closes an idle connection after about 20
_WATCH_SECONDS = 0.1
_GATHERING_SECONDS = 40e-6  # for each request under way, about what the fastest server needs for it
_LONGEST_GATHERING = 0.002


class _Job:
    """The exchanges of one call."""

    def __init__(self, origin: Endpoint, exchanges: Sequence[Exchange], patience: float) -> None:
        self.origin, self.patience = origin, patience
        self.unsent, self.unfinished = deque(exchanges), len(exchanges)
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def finished_one(self) -> None:
        self.unfinished -= 1
        if not self.unfinished and not self.done.done():
            self.done.set_result(None)


class Pool:
    def __init__(self) -> None:
        self._limit = connection_limit()
        self._waiting: deque[_Job] = deque()
        self._opening: dict[asyncio.Task[None], _Job] = {}
        self._busy: dict[Connection, _Job] = {}
        self._idle: defaultdict[Endpoint, list[Connection]] = defaultdict(list)
        self._watching = False
        self._selector = selectors.DefaultSelector()
        asyncio.get_running_loop().add_reader(self._selector.fileno(), self._turn)

    async def perform(self, origin: Endpoint, exchanges: Sequence[Exchange], patience: float, scope: Scope) -> None:
        """Give each of one or more exchanges its outcome."""
        self._limit = connection_limit()  # the program may have called setrlimit
        self._close_idle(keep=self._free)
        self._waiting.append(job := _Job(origin, exchanges, patience))
        try:
            self._assign()
            self._watch_soon()
            await job.done
        finally:
            scope.add(requests=len(exchanges) - len(job.unsent))
            if job.unfinished:
                self._call_off(job)

    @property
    def _free(self) -> int:
        return self._limit - len(self._busy) - len(self._opening)

    def _turn(self) -> None:
        ready = self._selector.select(0)
        if len(ready) < min(len(self._busy) // 2, 32):  # a turn for each packet would cost several times more
            time.sleep(min(len(self._busy) * _GATHERING_SECONDS, _LONGEST_GATHERING))
            ready = self._selector.select(0)
        connections = []
        for key, _ in ready:
            if key.data in self._busy:
                connections.append(key.data)
            elif not transfers.is_silent(key.data):
                self._idle[key.data.origin].remove(key.data)
                self._close(key.data)
        self._receive(connections)
        self._assign()

    def _receive(self, connections: list[Connection]) -> None:
        while connections:
            try:
                received = transfers.receive(connections)
            except MemoryError:  # here it would reach no caller
                received = [(~0, None)] * len(connections)
            now, at_body = monotonic(), []
            for connection, (count, body) in zip(connections, received, strict=True):
                was_at_head = connection.buffer is connection.head and not body
                if connection.received(count if count >= 0 else ~count, body, now):
                    self._release(connection, now, connection.reusable and count >= 0)
                elif count < 0:
                    self._fail(connection, BrokenOff())
                elif count or body:
                    connection.deadline = now + self._busy[connection].patience
                    if was_at_head and connection.buffer is not connection.head:
                        at_body.append(connection)  # TLS may hold more of it, of which no selector would tell
            connections = at_body

    def _assign(self) -> None:
        """Give waiting requests their connections, and send them."""
        while self._waiting and (free := self._free) > 0:
            asked = []
            while self._waiting and free:
                job = self._waiting[0]
                idle, unsent = self._idle[job.origin], job.unsent
                while unsent and free:
                    free -= 1
                    if idle:
                        asked.append(connection := idle.pop())
                        connection.exchange, self._busy[connection] = unsent.popleft(), job
                    else:
                        self._opening[loop.spawn(self._open(job, unsent.popleft()))] = job
                if not unsent:
                    self._waiting.popleft()
            self._close_idle(keep=free)
            self._send(asked)

    def _send(self, connections: list[Connection]) -> None:
        counts = transfers.send(connections) if connections else ()
        now = monotonic()
        for connection, count in zip(connections, counts, strict=True):
            connection.asked_at, connection.deadline = now, now + self._busy[connection].patience
            if count != len(connection.exchange.request):  # an open socket that is idle has room for a request
                self._fail(connection, BrokenOff() if count <= 0 else Unsuitable())

    async def _open(self, job: _Job, exchange: Exchange) -> None:
        try:
            async with asyncio.timeout(3 * job.patience):  # a name lookup and two handshakes
                connection = Connection(job.origin, await sockets.connect(job.origin))
        except Exception:  # s3fs will meet the same fault, and name it
            exchange.outcome = Unsuitable()
            job.finished_one()
        else:
            self._selector.register(connection.descriptor, selectors.EVENT_READ, connection)
            connection.exchange, self._busy[connection] = exchange, job
            self._send([connection])
        finally:
            self._opening.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            self._assign()

    def _release(self, connection: Connection, now: float, reusable: bool) -> None:
        self._busy.pop(connection).finished_one()
        del connection.exchange
        if reusable:
            connection.deadline = now + _IDLE_SECONDS
            self._idle[connection.origin].append(connection)
        else:
            self._close(connection)

    def _fail(self, connection: Connection, fault: Transient | Unsuitable) -> None:
        connection.exchange.outcome = fault
        self._release(connection, 0, reusable=False)

    def _call_off(self, job: _Job) -> None:
        if job.unsent:
            self._waiting.remove(job)
        for task in [task for task, its_job in self._opening.items() if its_job is job]:
            del self._opening[task]
            task.cancel()
        for connection in [connection for connection, its_job in self._busy.items() if its_job is job]:
            self._release(connection, 0, reusable=False)
        asyncio.get_running_loop().call_soon(self._assign)  # after the jobs that are called off with this one

    def _close(self, connection: Connection) -> None:
        self._selector.unregister(connection.descriptor)
        connection.socket.close()

    def _close_idle(self, keep: int) -> None:
        for _ in range(sum(map(len, self._idle.values())) - max(keep, 0)):
            self._close(max(self._idle.values(), key=len).pop(0))

    def _watch_soon(self) -> None:
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        """One timer for all connections costs less than one for each request."""
        self._watching, now = False, monotonic()
        self._receive([own for own in self._busy if now > own.deadline])  # it may be this thread that was held up
        for connection in [own for own in self._busy if now > own.deadline]:
            self._fail(connection, Stalled())
        for origin, idle in list(self._idle.items()):
            while idle and now > idle[0].deadline:
                self._close(idle.pop(0))
            if not idle:
                del self._idle[origin]
        self._assign()
        if self._busy or self._idle or self._opening:
            self._watch_soon()
