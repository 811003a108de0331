"""What the comparison's figures rest on: its data, its check of pixels, and its tables."""

import numpy as np
import pytest
import tifffile

from benchmarks.compare import sources, tables
from benchmarks.compare.accuracy import Reference
from benchmarks.compare.results import Row, Table
from benchmarks.compare.workloads import Workload


def test_bands_are_mosaicked_without_repeats_inside_a_chunk(tmp_path):
    rng = np.random.default_rng(0)
    for name, side in (("a", 520), ("b", 530), ("too small", 100)):
        tifffile.imwrite(tmp_path / f"{name}.tif", rng.integers(1 << 16, size=(side, side), dtype=np.uint16))
    (tmp_path / "mosaic").write_bytes(next(sources._bands16(tmp_path)))
    chunk = tifffile.memmap(tmp_path / "mosaic", mode="r")[1000:1512, 1000:1512]
    assert chunk.dtype == np.uint16
    runs = np.ascontiguousarray(chunk.transpose(2, 0, 1)).view(np.uint64)
    assert len(np.unique(runs)) == 4 * 512 * 512 // 4


def test_a_wrong_pixel_of_16_bits_is_found(tmp_path):
    pixels = np.zeros((20, 30, 4), np.uint16)
    pixels[5, 6, 3] = 65535
    (tmp_path / "a.tif").write_bytes(sources._raw_tiff(pixels))
    reference = Reference(sources.Sources(tmp_path, ["a.tif"], [(20, 30)], 0))
    batch = pixels[None, 2:10, 3:11].transpose(0, 3, 1, 2)
    assert reference.error(batch, np.array([[0, 2, 3, 8, 8]]))["max_error"] == 0
    assert reference.error(batch, np.array([[0, 2, 4, 8, 8]]))["max_error"] == 65535


@pytest.mark.parametrize("times", [1, 2])
def test_a_section_has_only_the_rows_and_columns_with_figures(tmp_path, times):
    rows = [
        Row("peer", "peer", {}, size_ratio=0.5, runs=[{"rate": 1000}]),
        Row("tilestream", "tilestream", {}, size_ratio=1.1, runs=[{"rate": 1400}, {"rate": 1600}]),
        Row("absent", "absent", {}, absent="needs absent"),
    ]
    (page := tmp_path / "page.md").write_text("before\n<!-- compare:a -->\nold\n<!-- /compare:a -->\nafter\n")
    for _ in range(times):
        tables.write_sections(page, {"a": tables.summary(Table(Workload("a", "Title", "large"), 1, 1, rows))})
    assert list(filter(None, page.read_text().splitlines())) == [
        "before",
        "<!-- compare:a -->",
        "**Title**",
        "| loader | crops a second | tilestream's speed | store size |",
        "| --- | --: | --: | --: |",
        "| **tilestream** | 1,500 | 1.00 | 1.10 |",
        "| peer | 1,000 | 1.50 | 0.50 |",
        "<!-- /compare:a -->",
        "after",
    ]
