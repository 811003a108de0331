"""Kernels come from the wheel, or are compiled once by another process. Readers link them without numba."""

import os
import shutil

import pytest
from llvmlite import binding

import tilestream as ts
from tests.kernels.support import LEVEL, python
from tests.support.pictures import jpeg, photo, store
from tilestream._kernels import SOURCES, compiling, loading, objects, shipping, sources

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


def quick_compiler(tmp_path):
    """The real one but for its slow step, whose results are at hand. It notes each run in `runs`."""
    for name in SOURCES:
        (tmp_path / f"{name}.o").write_bytes(compiling.obtain(name, LEVEL))
    build = f"""os.mkdir(f"{tmp_path}/runs/{{name}}-{{os.getpid()}}")
    build = lambda name: open(f"{tmp_path}/{{name}}.o", "rb").read()"""
    (tmp_path / "runs").mkdir()
    assert "from tilestream._kernels.build import build" in compiling._COMPILER
    return compiling._COMPILER.replace("from tilestream._kernels.build import build", build)


@pytest.mark.parametrize("cache", ["empty", "damaged", "unwritable"])
def test_a_reader_goes_on_while_another_process_compiles(cache, tmp_path):
    store([jpeg(photo(40, 70))], tmp_path / "store")
    code, compiler = compiling.obtain("jpeg", LEVEL), quick_compiler(tmp_path)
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
    if cache == "empty":
        python("-c", READER, tmp_path / "store", "raise SystemExit", env=environment)


@pytest.fixture
def without_cutter(monkeypatch, tmp_path):
    """Neither linked nor shipped, and the cache cannot be written."""
    monkeypatch.setattr(compiling, "_COMPILER", quick_compiler(tmp_path))
    monkeypatch.setattr(objects, "shipped", lambda *_: None)
    monkeypatch.delitem(loading.kernels, "cutter")
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.devnull)


def test_without_a_cache_the_threads_of_a_worker_wait_for_one_compiler(without_cutter, tmp_path, monkeypatch):
    monkeypatch.setitem(loading.multiprocessing.current_process()._config, "daemon", True)  # as Dask's are
    assert len(store([jpeg(photo(40, 70, n)) for n in range(40)], tmp_path / "store")) == 40
    assert len(list(tmp_path.glob("runs/cutter-*"))) == 1


def test_a_failing_compiler_stops_an_ingest_and_no_file_is_blamed(without_cutter, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILER", "raise SystemExit('no numba')")
    with pytest.raises(ts.errors.WorkerError, match=r"cutter kernel .*no numba"):
        ts.ingest([jpeg(photo(40, 70))], tmp_path / "store", on_error="skip", progress=False)


def test_a_read_goes_on_where_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    ds = store([jpeg(photo(40, 70))], tmp_path / "store")
    expected = ds.images[0].numpy()
    monkeypatch.setattr(loading.threading.Timer, "start", refuse)
    monkeypatch.setattr(loading, "_asked", set())
    monkeypatch.delitem(loading.kernels, "jpeg")
    assert (ds.images[0].numpy() == expected).all()


def test_forked_workers_find_the_kernels_linked(tmp_path, monkeypatch):
    monkeypatch.setattr(loading.multiprocessing, "get_start_method", lambda allow_none: "fork")
    ds = store([photo(40, 70)], tmp_path / "store")
    monkeypatch.delitem(loading.kernels, "means")
    with ds.pytorch(transform=lambda _: {"linked": "means" in loading.kernels}, num_workers=1) as loader:
        assert [batch["linked"].tolist() for batch in loader] == [[True]]


INSTALLED = """
import sys, time, tilestream as ts
from tilestream._kernels import SOURCES, compiling, loading
compiling.obtain = None
assert ts.__file__.startswith(sys.argv[1])
ts.ingest("photo.jpg", "store", progress=False).images[0]
while not all([loading.kernels[name] for name in SOURCES]):
    time.sleep(0.01)
assert "numba" not in sys.modules
"""


@pytest.mark.skipif(LEVEL.name == "host", reason="no wheel has kernels for this processor")
def test_an_installed_package_compiles_nothing_and_needs_no_home(tmp_path):
    package = tmp_path / "site/tilestream"
    shutil.copytree(sources.PACKAGE, package, ignore=shutil.ignore_patterns("shipped"))
    assert len(shipping.write(package, "native")) == len(SOURCES)
    (tmp_path / "photo.jpg").write_bytes(jpeg(photo(40, 70)))
    environment = {"PYTHONPATH": str(package.parent), "HOME": os.devnull}
    python("-c", INSTALLED, package, cwd=tmp_path, env=environment, timeout=60)


def test_the_kernel_links_however_far_apart_its_sections_are_mapped():
    """With 32-bit offsets to its constants, linking would abort the process now and then."""

    source = "define double @half() { ret double 0.5 }"
    assembly = LEVEL.machine().emit_assembly(binding.parse_assembly(source))
    assert "ret" in assembly and "(%rip)" not in assembly
