"""Kernels are compiled once, by another process, and linked without numba."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from tests.support.pictures import jpeg, photo, store
from tilestream._kernels import compiling, objects, targets

ROOT = Path(__file__).parents[2]
LEVEL = targets.supported()[0]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, cwd=ROOT, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


READER = """
import sys, time, tilestream as ts
from tilestream._kernels import compiling, loading, objects
objects.shipped = lambda *_: None
compiling._COMPILER = sys.argv[2]
ds = ts.open(sys.argv[1])
before = ds.images[0]
assert loading.kernels["jpeg"] is None
while loading.kernels["jpeg"] is None:
    time.sleep(0.05)
assert (ds.images[0] == before).all() and "numba" not in sys.modules
"""


@pytest.mark.parametrize("cache", ["empty", "damaged", "unwritable"])
def test_a_reader_goes_on_while_another_process_compiles(cache, tmp_path):
    """The compiler is the real one but for its slow step, whose result this session has."""
    store([jpeg(photo(40, 70))], tmp_path / "store")
    code = compiling.obtain("jpeg", LEVEL)
    (tmp_path / "kernel.o").write_bytes(code)
    compiler = compiling._COMPILER.replace("build(name)", f"open({str(tmp_path / 'kernel.o')!r}, 'rb').read()")
    compiler = compiler.replace("from tilestream._kernels.build import build", "")
    cached = tmp_path / "cache/tilestream" / objects.cache_path("jpeg", LEVEL).name
    if cache == "unwritable":
        (tmp_path / "cache").touch()
    elif cache == "damaged":
        cached.parent.mkdir(parents=True)
        cached.write_bytes(code[:1000])
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    python("-c", READER, tmp_path / "store", compiler, env=environment)
    if cache != "unwritable":
        assert cached.read_bytes() == objects.sealed(code)
        python("-c", READER, tmp_path / "store", "raise SystemExit", env=environment)


def test_the_kernel_links_however_far_apart_its_sections_are_mapped():
    """With 32-bit offsets to its constants, linking would abort the process now and then."""

    source = "define double @half() { ret double 0.5 }"
    assembly = LEVEL.machine().emit_assembly(binding.parse_assembly(source))
    assert "ret" in assembly and "(%rip)" not in assembly
