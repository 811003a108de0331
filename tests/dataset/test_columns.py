import numpy as np
import pytest

from tests.support.pictures import noise, store


@pytest.fixture
def pets(tmp_path):
    rows = [("cat", "a", 1, "x"), ("dog", "b", 2, 5), ("cat", "c", 3, None)]
    keys = ("labels", "note", "age", "extra")
    return store([{"images": noise(4, 4), **dict(zip(keys, row, strict=True))} for row in rows], tmp_path / "store")


def test_labels_compare_with_names_and_ids(pets):
    assert pets[pets.labels == "cat"].indices.tolist() == pets[pets.labels == 0].indices.tolist() == [0, 2]
    assert pets[pets.labels != "cat"].indices.tolist() == [1]
    assert (pets.labels == ["cat", "cat", "dog"]).tolist() == [True, False, False]
    assert (pets.note == "b").tolist() == (pets.age == 2).tolist() == (pets.extra == 5).tolist() == [False, True, False]


def test_with_several_labels_a_name_selects_the_samples_that_have_it(tmp_path):
    ds = store([{"images": noise(4, 4), "labels": names} for names in (["a"], ["a", "b"], [])], tmp_path / "store")
    assert (ds.labels == "a").tolist() == [True, True, False] and (ds.labels != "b").tolist() == [True, False, True]


def test_a_comparison_that_can_never_hold_is_an_error(pets):
    with pytest.raises(ValueError, match="no class 'Cat'; its classes are 'cat', 'dog'"):
        pets[pets.labels == "Cat"]
    for field, value in (("age", "2"), ("note", 2)):
        with pytest.raises(TypeError, match=f"'{field}' holds"):
            pets[pets[field] == value]


@pytest.mark.parametrize("field", ["labels", "images"])
def test_a_field_cannot_be_assigned_to(pets, field):
    with pytest.raises(AttributeError, match=field):
        setattr(pets, field, np.ones(3))
    with pytest.raises(TypeError):
        pets[field][0] = 1
    pets.name = "mine"
    assert pets.name == "mine" and pets.labels[:].tolist() == [0, 1, 0]


def test_a_class_is_found_by_name(pets):
    assert "dog" in pets.labels and 1 in pets.labels and "b" in pets.note
    assert "dog" not in pets[:1].labels and "bird" not in pets.labels and 2 not in pets.labels
