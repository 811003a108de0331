import numpy as np
import pytest

import tilestream as ts
from tests.display.support import Page, noise, store
from tilestream._dataset.catalog import Catalog
from tilestream._dataset.view import View
from tilestream._display import summary


@pytest.fixture
def pets(tmp_path):
    samples = ({"images": noise(40 + i, 60), "labels": "dog" if i % 4 else "cat", "age": i} for i in range(12))
    return store(tmp_path, samples)


def test_fields_sizes_classes_and_thumbnails(pets):
    page = Page(pets)
    assert "12 samples" in page.text
    assert "40 x 60 to 51 x 60, 3 channels, uint8" in page.text
    assert "dog9cat3" in page.text
    assert page.tags.count("img") == 6


def test_views_describe_their_own_samples(pets):
    assert "dog2cat1" in Page(pets[:3]).text
    assert "0 samples" in Page(pets[:0]).text
    assert "windows" in Page(pets.grid(32)).text
    assert "24 samples" in Page(ts.concat([pets, pets])).text


def test_lost_pixels_are_reported_beside_the_rest(pets, tmp_path):
    for shard in (tmp_path / "store").rglob("c.*.*.*.0"):
        shard.unlink()
    page = Page(pets)
    assert "No thumbnails" in page.text
    assert "dog9" in page.text
    with pytest.raises(OSError, match="store"):
        pets.show()


def test_user_text_is_neither_markup_nor_mathematics(tmp_path):
    text = "<u>$a$ \\(b\\)"
    ds = store(tmp_path / "<u>$x$", [{"images": noise(32, 32), "labels": text, text: text}])
    for thing in (ds, ds.show(), ds.show(0, box=(0, 0, 8, 8)), ts.show(next(iter(ds.pytorch(1))))):
        page = Page(thing)
        assert text in page.text
        assert "u" not in page.tags
        assert all(len(node) == 1 for node in page.nodes if "$" in node or "\\" in node)


@pytest.mark.parametrize("chosen", [range(10**8), range(0, 10**8, 1000), np.arange(0, 10**8, 999)])
def test_class_counts_of_a_huge_store_come_from_a_few_chunks(pets, monkeypatch, chosen):
    asked = []

    def values(self, field, samples):
        asked.append(samples)
        return (samples >= 75_000_000).astype(np.int64)

    monkeypatch.setattr(Catalog, "__len__", lambda self: 10**8)
    monkeypatch.setattr(Catalog, "values", values)
    monkeypatch.setattr(summary, "_thumbnails", lambda view: "")
    page = Page(ts.Dataset(View(pets._view.catalog, chosen)))
    assert "estimated from" in page.text
    assert "about 75." in page.text or "about 74." in page.text
    assert len(np.unique(np.concatenate(asked) // 8192)) <= 256


def test_thumbnails_on_s3_come_from_overviews(s3):
    ts.ingest([noise(2048, 2048)], s3.url, storage_options=s3.options, progress=False)
    ds = ts.open(s3.url, storage_options=s3.options)
    s3.proxy.traffic(clear=True)
    assert "img" in Page(ds).tags
    traffic = s3.proxy.traffic()
    assert traffic.bytes < 2048 * 2048 * 3 / 50
    assert len(traffic.log) <= 5


def test_a_large_image_without_overviews_shows_its_middle(tmp_path):
    assert "middle only" in Page(store(tmp_path, [np.zeros((2100, 2100), np.uint8)], overviews=False)).text


def test_stats_chart(pets):
    loader = pets.pytorch(4, crop=16)
    assert "No batches yet" in Page(loader.stats).text
    list(loader)
    page = Page(loader.stats)
    assert "12 samples in 3 batches" in page.text
    assert loader.stats.verdict in page.text
