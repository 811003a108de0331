"""Comparisons, `to_pandas`, and splits by group."""

import numpy as np
import pytest
import torch

from tests.support.pictures import noise, store

ROWS = [
    {"labels": "cat", "guess": "cat", "score": 0.5, "day": "2026-01-02", "maybe": None, "boxes": [1], "ok": True},
    {"labels": "dog", "guess": "fox", "score": 2.0, "day": "2025-12-31", "maybe": 3, "boxes": [], "ok": False},
    {"labels": "eel", "guess": "eel", "score": 1.0, "day": "2026-03-01", "maybe": 1, "boxes": [2, 3], "ok": True},
]
ROWS = [{**row, "single": np.float32(0.1 * (i + 1))} for i, row in enumerate(ROWS)]


def of(rows, folder):
    return store([{"images": noise(2, 2), **row} for row in rows], folder / "store")


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return of(ROWS, tmp_path_factory.mktemp("columns"))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("ds.score > 0.5", [1, 2]),
        ("1 >= ds.score", [0, 2]),
        ("(ds.score < 2) & (ds.labels != 'cat')", [2]),
        ("ds.labels >= 1", [1, 2]),
        ("ds.labels.isin(['cat', 2])", [0, 2]),
        ("np.isin(ds.labels, ['dog'])", [1]),
        ("np.isin(ds.labels, ['dog'], invert=True)", [0, 2]),
        ("np.isin(ds.guess, ['fox', 'owl'])", [1]),
        ("np.isin(ds.score, [1, 2])", [1, 2]),
        ("np.isin(ds.labels, test_elements=['dog'])", [1]),
        ("np.array(['cat', 'cat', 'eel']) != ds.labels", [1]),
        ("np.arange(3) == ds.labels", [0, 1, 2]),
        ("ds.single.isin([0.1]) & (ds.single == 0.1)", [0]),
        ("ds.score > torch.ones(3)", [1]),
        ("ds.labels.isin(torch.tensor([1]))", [1]),
        ("ds.labels == ds.guess", [0, 2]),
        ("ds.guess != ds.labels", [1]),
        ("ds.score == ds.score", [0, 1, 2]),
        ("ds.score > ds.labels", [0, 1]),
        ("ds.labels == np.array(['cat', 'cat', 'eel'], object)", [0, 2]),
        ("ds.day >= '2026'", [0, 2]),
        ("ds.maybe < 5", [1, 2]),
        ("ds.maybe == None", [0]),
        ("ds.boxes.isin([3])", [2]),
        ("~ds.ok", [1]),
        ("ds.ok & (ds.score * 2 > 1)", [2]),
        ("np.concatenate([ds.score, ds.score])[1:4] > 1", [0]),
    ],
)
def test_comparisons_select(expression, expected, ds):
    assert ds[eval(expression, {"np": np, "torch": torch, "ds": ds})].indices.tolist() == expected


@pytest.mark.parametrize(
    "expression", ["ds.labels.isin(['cow'])", "ds.labels > 'cat'", "ds.score > 'a'", "ds.day < 3", "ds.score.isin('a')"]
)
def test_a_comparison_that_cannot_hold_is_refused_by_name(expression, ds):
    with pytest.raises((TypeError, ValueError), match=r"field '(labels|score|day)'"):
        eval(expression)


def test_to_pandas(ds, tmp_path):
    frame = ds[::-1].to_pandas()
    assert list(frame.columns) == ds.fields[1:] and frame.index.tolist() == [0, 1, 2]
    assert frame.labels.cat.codes.tolist() == [2, 1, 0] and frame.ok.dtype == bool
    assert frame.assign(boxes=frame.boxes.map(list)).to_dict("records") == ROWS[::-1]
    assert ds[:0].to_pandas().shape == (0, 8)
    tagged = of([{"labels": ["b", "a"], "v": [1, 2]}, {"labels": [], "v": [3, 4]}], tmp_path)
    frame = tagged.to_pandas()
    assert frame.labels.tolist() == [["a", "b"], []] and frame.v[1].tolist() == [3, 4]
    assert tagged.labels.isin(["b"]).tolist() == [True, False]
    assert tagged.update(frame, progress=False).to_pandas().labels.tolist() == [["a", "b"], []]


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.arange(200).repeat(rng.integers(1, 8, 200))).tolist()
    rows = [{"patient": f"p{i}", "number": i, "labels": "rare" if i % 20 == 0 else "ab"[i % 2]} for i in ids]
    return of(rows, tmp_path_factory.mktemp("patients"))


@pytest.mark.parametrize("stratify", [None, "labels"])
@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_on_both_sides(seed, stratify, patients):
    parts = patients.split(0.6, 0, 0.2, 0.2, group="patient", stratify=stratify, seed=seed)
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(len(patients)))
    assert sum(len(set(part.patient)) for part in parts) == 200
    assert [len(part) for part in parts] == pytest.approx(np.multiply([0.6, 0, 0.2, 0.2], len(patients)), abs=8)
    if stratify:
        for part, share in zip(parts, [0.6, 0, 0.2, 0.2], strict=True):
            counts = np.bincount(part.labels[:], minlength=3)
            assert counts == pytest.approx(share * np.bincount(patients.labels[:]), abs=9) and counts.all() == bool(
                share
            )


def test_groups_keep_their_side_when_the_data_is_reordered_or_grows(patients):
    def held_out(ds, **options):
        return set(ds.split(0.8, 0.2, group="number", **options)[1].number)

    full = held_out(patients)
    assert held_out(patients[::-1]) == full != held_out(patients, seed=1)
    assert len(held_out(patients[patients.number < 180]) ^ {n for n in full if n < 180}) <= 4
    assert set(patients.split(0.8, 0.2, group=patients.number[:] * 1.0)[1].number) == full


def test_few_groups(tmp_path):
    ds = of([{"site": site} for site in "a" * 20 + "bc"], tmp_path)
    assert all(min(map(len, ds.split(0.98, 0.01, 0.01, group="site", seed=seed))) == 1 for seed in range(6))
    for group, message in [("site", "'site' has 1 value"), ("images", "the columns are"), ([1], "one value for each")]:
        with pytest.raises(ValueError, match=message):
            ds[:9].split(0.5, 0.5, group=group)
