"""How the library behaves in a real kernel."""

import nbformat
import pytest

from tests.notebooks.support import new_kernel, shown

INGEST = """
import asyncio
import numpy as np
import tilestream as ts

assert asyncio.get_running_loop().is_running()
ds = ts.ingest([np.full((64, 64, 3), i, np.uint8) for i in range(48)], {url!r})
assert ds.images[5, 0, 0, 0] == 5
"""

CENSUS = """
import gc, multiprocessing, os, signal, threading, time
import psutil

multiprocessing.set_start_method({method!r})

def census():
    # The I/O loop and its executor last as long as the process, and so does multiprocessing's resource tracker.
    threads = {{t for t in threading.enumerate() if not t.name.startswith(("tilestream-io", "asyncio_"))}}
    children = {{p for p in psutil.Process().children(True) if "resource_tracker" not in " ".join(p.cmdline())}}
    return threads - before, children

def expect_at_most(processes):
    deadline = time.monotonic() + 20
    while (found := census())[0] or len(found[1]) > processes:
        assert time.monotonic() < deadline, found
        time.sleep(0.05)

before = set(threading.enumerate())
"""

TRAIN = """
offset = 100

def brighten(sample):
    return {**sample, "images": sample["images"] + offset, "pid": os.getpid()}

loader = ds.pytorch(4, crop=32, transform=brighten, num_workers=1)
for step, batch in enumerate(loader):
    assert (batch["images"][:, 0, 0, 0] == batch["index"] + 100).all()
    assert os.getpid() not in batch["pid"].tolist()
    if step == 2:
        break
"""

# The signal is what Jupyter's stop button sends. It arrives while the loop waits for a batch that never comes.
INTERRUPTED = """
def stall(sample, kernel=os.getpid()):
    if sample["index"] == 8:
        os.kill(kernel, signal.SIGINT)
        time.sleep(100)
    return sample

loader = ds.pytorch(4, crop=32, transform=stall, num_workers=1, shuffle=False)
for batch in loader:
    pass
"""


def test_pictures_are_drawn_once_wherever_they_stand(execute, s3):
    drawings = {
        "ds": 1,
        "ds.show()": 1,
        "ds.show()\nprint('after')": 1,
        "display(ds.show())": 1,
        "for i in range(3):\n    picture = ds.show(i)": 3,
        "picture": 1,
        "ts.show(ds[0]).save('sample.png')": 1,
    }
    ingest, *cells = execute(INGEST.format(url=s3.url), *drawings)
    assert [len(shown(cell, "text/html")) for cell in cells] == list(drawings.values())
    assert shown(ingest, "application/vnd.jupyter.widget-view+json")
    assert not [output for output in ingest.outputs if output.get("name") == "stderr"]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_reruns_and_interrupts_leak_nothing(tmp_path, s3, method):
    cells = [CENSUS.format(method=method), INGEST.format(url=s3.url), "expect_at_most(0)"]
    cells += [TRAIN, TRAIN, "expect_at_most(1)", failing(INTERRUPTED), "expect_at_most(1)"]
    cells += [TRAIN, "expect_at_most(1)"]
    cells += ["del loader\nexpect_at_most(0)"]
    with new_kernel(tmp_path) as execute:
        execute(f"%env AWS_ENDPOINT_URL={s3.proxy.endpoint}")
        outputs = [output for cell in execute(*cells) for output in cell.outputs]
    errors = [output.ename for output in outputs if output.output_type == "error"]
    assert errors == ["KeyboardInterrupt"]


def failing(code):
    return nbformat.v4.new_code_cell(code, metadata={"tags": ["raises-exception"]})
