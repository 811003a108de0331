"""Dividing a thread's time among fetch, decode and transform."""

import time
from collections import Counter


class Clock:
    def __init__(self, stage: str) -> None:
        self.seconds: Counter[str] = Counter()
        self._stage, self._since = stage, time.perf_counter()

    def switch(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[f"{self._stage}_seconds"] += now - self._since  # type: ignore[assignment]
        self._stage, self._since = stage, now
