import multiprocessing
import threading

import pytest

from tests.support.pictures import ids_of, jpeg, noise, numbered, photo, reference, store


def loader_threads():
    """Storage keeps one I/O thread, and its helpers, for the life of the process."""
    return [t.name for t in threading.enumerate() if t.name.startswith("tilestream-") and "-io" not in t.name]


@pytest.fixture
def leaves_nothing():
    """A function that checks that no loader's thread or process is left."""
    before = set(multiprocessing.active_children())

    def check():
        assert loader_threads() == [] and set(multiprocessing.active_children()) <= before

    return check


@pytest.fixture(scope="session")
def files():
    """Six photos of different sizes, samplings and orientations."""
    sizes = [(600, 700), (520, 530), (700, 402), (333, 640), (640, 640), (450, 601)]
    return [jpeg(photo(*size, i), [1, 6, 3, 8, 5, 2][i], subsampling=i % 3) for i, size in enumerate(sizes)]


@pytest.fixture(scope="session")
def originals(files):
    return list(map(reference, files))


@pytest.fixture(scope="session")
def photos(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for i, file in enumerate(files):
        (folder / "in" / "ab"[i // 3]).mkdir(parents=True, exist_ok=True)
        (folder / "in" / "ab"[i // 3] / f"{i}.jpg").write_bytes(file)
    return store(folder / "in", folder / "store")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Images in every orientation, whose upright masks are a function of their pixels."""
    items = []
    for orientation in range(1, 9):
        file = jpeg(photo(540, 620, orientation), orientation, quality=95, subsampling=0)
        items.append({"images": file, "masks": ids_of(reference(file)[..., 0])})
    return store(items, tmp_path_factory.mktemp("pairs") / "store")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """100 numbered images in 10 classes."""
    return store(numbered(100, classes=10), tmp_path_factory.mktemp("tiny") / "store")


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    """Enough numbered images, in 100 classes, for the order to use runs of neighbours."""
    return store(numbered(10_000, classes=100), tmp_path_factory.mktemp("many") / "store")


@pytest.fixture(scope="session")
def annotated(tmp_path_factory):
    items = [
        {
            "images": noise(20 + i, 30, 3),
            "labels": [["cat"], ["cat", "dog"], []][i % 3],
            "captions": f"caption {i}",
            "boxes": noise(i % 3, 4, dtype="float32"),
            "vector": noise(5, seed=i, dtype="float16"),
            "index": -i,
        }
        for i in range(6)
    ]
    return store(items, tmp_path_factory.mktemp("annotated") / "store")
