"""Small things that every layer needs: argument checks, and text for people."""

import numbers
import sys
import threading
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from types import FrameType
from typing import Any

MB = 1 << 20


def whole_number(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}")
    return int(value)


def megabytes(name: str, value: Any) -> int:
    """A size in megabytes, as bytes."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of megabytes, not {value!r}")
    if not 0 <= float(value) < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return int(float(value) * MB)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TB"


def format_sizes(least: Iterable[int], most: Iterable[int]) -> str:
    """A range of (height, width), or one size if they agree."""
    return " to ".join(dict.fromkeys(f"{height}x{width}" for height, width in (least, most)))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def warn(message: str) -> None:
    """Warn at the user's own line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "tilestream":
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def progress_bar(description: str, total: int | None, shown: bool, unit: str = "image") -> Any:
    """A widget in a notebook that has ipywidgets, else a line of text."""
    if shown and find_spec("ipywidgets"):
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm

    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})  # the monitor is a thread that outlives the bar
    bar.set_lock(threading.RLock())  # its default lock would fix the program's multiprocessing start method
    return bar(desc=description, total=total, unit=unit, disable=not shown)


def ceil_div(dividend: float, divisor: float) -> int:
    return int(-(-dividend // divisor))


def clamp(value: int, least: int, most: int) -> int:
    return max(min(value, most), least)
