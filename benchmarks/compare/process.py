"""A contender's process as its parent sees it: started, stopped for the others' turns, weighed, and ended."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from . import stopwatch
from .job import Job

ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = {"prepare": 3600, "count": 180, "measure": 180}


class ContenderError(RuntimeError):
    """A contender's process ended or hung without a result."""


class Child(ExitStack):
    """It gets an empty home and temporary folder, so that no cache outlives it."""

    def __init__(self, task: str, job: Job) -> None:
        super().__init__()
        scratch = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - closed with the stack
        self._clock_file, self._paused, self._paused_at = Path(scratch, stopwatch.FILE), 0.0, None
        self._clock_file.write_bytes(stopwatch.SECONDS.pack(0))
        self._patience = _PATIENCE_SECONDS[task]
        self._pipe, theirs = Pipe()
        self.callback(self._pipe.close)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.child", str(theirs.fileno())],
                cwd=ROOT,
                env={**os.environ, "HOME": scratch, "TMPDIR": scratch, **job.environment},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.callback(self._process.wait)
        self.callback(self._signal, signal.SIGKILL)
        with suppress(ConnectionError):  # `reply` tells why
            self._pipe.send((task, job))

    def reply(self) -> dict[str, Any]:
        if not self._pipe.poll(max(self._patience, 0)):
            raise ContenderError("it took too long")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            self._log.seek(0)
            raise ContenderError(self._log.read().decode(errors="replace")[-3000:]) from None

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)
        self._paused_at = time.perf_counter()

    def turn(self, seconds: float) -> dict[str, Any] | None:
        """Let it run until it replies, or else for so long."""
        if self._paused_at is not None:
            self._paused += time.perf_counter() - self._paused_at
            with open(self._clock_file, "r+b") as file:
                file.write(stopwatch.SECONDS.pack(self._paused))
            self._signal(signal.SIGCONT)
            self._paused_at = None
        self._patience -= seconds
        if self._pipe.poll(seconds) or self._patience < 0:
            return self.reply()
        self.pause()
        return None

    def peak_memory(self) -> int:
        """Of its whole tree, without mapped files. Reading it stalls the processes, so do that off the clock."""
        root, peak, deadline = psutil.Process(self._process.pid), 0, time.monotonic() + 0.4
        while time.monotonic() < deadline:
            total = 0
            for process in [root, *root.children(recursive=True)]:
                with suppress(OSError):
                    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                    total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
            peak = max(peak, total)
            time.sleep(0.03)
        return peak

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def run_task(task: str, job: Job) -> dict[str, Any]:
    with Child(task, job) as child:
        return child.reply()
