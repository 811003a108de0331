"""Serving the reads of lazy tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilestream._format.manifest import HEIGHT, WIDTH
from tilestream._loader.clock import Clock
from tilestream._loader.lazy import Canvas, LazyPlain, Unread, Window
from tilestream._loader.pixels import channels_first, torch_dtype
from tilestream._loader.recipe import Recipe, Work
from tilestream._storage.scope import current_scope


class LazyReads:
    def __init__(self, recipe: Recipe, work: Work, clock: Clock) -> None:
        self._view, self._work, self._clock = recipe.view, work, clock
        self._samples = recipe.view.samples(work.items.indices)
        self._frames = {name: recipe.view.frames(name, work.items.indices, work.layouts[name]) for name in recipe.lazy}

    def tensor(self, field: str, row: int) -> LazyPlain:
        reader = self._view.catalog.readers[field]
        top, left, height, width = self._frames[field][row].tolist()
        canvas = Canvas(self._read, (field, row), torch_dtype(reader.dtype), (top, left, top + height, left + width))
        return LazyPlain(Unread(canvas, (0, 0, height, width), () if reader.mask else (reader.channels,)))

    def _read(self, wanted: Sequence[tuple[Any, Window]]) -> list[torch.Tensor]:
        results: dict[int, torch.Tensor] = {}
        for field in {token[0] for token, _ in wanted}:
            reader = self._view.catalog.readers[field]
            places = [i for i, (token, _) in enumerate(wanted) if token[0] == field]
            rows, corners = [wanted[i][0][1] for i in places], np.array([wanted[i][1] for i in places])
            layout = self._work.layouts[field][rows]
            self._clock.switch("fetch")
            plan = reader.plan(self._samples[rows], layout, corners, None)
            blobs = reader.fetch(plan.tiles)
            self._clock.switch("decode")
            for place, pixels in zip(places, reader.decode(plan, blobs, rgbx=True), strict=True):
                results[place] = channels_first(pixels, reader.channels)
            shares = (corners[:, 2:] - corners[:, :2]).prod(axis=1) / (layout[:, HEIGHT] * layout[:, WIDTH])
            current_scope().add(lazy_reads=len(places), lazy_share=shares.sum())
        self._clock.switch("transform")
        return [results[i] for i in range(len(wanted))]
