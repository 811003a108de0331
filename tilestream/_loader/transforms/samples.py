"""From a plan and its tiles to samples that the user's transform has seen, and to their batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from tilestream._arrays import runs
from tilestream._dataset.view import View
from tilestream._loader.batch import allocate, as_tensor, copied, per_crop, read_images
from tilestream._loader.batch_plan import BatchPlan, Planner, batch_key, choose_fields
from tilestream._loader.epoch import Items
from tilestream._loader.failures import DAMAGE, named
from tilestream._loader.transforms import seeding
from tilestream._loader.transforms.collate import Box, collate
from tilestream._loader.transforms.lazy import Canvas, LazyPlain, Unread, Window, load_together, loaded
from tilestream._loader.transforms.transform import IMAGE_TYPES, SampleTransform
from tilestream._read.fetch import TileBytes, fetch
from tilestream._read.plan import Windows, plan
from tilestream._read.read import read_into
from tilestream._storage.scope import current_scope, timed
from tilestream.errors import TilestreamError

_PIXELS_AT_ONCE = 1 << 20  # that are decoded before the transform has made them smaller

Images = dict[str, list[np.ndarray]]
"""One sample's pixels, by field and by crop."""


class SampleBuilder:
    """What a loader's options mean for single samples. This is all that a worker process runs."""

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
        fields = choose_fields(view, fields)
        images = {name: field for name, field in view.catalog.images.items() if name in fields}
        self.keys = [batch_key(name) if name in view.catalog.fields else name for name in fields]
        self.masks = {name: field.mask for name, field in images.items()}
        self.collate_fn = collate_fn
        self.needed = transform is not None or collate_fn is not None
        """Whether users' code runs on samples. If not, a batch is made whole."""
        self._transform = SampleTransform({} if transform is None else transform, image_type, self.keys, self.masks)
        self._seen = [name for name in images if transform is None or self._transform.sees(name)]
        if crop is None and images:
            crop = self._transform.take_crop()
        lazy = self._seen if transform is not None and image_type == "tensor" else ()
        self.planner = planner = Planner(view, fields, crop, lazy)

        lists = [name for name in planner.columns if view.catalog.kind(name) in ("ragged", "npy", "json", "mixed")]
        if not planner.several and not planner.sizes[0]:
            lists += [name for name in images if not self._transform.sees(name)]
        self._list_keys = {batch_key(name) for name in lists if name not in self._transform.per_field}

    def part(self, planned: BatchPlan, tiles: list[TileBytes] | None, whole: bool) -> Any:
        """A batch if the plan is a `whole` one, else its samples."""
        samples = self.samples(planned, tiles)
        return self.collate(samples, planned.items) if whole else samples

    def collate(self, samples: list[Any], items: Items) -> Any:
        with timed("transform"):
            if self.collate_fn is not None:
                return self.collate_fn(samples)
            batch = collate(samples, self._list_keys)
        if isinstance(batch, dict) and items.padding is not None:
            batch["padding"] = copied(items.padding)
        return batch

    def samples(self, planned: BatchPlan, tiles: list[TileBytes] | None = None, reseed: bool = True) -> list[Any]:
        """The transformed samples, one after another. `reseed` seeds the global generators for each."""
        view, transform, indices = self.planner.view, self._transform, planned.items.indices
        lazy, values = _LazyReads(self.planner, planned), self.planner.values(planned)
        seeds = seeding.seeds(planned.items.keys).tolist()

        def run(row: int, images: Images, image_type: str) -> Any:
            sample = self._images(images, lazy, row, image_type) | self._values(planned, values, row, image_type)
            if transform.whole is not None:
                sample["seed"] = seeds[row]
            if reseed:
                seeding.seed_all(seeds[row])
            for pipeline in transform.own_generators:
                pipeline.set_random_seed(seeds[row])
            return transform(sample)

        samples = []
        with timed("transform"):
            for row, images in enumerate(self._decoded(planned, tiles)):
                current_scope().check()
                with named(view, indices[row], partial(self._advice, partial(run, row, images))):
                    samples.append(run(row, images, transform.image_type))
            if self.planner.lazy:
                with suppress(*DAMAGE):  # the loop below meets it again, and knows the sample
                    load_together(samples)
                for row, sample in enumerate(samples):
                    with named(view, indices[row]):
                        samples[row] = loaded(sample)
        return samples

    def _decoded(self, planned: BatchPlan, tiles: list[TileBytes] | None) -> Iterator[Images]:
        fields, reads = self.planner.view.catalog.images, planned.reads
        if tiles is None:
            with suppress(*DAMAGE):  # `read_images` meets it again, and finds the sample
                tiles = [fetch(fields[read.field], read.plan) for read in reads]
        planar = [self._transform.image_type == "tensor" or read.field not in self._seen for read in reads]
        pixels = sum((read.boxes.sizes.prod(axis=1) for read in reads), np.zeros(len(planned), np.int64))
        for rows in runs(pixels, _PIXELS_AT_ONCE):
            some = planned[rows]
            outs = [allocate(fields[r.field], r.boxes.sizes, planar=p) for r, p in zip(some.reads, planar, strict=True)]
            own = tiles and [every[read.plan.tiles_of(rows)] for every, read in zip(tiles, reads, strict=True)]
            read_images(self.planner, some, own, outs)
            for row in range(len(some)):
                images: Images = {}
                for read, out in zip(reads, outs, strict=True):
                    images.setdefault(read.field, []).append(out[row])
                yield images

    def _images(self, images: Images, lazy: "_LazyReads", row: int, image_type: str) -> dict[str, Any]:
        transform, sample = self._transform, {}
        for name in self.planner.image_fields:
            if name in images:
                form = image_type if name in self._seen else "tensor"
                sample[name] = per_crop(self.planner, [transform.present(name, one, form) for one in images[name]])
            elif image_type == "tensor":
                sample[name] = transform.tagged(name, lazy.tensor(name, row))
            else:
                whole = np.moveaxis(np.array(lazy.tensor(name, row).numpy(), ndmin=3), 0, 2)
                sample[name] = transform.present(name, whole, image_type)
        return sample

    def _values(self, planned: BatchPlan, values: dict[str, Any], row: int, image_type: str) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        for key, column in values.items():
            value = column[row]
            if isinstance(value, np.generic):
                value = value.item() if value.dtype in (np.int64, np.float64, np.bool_) else value
            elif isinstance(value, np.ndarray):
                value = value.copy() if image_type == "numpy" else copied(value)
            sample[key] = value
        sample["index"] = int(planned.items.indices[row])
        sample["box"] = per_crop(self.planner, [Box(*box) for box in planned.boxes[row].tolist()])
        if planned.items.padding is not None:
            sample["padding"] = bool(planned.items.padding[row])
        return sample

    def _advice(self, run: Callable[[str], Any], error: Exception) -> str:
        """Find out by trying whether the transform only wants its images in another form."""
        for image_type in () if isinstance(error, TilestreamError) else IMAGE_TYPES:
            if image_type != self._transform.image_type:
                with suppress(Exception):
                    run(image_type)
                    return f"\nThe transform works with image_type={image_type!r}; pass that."
        return ""


class _LazyReads:
    """Makes the lazy tensors of a plan's samples, and reads for them."""

    def __init__(self, planner: Planner, planned: BatchPlan) -> None:
        view, indices = planner.view, planned.items.indices
        self._fields, self._layouts, self._samples = view.catalog.images, planned.layouts, view.samples(indices)
        self._dtypes = {name: torch.from_numpy(np.empty(0, self._fields[name].dtype)).dtype for name in planner.lazy}
        self._frames = {name: view.frames(name, indices, planned.layouts[name]) for name in planner.lazy}

    def tensor(self, name: str, row: int) -> LazyPlain:
        field, (top, left, height, width) = self._fields[name], self._frames[name][row].tolist()
        canvas = Canvas(self._read, (name, row), self._dtypes[name], (top, left, top + height, left + width))
        return LazyPlain(Unread(canvas, (0, 0, height, width), () if field.mask else (field.channels,)))

    def _read(self, wanted: Sequence[tuple[Any, Window]]) -> list[torch.Tensor]:
        results: dict[int, torch.Tensor] = {}
        for name in {token[0] for token, _ in wanted}:
            field, places = self._fields[name], [i for i, (token, _) in enumerate(wanted) if token[0] == name]
            rows, boxes = [wanted[i][0][1] for i in places], np.array([wanted[i][1] for i in places])
            with timed("fetch"):
                planned = plan(field, Windows(self._samples[rows], self._layouts[name][rows], boxes))
            out = allocate(field, sizes := boxes[:, 2:] - boxes[:, :2])
            read_into(field, planned, fetch(field, planned), out)
            results |= {place: as_tensor(pixels, mask=False) for place, pixels in zip(places, out, strict=True)}
            shares = sizes.prod(axis=1) / planned.windows["image_size"].prod(axis=1)
            current_scope().add(lazy_reads=len(places), lazy_share=shares.sum())
        return [results[i] for i in range(len(wanted))]
