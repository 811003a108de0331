import pytest

from tests.lazy.support import IDS, PIXELS, Bench
from tests.support.pictures import store
from tilestream._loader.lazy_images import LazyImages


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return store([{"images": PIXELS, "masks": IDS}], tmp_path_factory.mktemp("pair") / "store")


@pytest.fixture
def bench(pair, monkeypatch):
    bench, read = Bench(pair), LazyImages.read

    def recording(self, leaves, midway):
        bench.calls.append((midway, [leaf.region for leaf in leaves]))
        return read(self, leaves, midway)

    monkeypatch.setattr(LazyImages, "read", recording)
    return bench
