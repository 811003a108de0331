"""The map-style dataset, for a stock `DataLoader` and for trainers that build their own."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilestream._loader.samples import SampleBuilder
from tilestream._sampling.order import SampleIds
from tilestream._transforms.collate import SampleBox


class TorchDataset(torch.utils.data.Dataset[Any]):
    """Crops follow torch's global generator, which a `DataLoader` seeds for each worker."""

    def __init__(self, builder: SampleBuilder) -> None:
        self._builder = builder
        if builder.planner.crops[0].steps or builder.needed:  # now, since other processes do the reading
            builder.planner.view.passes.finish(builder.new_pass(in_order=True))

    def __len__(self) -> int:
        return len(self._builder.planner.view)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a `DataLoader` calls for a batch, so that the batch's requests are in flight together."""
        planner = self._builder.planner
        keys = torch.randint(2**62, (len(indices),), device="cpu").numpy().astype(np.uint64)
        ids = SampleIds(planner.view.positions(indices), keys)
        with self._builder.transform.generators.preserved(with_globals=False):
            samples = self._builder.samples(planner.plan(ids), reseed=False)
        self._builder.warnings.warn()
        for sample in samples:
            if isinstance(sample, dict) and isinstance(box := sample.get("box"), SampleBox | list):
                sample["box"] = torch.tensor(box) if isinstance(box, SampleBox) else list(map(torch.as_tensor, box))
        return samples
