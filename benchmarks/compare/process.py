"""Runs one task in a fresh process, and watches its memory."""

import os
import pickle
import select
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .job import Job

ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = {"prepare": 3600, "count": 180, "measure": 180}


class ContenderError(RuntimeError):
    """A contender's process ended or hung without a result."""


def run_task(python: str, task: str, job: Job) -> dict[str, Any]:
    """The process gets an empty home and temporary folder, so that no cache outlives it."""
    readable, writable = os.pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [python, "-m", f"{__package__}.child", str(writable)],
            cwd=ROOT,
            env={**os.environ, "HOME": scratch, "TMPDIR": scratch},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[writable],
            start_new_session=True,
        )
        os.close(writable)
        try:
            with open(readable, "rb") as pipe:
                assert child.stdin
                with child.stdin:
                    pickle.dump((task, job), child.stdin)
                if not select.select([pipe], [], [], _PATIENCE_SECONDS[task])[0]:
                    raise ContenderError(f"no result after {_PATIENCE_SECONDS[task]} s")
                result = pickle.load(pipe)
            if "first_batch_seconds" in result:
                result["memory_bytes"] = _peak_memory(child.pid)
            return result
        except (EOFError, BrokenPipeError):
            log.seek(0)
            raise ContenderError(log.read().decode(errors="replace")[-3000:]) from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _peak_memory(pid: int) -> int:
    """The most PSS in a process tree. Reading it stalls the processes, so it comes after the clock has stopped."""
    root, peak, deadline = psutil.Process(pid), 0, time.monotonic() + 0.4
    while time.monotonic() < deadline:
        total = 0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)  # only Linux has PSS
        peak = max(peak, total)
        time.sleep(0.03)
    return peak
