from pathlib import Path

import numpy as np
import pytest
import rasterio
import zarr

from tests.schema.support import names, save
from tests.support.pictures import store
from tilestream.errors import SourceError


def grow(*paths):
    for path in paths:
        save(f"photos/{path}.png")


def test_the_depth_of_class_folders_is_kept(url):
    grow("monday/cats/0", "monday/dogs/1")
    store("photos", url)
    grow("tuesday/cats/2", "wednesday/birds/3")
    assert names(store("photos", url, mode="append_new").labels) == ["cats", "dogs", "cats", "birds"]
    save("more/fish/4.png")
    assert names(store("more", url, mode="append").labels)[-1] == "fish"


def test_a_depth_that_no_known_class_confirms_is_refused(url):
    grow("cats/0", "dogs/1")
    store("photos", url)
    save("more/birds/owls/2.png"), save("more/birds/tits/3.png")
    with pytest.raises(SourceError, match=r"could be the folders \['birds'\] or \['owls', 'tits'\]"):
        store("more", url, mode="append")
    assert names(store("more", url, mode="append", classes=["cats", "dogs", "birds"]).labels)[2:] == ["birds"] * 2


@pytest.mark.parametrize(
    ("folders", "message"), [(["train", "val"], "look like splits"), (["images", "masks"], "to pair the sub-folders")]
)
def test_folders_that_are_hardly_classes_need_classes(folders, message, url):
    grow(*(f"{name}/0" for name in folders))
    with pytest.raises(SourceError, match=message):
        store("photos", url)
    assert names(store("photos", url, classes=folders).labels) == folders
    grow(*(f"{name}/0" for name in ("test_tube", "bus", "car", "van", "tram")))
    assert len(store("photos", url, mode="append_new").labels.classes) == 7


def test_classes_choose_their_level(url):
    grow("monday/cats/0", "tuesday/dogs/1")
    assert names(store("photos", url, classes=["dogs", "cats"]).labels) == ["cats", "dogs"]


def test_every_file_is_a_sample_or_skipped_or_no_image(url):
    save("photos/a.tif", np.zeros((4, 4), np.uint8))
    profile = {"width": 4, "height": 4, "count": 1, "dtype": "uint8", "transform": rasterio.Affine.scale(2)}
    for name, driver in (("b.img", "HFA"), ("c.dat", "ENVI")):
        with rasterio.open(f"photos/{name}", "w", driver=driver, **profile) as file:
            file.write(np.ones((1, 4, 4), np.uint8))
    for name in ("a.npy", "a.CR2", "d.npy", "e.zip", "all.vrt", "notes.txt", "log.dat"):
        Path("photos", name).write_text("x")
    zarr.create_array("photos/f.zarr", shape=(4, 4), dtype="u1")
    store([np.zeros((4, 4), np.uint8)], "photos/ours.zarr")
    ds = store("photos", url)
    assert list(ds.paths) == ["a.tif", "b.img", "c.dat"]
    assert sorted(ds.skipped) == ["a.CR2", "all.vrt", "d.npy", "e.zip", "f.zarr"]
    Path("photos/g.psd").write_text("x")
    for _ in range(2):
        assert store("photos", url, mode="append_new").skipped == [*ds.skipped, "g.psd"]
