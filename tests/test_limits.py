"""Input past a limit is refused before the memory that it asks for is taken."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SIDE, CHANNELS, PIXELS = "1,000,000 pixels a side", "4,096 channels", "1,073,741,824"
LIMITS = {
    "a side": SIDE,
    "a side of an array": SIDE,
    "a side of a .npy file": SIDE,
    "channels": CHANNELS,
    "channels of an array": CHANNELS,
    "pixels of a PNG": PIXELS,
    "pixels of a JPEG": PIXELS,
    "pixels of a long file": PIXELS,
    "pixels a byte": "512 pixels a byte",
    "a TIFF's tile": "268,435,456 bytes",
    "a long file that is no image": "is not an image",
    "XML entities": "EntitiesForbidden",
    "a tile": "up to 1024",
    "a class id": "classes end at 100,000",
    "a table of counts": "too many counts",
    "an object's class id": "from 0 to 99,999",
    "windows": "the limit is 4,294,967,295",
    "draws": "at most 4,294,967,295",
    "a crop": "at most 1,000,000",
    "a factor": "from 1 to 1,000,000",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit of address space")
def test_each_refusal_names_its_limit_within_2_gb(tmp_path):
    command = [sys.executable, Path(__file__).with_name("past_limits.py")]
    errors = dict(map(json.loads, subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()))
    assert list(errors) == list(LIMITS)
    for name, words in LIMITS.items():
        assert errors[name].startswith(("SourceError", "ValueError")) and words in errors[name], errors[name]
