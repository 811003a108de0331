import numpy as np
import pytest
from PIL import Image

from tests.display.support import Page, noise, pixels, store
from tilestream._display.tile_map import grid_edges
from tilestream._schema import orientation


def test_choosing_samples(tmp_path):
    ds = store(tmp_path, ({"images": noise(8, 8), "labels": ["a", "b"][: 1 + i % 2]} for i in range(70)))
    assert len(ds.show()._panels) == 12
    assert [panel.caption[0] for panel in ds.show([2, -1])._panels] == ["#2 a", "#69 a, b"]
    assert "the first of the 70 asked for" in ds.show(slice(None))._title
    assert not ds[:0].show()._panels
    with pytest.raises(IndexError, match="70 is out of range"):
        ds.show(70)


def test_a_mask_tints_only_its_classes(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[:32, 32:] = 1
    picture = store(tmp_path, [{"images": np.full((64, 64, 3), 100, np.uint8), "masks": mask}]).show(0)
    assert np.array_equal((pixels(picture) != 100).any(axis=2)[::8, ::8], mask)


def test_fields_of_different_scales_get_a_panel_each(tmp_path):
    ds = store(tmp_path, [{"images": noise(64, 96), "small": noise(16, 24)}])
    assert [panel.caption[0] for panel in ds.show()._panels] == ["#0 (images)", "#0 (small)"]
    assert ds.show(0, box=(3, 5, 2, 2))._panels


@pytest.mark.parametrize(("dtype", "channels"), [("uint16", 1), ("int16", 2), ("float32", 3), ("uint16", 13)])
def test_deep_pixels_are_stretched(tmp_path, dtype, channels):
    ramp = np.broadcast_to(np.arange(1000, 1064)[:, None, None], (64, 64, channels)).astype(dtype)
    shown = pixels(store(tmp_path, [ramp]).show(0))
    assert shown[0].max() < 10
    assert shown[-1].min() > 245


def test_a_script_can_save_it(tmp_path):
    picture = store(tmp_path, [{"images": noise(30, 50), "labels": "猫\nx"}] * 9).show()
    assert "9 of 9 samples" in repr(picture)
    picture.save(tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as saved:
        assert (saved.format, saved.size) == ("PNG", picture.to_pil().size)


@pytest.mark.parametrize("turn", range(1, 9))
def test_the_grid_lies_where_the_stored_tiles_do(turn):
    rows, columns = np.indices((70, 100)) // 32
    numbers = orientation.upright((rows * 10 + columns)[..., None], turn)[..., 0]
    for edges, line in zip(grid_edges(np.array([70, 100]), turn, 32), (numbers[:, 0], numbers[0]), strict=True):
        assert edges.tolist() == [0, *(np.flatnonzero(np.diff(line)) + 1), len(line)]


@pytest.mark.parametrize(("suffix", "turn"), [("jpg", 1), ("jpg", 3), ("jpg", 6), ("jpg", 8), ("png", 1)])
def test_the_tiles_shown_are_those_that_a_read_fetches(tmp_path, suffix, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    Image.fromarray(noise(300, 400)).save(tmp_path / f"a.{suffix}", exif=exif)
    ds = store(tmp_path, [tmp_path / f"a.{suffix}"], tile=64)
    for view in (ds, ds.windows([(0, 20, 30, 250, 250)])):
        for top, left, height, width in [(0, 0, 64, 64), (64, 64, 64, 64), (44, 16, 64, 64), (100, 7, 150, 1)]:
            plan = view._view.plan("images", np.array([0]), np.array([[top, left, top + height, left + width]]))
            assert f"touches {len(plan.tiles)} of 35 tiles" in Page(view.show(0, box=(top, left, height, width))).text


@pytest.mark.parametrize(
    ("index", "box", "message"),
    [
        (None, (0, 0, 4, 4), "needs one sample"),
        (0, (0, 0, 4), "top, left, height, width"),
        (0, (0, 0, 0, 4), "does not lie in sample 0"),
        (0, (30, 0, 4, 4), "which is 32x48"),
    ],
)
def test_bad_boxes(tmp_path, index, box, message):
    with pytest.raises(ValueError, match=message):
        store(tmp_path, [noise(32, 48)] * 2).show(index, box=box)
