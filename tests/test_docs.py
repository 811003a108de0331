"""Runs the `python` blocks of each page, in a folder that holds only `photos/`, a slide and a scene."""

import re
from pathlib import Path

import numpy as np
import pytest

import tilestream as ts
from tests.rasters.support import aperio, jpeg_tiff, scene, stained
from tests.support.pictures import jpeg, noise, photo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    for i in range(8):
        path = tmp_path / "photos" / ("cats", "dogs")[i % 2] / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(photo(400 + 20 * i, 600, i)))
    if page.name == "slides.md":
        jpeg_tiff(tmp_path / "slide.svs", stained(1200, 1600)[0], 240, **aperio(0.499))
        scene(tmp_path / "scene.tif", np.pad(noise(300, 400, 4, dtype="uint16"), [(0, 0), (200, 0), (0, 0)]), nodata=0)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    assert any(len(ts.open(root.parent)) for root in tmp_path.glob("*/zarr.json"))
    namespace.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
