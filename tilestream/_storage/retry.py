"""When to try a request again, and what to say on giving up. This is the only layer that retries."""

import math
import random
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from tilestream._storage.scope import Scope, current_scope
from tilestream.errors import StorageError

T = TypeVar("T")

ATTEMPTS = 20
"""With one request in three failing, a request is lost once in ten billion. The pauses add up to about 14 s."""

FIRST_PAUSE = 0.02
LONGEST_PAUSE = 2.0
DEADLINE = 60.0
"""Seconds after the first failure from which no attempt starts, for faults that are slow to show."""
THROTTLED_DEADLINE = 180.0
"""The same for a service that asks for less. It has no limit of attempts."""
LONGEST_RETRY_AFTER = 60.0
SILENT_SECONDS = 5.0
"""Of throttling, before a warning."""
_warned_at = -math.inf

# The module's own generator is seeded for each sample, and drawing from it would change what transforms get.
_jitter = random.SystemRandom()


class Transient(Exception):
    """An attempt failed in a way that may pass. The message holds no secret.

    `verdict` is what a lasting fault of this kind means, and `attempts` a lower limit than the usual one.
    """

    def __init__(self, what: str, verdict: str = "", attempts: int = ATTEMPTS) -> None:
        super().__init__(what)
        self.verdict = verdict or "the storage service is failing; this says nothing about the data, so try again later"
        self.attempts = attempts


class Stalled(Transient):
    """Nothing arrived for too long."""

    def __init__(self) -> None:
        super().__init__("timed out", "the storage service does not answer; try again later")


class Throttled(Transient):
    """The service asks for fewer requests. `retry_after` is its header of that name: seconds, or a date."""

    def __init__(self, what: str, retry_after: str | None = None) -> None:
        super().__init__(what, "the storage service is overloaded; the data may be fine, so try again later")
        self.seconds = 0.0
        with suppress(ValueError):
            text = (retry_after or "0").strip()
            seconds = float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
            self.seconds = min(max(seconds, 0), LONGEST_RETRY_AFTER)


class Unreachable(Transient):
    """No connection could be made. `attempts` is for an endpoint that has never answered."""

    def __init__(self, endpoint: str, what: str, *, timed_out: bool) -> None:
        verdict = f"{endpoint} is unreachable; check the address and the network"
        super().__init__(what, verdict, attempts=2 if timed_out else 5)


class Backoff:
    """The failures of one request."""

    def __init__(self, name: str, scope: Scope) -> None:
        self._name = name
        self._scope = scope
        self._failures = self.refusals = 0
        self._first = time.monotonic()
        self._give_up_at = math.inf

    def pause_after(self, fault: Transient) -> float:
        """The seconds to wait before the next attempt. Raises `StorageError` if there is to be none."""
        self._failures += 1
        self._give_up_at = min(self._give_up_at, time.monotonic() + DEADLINE)
        if self._failures >= fault.attempts or time.monotonic() > self._give_up_at:
            raise self._given_up(fault) from None
        return self._pause(self._failures)

    def pause_when_throttled(self, fault: Throttled, refusals: int, lasted: float) -> float:
        """The store has met so many `refusals` in a row, which have `lasted` so many seconds."""
        self.refusals += 1
        self._give_up_at = math.inf
        if max(lasted, time.monotonic() - self._first) > THROTTLED_DEADLINE:
            raise self._given_up(fault) from None
        return fault.seconds + self._pause(min(max(self.refusals, refusals), ATTEMPTS))

    def held_back(self, seconds: float) -> None:
        """Waiting behind throttled requests does not count against the deadline for other faults."""
        self._give_up_at += seconds

    def _pause(self, failures: int) -> float:
        self._scope.add(retries=1)
        return min(FIRST_PAUSE * 1.5 ** (failures - 1), LONGEST_PAUSE) * _jitter.uniform(0.5, 1)

    def _given_up(self, fault: Transient) -> StorageError:
        attempts = self._failures + self.refusals
        return StorageError(f"{self._name}: {fault.verdict} ({attempts} attempts, the last: {fault})")


def warn_of_throttling(name: str) -> None:
    """It may come from a background thread, so no line of the user's is to blame."""
    message = f"{name} is throttling requests; sending fewer, and trying for {THROTTLED_DEADLINE:.0f} s"
    warnings.warn_explicit(message, UserWarning, "tilestream", 0)


def retrying(name: str, attempt: Callable[[], T]) -> T:
    """Call `attempt` until it raises no `Transient`. Each throttled caller pauses, so together they ask for less."""
    global _warned_at
    scope, backoff, since = current_scope(), None, time.monotonic()
    while True:
        scope.check()
        try:
            return attempt()
        except Throttled as fault:
            if (now := time.monotonic()) - since >= SILENT_SECONDS and now - _warned_at > THROTTLED_DEADLINE:
                _warned_at = now
                warn_of_throttling(f"the service that holds {name}")
            pause = (backoff := backoff or Backoff(name, scope)).pause_when_throttled(fault, 0, 0)
        except Transient as fault:
            pause = (backoff := backoff or Backoff(name, scope)).pause_after(fault)
        scope.cancelled.wait(pause)
