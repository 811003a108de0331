import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from tests.support.pictures import noise, store

PIXELS = noise(70, 53, 3)
MASK = noise(70, 53, seed=1)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    other = {"images": noise(9, 400, 3), "masks": noise(9, 400)}
    return store([{"images": PIXELS, "masks": MASK}, other], tmp_path_factory.mktemp("slicing") / "store", tile=16)


def equal(found, expected):
    found = found.numpy() if isinstance(found, np.ndarray) else found
    return type(found) is type(expected) and found.dtype == expected.dtype and np.array_equal(found, expected)


def as_tuple(key):
    return key if isinstance(key, tuple) else (key,)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(key=arrays.basic_indices(PIXELS.shape, allow_newaxis=True))
def test_basic_indexing_equals_numpy(ds, key):
    assert equal(ds.images[0, *as_tuple(key)], PIXELS[key])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(key=arrays.basic_indices(MASK.shape, allow_newaxis=True) | arrays.integer_array_indices(MASK.shape))
def test_a_mask_has_two_axes(ds, key):
    assert equal(ds.masks[0, *as_tuple(key)], MASK[key])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[::-1], np.s_[5::-2], np.s_[-1000:1000, -20:], np.s_[60:10], np.s_[..., ::-1], np.s_[[3, 3, -1], 4:40],
        np.s_[:, [50, 2], [0, 2]], np.s_[[1, 60], :, 1], np.s_[MASK > 200], np.s_[:, MASK[0] > 99], np.s_[[]],
        np.s_[np.int32(4), np.uint8(5)], np.s_[True, 3], np.s_[PIXELS > 250],
    ],
)  # fmt: skip
def test_steps_bounds_and_fancy_keys_equal_numpy(ds, key):
    assert equal(ds.images[0, *as_tuple(key)], PIXELS[key])


def test_long_steps_across_a_large_image(tmp_path):
    pixels = noise(2500, 2300, 1)
    ds = store([pixels], tmp_path / "store", overviews=False)
    for key in (np.s_[::500, 7::-3], np.s_[2400:3:-7, ::333], np.s_[::2, ::2]):
        assert np.array_equal(ds.images[0, *key], pixels[key])


@pytest.mark.parametrize("key", [(0, 70), (0, 0, -54), (0, 0, 0, 3), (0, 0, 0, 0, 0), (2,), (-3,), (0, 1.5), ("a",)])
def test_bad_keys_are_index_errors(ds, key):
    with pytest.raises(IndexError):
        ds.images[key]


def test_several_images_stack_only_if_their_results_agree(ds):
    assert ds.images[:, :5, :6].shape == (2, 5, 6, 3)
    assert [image.shape for image in ds.images[[1, 0]]] == [(9, 400, 3), (70, 53, 3)]
    assert ds.images.shapes.tolist() == [[70, 53, 3], [9, 400, 3]]


def test_a_result_is_the_callers_own(ds):
    ds.images[0][:] = 0
    assert np.array_equal(ds.images[0], PIXELS)


def test_a_slice_has_deep_lakes_numpy_and_is_an_array_all_the_same(ds):
    crop = ds.images[0, 0:20, 0:20]
    assert isinstance(crop, np.ndarray) and equal(crop, PIXELS[:20, :20]) and np.shares_memory(crop.numpy(), crop)
    assert type(crop + 1) is np.ndarray and type(crop.max()) is np.uint8 and repr(crop) == repr(PIXELS[:20, :20])
    assert type(pickle.loads(pickle.dumps(crop))) is np.ndarray
    assert ds.images[:, :5, :5].numpy().shape == (2, 5, 5, 3) and ds.masks[0].numpy().shape == MASK.shape
