"""How well a linear model learns in one epoch of class-sorted samples, by their order."""

import statistics

import numpy as np
import torch

from tilestream._sampling import order

from .measuring import table

SAMPLES, CLASSES, FEATURES, BATCH, SEEDS = 200_000, 1000, 64, 64, 3


def accuracy(samples: np.ndarray, seed: int) -> float:
    """Each class is a noisy cloud around a random point."""
    torch.manual_seed(seed)
    means, labels = 0.5 * torch.randn(CLASSES, FEATURES), torch.from_numpy(samples) * CLASSES // SAMPLES
    weights = torch.zeros(FEATURES, CLASSES)
    biases = torch.zeros(CLASSES)
    for step, batch in enumerate(labels.split(BATCH)):
        points = means[batch] + torch.randn(len(batch), FEATURES)
        errors = torch.addmm(biases, points, weights).softmax(1)
        errors[range(len(batch)), batch] -= 1
        rate = 0.5 * (1 - step * BATCH / SAMPLES) / len(batch)
        weights.addmm_(points.T, errors, alpha=-rate)
        biases -= rate * errors.sum(0)
    unseen = torch.arange(CLASSES).repeat(20)
    scores = (means[unseen] + torch.randn(len(unseen), FEATURES)) @ weights + biases
    return (scores.argmax(1) == unseen).float().mean().item()


def main() -> None:
    torch.set_num_threads(1)
    layouts = {
        "a full shuffle": order.Layout(1, 1, 1),
        **{f"samples of {kb} KB": order.Layout.choose(SAMPLES, 1, BATCH, kb << 10) for kb in (1, 3, 12)},
        "the first release": order.Layout(1, 512, 64, version=1),
    }
    rows = []
    for name, layout in layouts.items():
        orders = (order.shuffled(np.arange(SAMPLES), SAMPLES, layout, seed, 0) for seed in range(SEEDS))
        mean = statistics.mean(accuracy(samples, seed) for seed, samples in enumerate(orders))
        rows.append([name, *(f"{n:,}" if layout.run > 1 else "" for n in (layout.cursors, layout.run)), f"{mean:.3f}"])
    table(["order", "cursors", "run", "accuracy"], rows)


if __name__ == "__main__":
    main()
