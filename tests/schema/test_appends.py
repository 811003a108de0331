import random
from itertools import pairwise

import numpy as np
import pytest

from tests.changes.support import update
from tests.schema.support import IDS, names, sample, save, table
from tests.support.pictures import store
from tilestream.errors import SourceError

CELLS = ["1", "2", "10", "12", "007", "1.50", "-3", "", "A2", "cat", "dog"]
COLOURS = {(0, 0, 0): 0, (255, 255, 255): 1, (9, 9, 9): 2}


def test_a_table_is_read_by_the_stored_types(url):
    store(table("a", patient=["12", "A2"], age=[1, 2]), url)
    for _ in range(2):
        ds = store(table("b", image=["a-0.png"] * 2, patient=["12", "1.50"], age=["", ""]), url, mode="append")
    assert (list(ds.patient), list(ds.age)) == (["12", "A2", "12", "1.50"], [1, 2, None, None])
    with pytest.raises(SourceError, match=r"'age' holds numbers, but line 2 of c\.csv has 'old'"):
        store(table("c", patient=["12"], age=["old"]), url, mode="append")
    with pytest.raises(SourceError, match="'age' holds numbers, but the new value for sample 0 has 'old'"):
        update(ds[[0]], {"age": ["old"]})


@pytest.mark.parametrize(("first", "second"), [("a", 1), (1, "a"), (b"a", "a"), ([1], 1), ("", 1)])
def test_values_of_another_type_are_refused(first, second, url):
    update(store([sample(value=None)], url), {"value": [first]})
    for source in ([sample(value=second)], store([sample(value=second)], "other")):
        with pytest.raises(SourceError, match="'value' holds"):
            store(source, url, mode="append")
    assert store([sample(value=None)] * 2, url, mode="append").value[1] is None


def test_too_many_samples_are_refused_from_the_shape(url):
    with pytest.raises(ValueError, match="at most 4,294,967,295"):
        store(np.broadcast_to(np.uint8(0), (2**32, 4, 4, 3)), url)


def content(ds):
    columns = {"labels": names(ds.labels), "paths": list(ds.paths)} if "labels" in ds.fields else {}
    columns |= {
        name: [np.asarray(own).tolist() for own in ds[name]] for name in ("masks", "value") if name in ds.fields
    }
    return [sorted(zip(ds.paths, own, strict=True), key=lambda pair: pair[0]) for own in columns.values()]


def by_tables(rng):
    pools = [rng.sample(own, rng.randint(1, 3)) for own in ([c for c in CELLS if c not in ("", "1.50", "-3")], CELLS)]
    rows = [(save(f"{n}.png"), *map(rng.choice, pools)) for n in range(5)]

    def part(name, rows):
        return table(name, **dict(zip(("image", "label", "value"), map(list, zip(*rows, strict=True)), strict=True)))

    cuts = [0, *sorted(rng.sample(range(1, 5), 2)), 5]
    yield from ((part(f"part{at}", rows[at:stop]), "append") for at, stop in pairwise(cuts))
    yield part("all", rows), "create"


def by_folders(rng):
    for number, name in enumerate(["1", "10", *rng.choices(["1", "2", "10", "cat"], k=2)]):
        path, grey = f"{name}/{rng.choice(['', 'deeper/'])}{number}.png", np.array([0, 255, 9], np.uint8)[IDS]
        save(f"img/{path}"), save(f"ann/{path}", rng.choice([grey, np.dstack([grey] * 3)]))
        if number:
            yield {"images": "img", "masks": "ann"}, "append_new"
    yield {"images": "img", "masks": "ann"}, "create"


@pytest.mark.parametrize(("arrivals", "rounds"), [(by_tables, 20), (by_folders, 5)])
def test_several_appends_equal_one_ingest_or_are_refused(arrivals, rounds, tmp_path, monkeypatch):
    equal = 0
    for seed in range(rounds):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        try:
            for step, (source, mode) in enumerate(arrivals(random.Random(seed))):
                classes = {"masks": COLOURS} if arrivals is by_folders and (not step or mode == "create") else None
                if mode == "create":
                    break
                appended = store(source, "appended", mode=mode, classes=classes)
        except SourceError:
            continue
        assert content(appended) == content(store(source, "at once", classes=classes)), seed
        equal += 1
    assert equal > rounds / 2


def test_a_column_that_began_empty_takes_numbers(url):
    for name, cell in (("a", ""), ("b", "7"), ("c", "")):
        ds = store(table(name, age=[cell]), url, mode="append")
    assert list(ds.age) == [None, 7, None]
