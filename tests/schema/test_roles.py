import numpy as np
import pytest
from PIL import Image

import tilestream as ts
from tests.changes.support import update
from tests.schema.support import IDS, sample, save, table
from tests.support.pictures import noise, store
from tilestream.errors import SourceError


def folders(count=2):
    for number in range(count):
        save(f"img/{number}.png"), save(f"ann/{number}.png", IDS * 10)


def is_mask(ds, field):
    return np.array_equal(ds.downsample(1.5)[field][0], ds[field][0][np.ix_(*[[0, 2, 3, 5, 6, 8, 9, 11]] * 2)])


MARKED = {
    "folder": lambda: {"images": "img", "seg": ts.Mask("ann")},
    "function": lambda: {"images": "img", "seg": ts.Mask(lambda path: path.replace("img", "ann"))},
    "array": lambda: [sample(seg=ts.Mask(IDS * 10))],
    "path": lambda: iter([{"seg": ts.Mask("ann/0.png"), "photo": "img/0.png", "images": "img/0.png"}]),
    "column": lambda: {"images": noise(2, 12, 12, 3), "seg": ts.Mask(np.stack([IDS * 10] * 2))},
}


@pytest.mark.parametrize("form", MARKED)
def test_a_marked_field_is_a_mask_in_the_store_its_copy_and_its_export(form, url):
    folders()
    ds = store(MARKED[form](), url, classes={"seg": [str(n) for n in range(21)]})
    ds.export("out", progress=False)
    for own in (ds, store(ds, "copy"), store("out/manifest.csv", "again")):
        assert is_mask(own, "seg") and len(own.seg.classes) == 21


def test_the_stored_role_holds_for_appends_and_updates(url):
    folders()
    store({"images": "img", "seg": ts.Mask("ann")}, url)
    folders(3)
    for name in ("img/0.png", "img/1.png"):
        save(name.replace("img", "old"))
    store([sample(seg=IDS * 10, paths="x")], url, mode="append")
    ds = store(table("more", image=["img/2.png"], seg=["ann/2.png"]), url, mode="append")
    ds = update(ds[[0]], {"seg": [IDS]})
    assert [own.max() for own in ds.seg] == [2, 20, 20, 20] and is_mask(update(ds, {"seg": [IDS] * 4}), "seg")


def test_mask_means_masks(url):
    folders()
    assert store({"images": "img", "mask": "ann"}, url).fields == ["images", "masks", "paths"]
    assert update(ts.open(url), {"mask": [IDS] * 2}, classes={"mask": list("abc")}).masks.classes == list("abc")
    assert store([(noise(12, 12, 3), ts.Mask(IDS))], "tuples").fields == ["images", "masks"]


def palette():
    image = Image.fromarray(noise(12, 12))
    image.putpalette(noise(256, 3).tobytes())
    return image


@pytest.mark.parametrize(
    "ids", [palette(), IDS > 0, IDS, IDS.astype("f4"), IDS.astype("i8") * 1000, np.dstack([IDS, IDS * 9, IDS])]
)
def test_unmarked_ids_are_refused(ids, url):
    blank = np.zeros_like(np.asarray(ids.convert("RGB") if isinstance(ids, Image.Image) else ids))
    with pytest.raises(SourceError, match=r"'seg' of item \d looks like class ids.*ts\.Mask.*'seg_images'"):
        store([sample(seg=blank), sample(seg=ids)], url, on_error="skip")
    ds = store([sample(seg_images=ids)], url)
    with pytest.raises(SourceError, match=r"'seg' of sample 0 looks like class ids"):
        update(ds, {"seg": [ids]})


def test_pictures_and_measurements_need_no_mark(url):
    items = [sample(depth=IDS * np.float32(scale), heat=noise(12, 12) * (scale > 0)) for scale in (0, 0.5, 1)]
    assert store(items, url).depth[1].max() == 1


def test_a_picture_becomes_a_mask_only_by_an_update(url):
    ds = store([sample(seg=noise(12, 12))], url)
    with pytest.raises(SourceError, match=r"Convert it first, with ds.update"):
        store([sample(seg=ts.Mask(IDS))], url, mode="append")
    with pytest.raises(SourceError, match="not in the first item"):
        store([sample(seg=noise(12, 12)), sample(seg=ts.Mask(IDS))], "other")
    with pytest.raises(SourceError, match="holds images in the store, but masks"):
        store(store([sample(seg=ts.Mask(IDS))], "other"), url, mode="append")
    assert is_mask(update(ds, {"seg": ts.Mask(ds.seg)}), "seg")


def test_marking_a_field_makes_another_call(url):
    ids = noise(12, 12)
    store([sample(seg=ids)], url, mode="overwrite")
    assert is_mask(store([sample(seg=ts.Mask(ids))], url, mode="overwrite"), "seg")


def test_a_field_that_began_blank_is_judged_by_an_append(url):
    store([sample(seg=IDS * 0)], url)
    with pytest.raises(SourceError, match="looks like class ids"):
        store([sample(seg=IDS)], url, mode="append")


@pytest.mark.parametrize(("image", "mask"), [("night/1", "day/1"), ("val/1", "x/train/1"), ("day/1", "old/1")])
def test_a_missing_mask_is_not_taken_from_elsewhere(image, mask, url):
    save("img/day/0.png"), save("ann/day/0.png", IDS), save(f"img/{image}.png"), save(f"ann/{mask}.png", IDS)
    with pytest.raises(SourceError, match="has no partner"):
        store({"images": "img", "masks": "ann"}, url)
