"""From planned work to samples and batches. This is all that a worker, thread or process, ever runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tilestream._dataset.view import View
from tilestream._loader import pixels, seeding
from tilestream._loader.clock import Clock
from tilestream._loader.collate import Box, collate, join
from tilestream._loader.failures import named
from tilestream._loader.lazy import load_together, loaded
from tilestream._loader.lazy_reads import LazyReads
from tilestream._loader.recipe import Recipe, Work, batch_key, choose_fields
from tilestream._loader.recycling import Allocator
from tilestream._loader.schedule import Items
from tilestream._loader.transform import IMAGE_TYPES, SampleTransform
from tilestream._storage.scope import current_scope
from tilestream.errors import CorruptError, MissingError, TilestreamError


class Maker:
    def __init__(
        self,
        view: View,
        crop: Any,
        fields: Sequence[str] | None,
        transform: Any,
        image_type: str,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function of a list of samples, not {collate_fn!r}")
        self.fields = choose_fields(view, fields)
        image_fields = [name for name in view.catalog.readers if name in self.fields]
        self.keys = [batch_key(name) if name in view.catalog.fields else name for name in self.fields]
        self.collate_fn = collate_fn
        self.by_sample = transform is not None or collate_fn is not None
        """Whether users' code runs on samples, and not only ours on whole batches."""
        self._transform = SampleTransform({} if transform is None else transform, image_type, self.keys, image_fields)
        self._seen = [name for name in image_fields if transform is None or self._transform.sees(name)]
        if crop is None and image_fields:
            crop = self._transform.take_crop()
        lazy = self._seen if transform is not None and image_type == "tensor" else ()
        self.recipe = recipe = Recipe(view, self.fields, crop, lazy)

        lists = [name for name in recipe.columns if view.catalog.kind(name) in ("ragged", "npy", "json", "mixed")]
        if not recipe.several and not recipe.sizes[0]:
            lists += [name for name in image_fields if not self._transform.sees(name)]
        self._list_keys = {batch_key(name) for name in lists if name not in self._transform.per_field}

    def part(self, work: Work, whole: bool, empty: Allocator) -> Any:
        """A batch if the work is a `whole` one, else a part for `merge`."""
        clock = Clock("decode")
        try:
            if not self.by_sample:
                return self._batch(work, clock, empty)
            samples = self.samples(work, clock)
            return self._collate(samples, work.items) if whole else samples
        finally:
            clock.switch("decode")
            current_scope().add(**clock.seconds)

    def merge(self, parts: list[Any], items: Items, empty: Allocator) -> Any:
        if self.by_sample:
            return self._collate([sample for part in parts for sample in part], items)
        per_view = {*self.recipe.image_fields, "box"} if self.recipe.several else ()
        columns = {key: [part[key] for part in parts] for key in parts[0]}
        return {
            key: [join(view, empty) for view in zip(*column, strict=True)] if key in per_view else join(column, empty)
            for key, column in columns.items()
        }

    def _views(self, views: Sequence[Any]) -> Any:
        return list(views) if self.recipe.several else views[0]

    def _batch(self, work: Work, clock: Clock, empty: Allocator) -> dict[str, Any]:
        batch = {name: self._views(pixels.batched(self.recipe, work, name, clock, empty)) for name in work.cuts}
        for name, values in work.values.items():
            batch[batch_key(name)] = _tensor(values) if isinstance(values, np.ndarray) else list(map(_tensor, values))
        batch["index"] = _tensor(work.items.indices)
        batch["box"] = self._views([_tensor(boxes) for boxes in work.boxes.swapaxes(0, 1)])
        if work.items.padding is not None:
            batch["padding"] = _tensor(work.items.padding)
        return batch

    def _collate(self, samples: list[Any], items: Items) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        batch = collate(samples, self._list_keys)
        if isinstance(batch, dict) and items.padding is not None:
            batch["padding"] = _tensor(items.padding)
        return batch

    def samples(self, work: Work, clock: Clock, reseed: bool = True) -> list[Any]:
        """The transformed samples, one after another. `reseed` seeds the global generators for each."""
        recipe, transform, scope = self.recipe, self._transform, current_scope()
        boxes = {
            name: pixels.decoded(recipe, work, name, pixels.fetched(recipe, work, name, clock)) for name in work.cuts
        }
        reads = LazyReads(recipe, work, clock)
        seeds = seeding.seeds(work.items.keys).tolist()

        def make(row: int) -> Any:
            scope.check()
            clock.switch("decode")
            images = {name: [next(views) for _ in recipe.crops] for name, views in boxes.items()}

            def run(image_type: str) -> Any:
                sample = self._sample(work, row, seeds[row], images, reads, image_type)
                clock.switch("transform")
                if reseed:
                    seeding.seed_all(seeds[row])
                for pipeline in transform.own_generators:
                    pipeline.set_random_seed(seeds[row])
                return transform(sample)

            with named(recipe.view, work.items.indices[row], lambda error: self._advice(error, run)):
                return run(transform.image_type)

        def finish(row: int, sample: Any) -> Any:
            with named(recipe.view, work.items.indices[row]):
                return loaded(sample)

        if not recipe.lazy:
            return list(map(make, range(len(work))))
        samples = list(map(make, range(len(work))))
        with suppress(MissingError, CorruptError):  # `finish` meets it again, and knows the sample
            load_together(samples)
        return list(map(finish, range(len(work)), samples))

    def _sample(
        self, work: Work, row: int, seed: int, images: dict[str, list[np.ndarray]], reads: LazyReads, image_type: str
    ) -> dict[str, Any]:
        transform = self._transform
        sample: dict[str, Any] = {}
        for name in self.recipe.image_fields:
            if name in images:
                form = image_type if name in self._seen else "tensor"
                sample[name] = self._views([transform.present(name, view, form) for view in images[name]])
            elif image_type == "tensor":
                sample[name] = transform.tagged(name, reads.tensor(name, row))
            else:
                whole = reads.tensor(name, row).numpy()
                sample[name] = transform.present(
                    name, whole.reshape(-1, *whole.shape[-2:]).transpose(1, 2, 0), image_type
                )
        for name, values in work.values.items():
            value = values[row]
            if isinstance(value, np.generic):
                value = value.item() if value.dtype in (np.int64, np.float64, np.bool_) else value
            elif isinstance(value, np.ndarray):
                value = value.copy() if image_type == "numpy" else _tensor(value)
            sample[batch_key(name)] = value
        sample["index"] = int(work.items.indices[row])
        sample["box"] = self._views([Box(*box) for box in work.boxes[row].tolist()])
        if work.items.padding is not None:
            sample["padding"] = bool(work.items.padding[row])
        if transform.whole is not None:
            sample["seed"] = seed
        return sample

    def _advice(self, error: Exception, run: Callable[[str], Any]) -> str:
        """Find out by trying whether the transform only wants its images in another form."""
        if isinstance(error, TilestreamError):
            return ""
        for image_type in IMAGE_TYPES:
            if image_type != self._transform.image_type:
                with suppress(Exception):
                    run(image_type)
                    return f"\nThe transform works with image_type={image_type!r}; pass that."
        return ""


def _tensor(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
