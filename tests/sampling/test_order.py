import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilestream._sampling import hashing, order


def epoch(total, ranks=1, batch_size=64, sample_bytes=3000, seed=0, number=0):
    layout = order.Layout.choose(total, ranks, batch_size, sample_bytes)
    return order.shuffled(np.arange(total), total, layout, seed, number)


def distinct_per_batch(labels, size):
    batches = np.sort(labels[: len(labels) // size * size].reshape(-1, size), axis=1)
    return 1 + (np.diff(batches, axis=1) != 0).sum(axis=1)


@pytest.mark.parametrize("version", [1, 2])
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 5), st.integers(1, 12), st.integers(1, 20), st.integers(0, 2**63))
def test_every_sample_comes_once(version, total, ranks, cursors, run, seed):
    layout = order.Layout(ranks, cursors, run if total // ranks // cursors else 1, version)
    samples = order.shuffled(np.arange(total), total, layout, seed, 0)
    assert np.array_equal(np.sort(samples), np.arange(total))
    some = np.arange(seed % total, total, 7)
    assert np.array_equal(order.shuffled(some, total, layout, seed, 0), samples[some])


@pytest.mark.parametrize(
    ("total", "classes", "batch_size", "ranks"),
    [(1000, 20, 16, 1), (50_000, 100, 64, 1), (200_000, 1000, 64, 1), (200_000, 1000, 64, 8), (200_000, 1000, 1024, 1)],
)
@pytest.mark.parametrize("arrangement", ["sorted", "periodic"])
def test_batches_are_mixed_from_the_first_to_the_last(total, classes, batch_size, ranks, arrangement):
    labels = np.arange(total) * classes // total if arrangement == "sorted" else np.arange(total) % classes
    full = distinct_per_batch(np.random.default_rng(0).permutation(labels), batch_size).mean()
    for rank in {0, ranks - 1}:
        mixing = distinct_per_batch(labels[epoch(total, ranks, batch_size)[rank::ranks]], batch_size) / full
        assert min(mixing[:10].mean(), mixing[-10:].mean(), mixing.mean()) >= 0.9


def test_a_window_of_rounds_is_one_run_of_neighbours_for_each_cursor():
    layout = order.Layout.choose(200_000, 1, 64, 3000)
    samples = np.sort(epoch(200_000)[layout.window : 2 * layout.window])
    assert (np.diff(samples) > 1).sum() <= layout.cursors <= len(samples) / 16


@pytest.mark.parametrize("period", [2, 4, 16, 25])
def test_labels_that_repeat_with_a_short_period_do_not_come_in_phase(period):
    labels = epoch(2048 * 400, sample_bytes=100)[: 2048 * 20].reshape(20, -1) % period
    assert max(np.bincount(one_round).max() for one_round in labels) < 1.6 * 2048 / period


def test_sorted_classes_come_as_evenly_as_with_a_full_shuffle():
    """In bursts, a model forgets a class before it comes again."""

    def unevenness(samples):
        return np.array([np.bincount(some // 200, minlength=1000) for some in samples.reshape(20, -1)]).var()

    assert unevenness(epoch(200_000, sample_bytes=1000)) <= unevenness(np.random.default_rng(0).permutation(200_000))
    first_release = order.shuffled(np.arange(200_000), 200_000, order.Layout(1, 512, 64, version=1), 0, 0)
    assert unevenness(epoch(200_000)) < unevenness(first_release) / 4  # larger samples get fewer cursors


def test_seeds_and_epochs_are_not_added():
    orders = [epoch(10_000, seed=seed, number=number) for seed, number in [(0, 0), (0, 1), (1, 0)]]
    assert all((a == b).mean() < 0.01 for a, b in [orders[:2], orders[1:]])


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_tiny_permutations_are_uniform(size):
    keys = hashing.mix(hashing.key("test"), np.arange(8000))
    for number in range(size):
        shares = np.bincount(hashing.permute(keys, np.full(8000, number), size), minlength=size) / 8000
        assert abs(shares * size - 1).max() < 0.12


def test_the_order_is_the_one_that_saved_states_refer_to():
    """A change to one of these orders needs a new `Layout.version`."""
    assert order.VERSION == 1
    assert epoch(100)[:4].tolist() == [66, 42, 63, 83]
    first = order.Layout(2, 512, 64, version=1)
    assert order.shuffled(np.arange(4), 50_000, first, 0, 0).tolist() == [23985, 10764, 10425, 24885]
    assert epoch(50_000, 2)[:4].tolist() == [48749, 35488, 7218, 2098]


def test_balanced_order_uses_each_stratum_equally_and_evenly():
    strata = np.repeat([0, 1, 2], [270, 20, 10])
    chosen = order.balanced(strata, hashing.key("test"))
    assert np.bincount(strata[chosen]).tolist() == [100, 100, 100]
    repeats = np.bincount(chosen, minlength=300)
    assert repeats[:270].max() == 1 and set(repeats[270:290]) == {5} and set(repeats[290:]) == {10}
