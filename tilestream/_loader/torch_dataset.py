"""The map-style dataset, for a stock `DataLoader` and for trainers that build their own."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilestream._loader.clock import Clock
from tilestream._loader.collate import Box
from tilestream._loader.maker import Maker
from tilestream._loader.schedule import Items


class TorchDataset(torch.utils.data.Dataset[Any]):
    """Crops follow torch's global generator, which a `DataLoader` seeds for each worker."""

    def __init__(self, maker: Maker) -> None:
        self._maker = maker

    def __len__(self) -> int:
        return len(self._maker.recipe.view)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a `DataLoader` calls for a batch, so that the batch's requests are in flight together."""
        recipe = self._maker.recipe
        keys = torch.randint(2**62, (len(indices),), device="cpu").numpy().astype(np.uint64)
        work = recipe.plan(Items(recipe.view.positions(indices), keys))
        samples = self._maker.samples(work, Clock("decode"), reseed=False)
        for sample in samples:
            if isinstance(sample, dict) and isinstance(box := sample.get("box"), Box | list):
                sample["box"] = torch.tensor(box) if isinstance(box, Box) else list(map(torch.as_tensor, box))
        return samples
