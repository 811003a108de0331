import numpy as np

import tilestream as ts
from tests.support.pictures import jpeg, photo, store
from tilestream._read.fetch import fetch
from tilestream._read.read import read_into


def test_a_window_whose_image_another_worker_still_brings_reads_its_own_tiles(tmp_path):
    plain = store([jpeg(photo(300, 400, n), 6) for n in range(2)], tmp_path / "store")
    view = ts.open(tmp_path / "store", memory_cache_mb=16)._view
    field, out = view.catalog.images["images"], np.zeros((2, 90, 80, 3), np.uint8)
    others = view.plan("images", np.array([0, 0, 1]), np.tile([200, 10, 290, 90], (3, 1)))[1:3]
    read_into(field, others, fetch(field, others), out)
    assert field.cache.held.tolist() == [False, True]
    assert np.array_equal(out, plain.images[:, 200:290, 10:90])
