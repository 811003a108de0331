"""What to read for some samples: their boxes, the tiles under those, and their other values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilestream._common import counted
from tilestream._dataset.plan import Plan, on_reduced_pixels
from tilestream._dataset.subsets import snap
from tilestream._dataset.view import View
from tilestream._loader.recognise import as_crop
from tilestream._loader.schedule import Items
from tilestream._sampling import hashing
from tilestream._sampling.boxes import Boxes
from tilestream._sampling.crops import CenterCrop, Chain, Custom, DoesNotFit, Draw, RandomCrop, RandomResizedCrop

EXTRAS = ("index", "box", "padding", "seed")

_PROBES = 64
_EAGER_SIDE = 256  # an image of one tile gains nothing from being lazy, and loses the merging of requests
_PLANNING_BYTES = 512
_SMALL_SAMPLE = 32 << 10


@dataclass(frozen=True)
class Cut:
    """One field's boxes, view by view within sample by sample."""

    plan: Plan
    canvases: np.ndarray
    """Rows of (height, width, top, left): the delivered size, and where the pixels lie in it."""
    methods: list[str]
    fills: list[float]
    later: list[list[Boxes]]
    """For each view, the stages after the first."""

    def samples(self, start: int, stop: int) -> "Cut":
        boxes = slice(start * len(self.methods), stop * len(self.methods))
        later = [[stage[start:stop] for stage in stages] for stages in self.later]
        return replace(self, plan=self.plan[boxes], canvases=self.canvases[boxes], later=later)


@dataclass(frozen=True)
class Work:
    """All that is needed to make some samples, without the table."""

    items: Items
    boxes: np.ndarray
    """(samples, views, 4)."""
    values: dict[str, np.ndarray | list[Any]]
    cuts: dict[str, Cut]
    layouts: dict[str, np.ndarray]
    blobs: dict[str, list[bytes]] | None = None
    """Each cut's tiles, if they were fetched ahead."""

    def __len__(self) -> int:
        return len(self.boxes)

    def samples(self, start: int, stop: int) -> "Work":
        return Work(
            self.items[start:stop],
            self.boxes[start:stop],
            {name: values[start:stop] for name, values in self.values.items()},
            {name: cut.samples(start, stop) for name, cut in self.cuts.items()},
            {name: layout[start:stop] for name, layout in self.layouts.items()},
        )


def batch_key(field: str) -> str:
    """A column that shares its name with one of the loader's own keys gives way."""
    return f"{field}_" if field in EXTRAS else field


def choose_fields(view: View, fields: Sequence[str] | str | None) -> list[str]:
    known = view.catalog.fields
    chosen = list(known) if fields is None else [fields] if isinstance(fields, str) else list(fields)
    for name in chosen:
        if name not in known and name not in EXTRAS[:3]:
            raise ValueError(f"there is no field {name!r}; the dataset has {list(known)}")
    if not chosen:
        raise ValueError(f"fields is empty; choose from {list(known)}")
    return chosen


class Recipe:
    """`lazy_fields` are those that a transform may crop by itself. They are left unread where that pays."""

    def __init__(self, view: View, fields: Sequence[str], crop: Any, lazy_fields: Sequence[str] = ()) -> None:
        catalog = view.catalog
        self.view = view
        self.image_fields = [name for name in catalog.readers if name in fields]
        self.columns = [name for name in catalog.fields if name in fields and name not in catalog.readers]
        self.several = isinstance(crop, list)
        self.crops = [as_crop(one) for one in (crop if self.several else [crop])]
        if not self.crops:
            raise ValueError("crop=[] gives no view of an image; pass at least one crop, or None")
        self.lazy = list(lazy_fields) if crop is None and view.size_range()[1].max() > _EAGER_SIDE else []
        self.resizes = any(chain._resizes() for chain in self.crops)
        self.held_bytes = _PLANNING_BYTES + sum(map(catalog.stored_bytes, self.columns)) // len(catalog)
        """What a planned sample takes in memory besides its tiles."""
        self._snap = snap(view, self.image_fields)
        self.crops = list(map(self._without_idle_padding, self.crops))
        for chain in self.crops:
            self._check_fit(chain)
            self._check_fills(chain)
        self.sizes = [self._common_size(chain) for chain in self.crops]
        """For each view, the size that all samples have in the first image field, or None."""

    @property
    def remote(self) -> bool:
        return any(store.remote for store in self.view.catalog.stores)

    @property
    def small(self) -> bool:
        """Whether samples are so small that merging their reads matters more than anything else."""
        return self.sample_bytes()[0] < _SMALL_SAMPLE

    @property
    def fetched_ahead(self) -> bool:
        """Whether the loader's own process has to read tiles into the buffer, and not each worker as it goes."""
        return (self.remote or self.small) and len(self.lazy) < len(self.image_fields)

    def _try(self, chain: Chain, sizes: np.ndarray, indices: np.ndarray) -> Boxes:
        return chain._apply(Boxes.whole(sizes), Draw(hashing.mix(hashing.key("probe"), indices), indices, self._snap))

    def _surely_fits(self, chain: Chain) -> bool:
        if any(isinstance(step, Custom) for step in chain.steps):
            return False
        least, most = self.view.size_range()
        extremes = np.array([least, (least[0], most[1]), (most[0], least[1]), [least.max()] * 2])
        try:
            self._try(chain, extremes, np.arange(4))
        except DoesNotFit:
            return False
        return True

    def _without_idle_padding(self, chain: Chain) -> Chain:
        """A crop that pads no image can share its stage with a resize after it, and its fill does not matter."""
        steps = list(chain.steps)
        for number, step in enumerate(steps):
            if isinstance(step, RandomCrop | CenterCrop) and step.pad:
                unpadded = replace(step, pad=False)
                steps[number] = unpadded if self._surely_fits(Chain((*steps[:number], unpadded))) else step
        return Chain(tuple(steps))

    def _check_fills(self, chain: Chain) -> None:
        for step in chain.steps:
            for name in self.image_fields if getattr(step, "pad", True) else ():
                reader = self.view.catalog.readers[name]
                argument = "mask_fill" if reader.mask and hasattr(step, "mask_fill") else "fill"
                value = getattr(step, argument, 0)
                with np.errstate(invalid="ignore"):
                    held = reader.dtype.kind in "fc" or np.array(value).astype(reader.dtype) == value
                if not held:
                    raise ValueError(
                        f"{argument}={value} is no {reader.dtype} value, so it cannot pad {name!r}. "
                        "Pad with one that is, such as 255, and replace it in batch_transform"
                    )

    def _check_fit(self, chain: Chain) -> None:
        size = chain._size()
        if size and (size[0] % self._snap or size[1] % self._snap):
            raise ValueError(f"an image field is {self._snap} times smaller, so crop={size} must be a multiple of that")
        if any(isinstance(step, Custom) for step in chain.steps):
            return
        if self._surely_fits(chain):
            return
        sizes = self.view.sizes(self.view.catalog.first_field)  # only now is it worth reading the whole table
        try:
            self._try(chain, sizes, np.arange(len(sizes)))
        except DoesNotFit as error:
            rows = np.flatnonzero(error.rows)
            worst = int(rows[sizes[rows].min(axis=1).argmin()])
            shown = size[0] if size and size[0] == size[1] else size
            raise ValueError(
                f"crop={shown} does not fit {len(rows):,} of {counted(len(sizes), 'image')} (smallest: "
                f"{self.view.describe(worst)}, {sizes[worst, 0]}x{sizes[worst, 1]}); "
                f"use ts.RandomCrop({shown}, pad=True) or ts.RandomResizedCrop({shown})"
            ) from None

    def _common_size(self, chain: Chain) -> tuple[int, int] | None:
        view, first = self.view, self.view.catalog.first_field
        if chain._size() or not len(view):
            return chain._size()
        least, most = view.size_range()
        if any(isinstance(step, Custom) for step in chain.steps):
            indices = np.linspace(0, len(view) - 1, _PROBES).astype(np.int64)
            sizes = view.frames(first, indices)[:, 2:]
        elif (least == most).all() or (view.whole and not chain.steps):
            indices, sizes = np.arange(2), np.array([least, most])
        else:
            indices, sizes = np.arange(len(view)), view.sizes(first)
        sizes = self._try(chain, sizes, indices).sizes
        return (int(sizes[0, 0]), int(sizes[0, 1])) if (sizes == sizes[0]).all() else None

    def sample_bytes(self) -> tuple[float, float]:
        """Estimates for one sample: what is fetched and held for it, and its decoded size."""
        catalog = self.view.catalog
        fetched, decoded = float(self.held_bytes), 0.0
        for name in self.image_fields:
            reader, scale = catalog.readers[name], float(catalog.scale(name)) ** 2
            whole = sum(segment.images[name].decoded_bytes for _, segment in catalog.segments) / len(catalog)
            for size in self.sizes:
                own = size[0] * size[1] * scale * reader.channels * reader.dtype.itemsize if size else whole
                decoded += own
                if name not in self.lazy:  # tiles overhang a crop, which takes about six times its own bytes
                    fetched += catalog.stored_bytes(name) / len(catalog) * min(6 * own / whole, 1)
        return fetched, decoded

    def plan(self, items: Items) -> Work:
        """Reads the table and shard indexes, and no pixels."""
        view, catalog = self.view, self.view.catalog
        samples = view.samples(items.indices)
        layouts = {name: catalog.layout(name, samples) for name in {catalog.first_field, *self.image_fields}}
        frames = view.frames(catalog.first_field, items.indices, layouts[catalog.first_field])
        views = []
        for number, chain in enumerate(self.crops):
            draw = Draw(hashing.mix(items.keys, number), items.indices, self._snap)
            boxes = chain._apply(Boxes.whole(frames[:, 2:]), draw).moved(frames[:, :2])
            if len(chain.steps) == 1 and isinstance(chain.steps[0], RandomResizedCrop) and self._snap == 1:
                # A random box may give up a few pixels, and whole pixels are resized five times as fast.
                corners = on_reduced_pixels(boxes.corners, boxes.sizes, layouts[catalog.first_field])
                boxes = replace(boxes, corners=corners, limits=corners)
            views.append(boxes)
        cuts = {
            name: self._cut(name, samples, layouts[name], views) for name in self.image_fields if name not in self.lazy
        }
        values = {name: catalog.values(name, samples) for name in self.columns}
        reported = np.stack([boxes.reported() for boxes in views], axis=1)
        return Work(items, reported, values, cuts, {name: layouts[name] for name in self.image_fields})

    def _cut(self, field: str, samples: np.ndarray, layout: np.ndarray, views: list[Boxes]) -> Cut:
        reader = self.view.catalog.readers[field]
        stages = [boxes.scaled(self.view.catalog.scale(field)).stages for boxes in views]
        views = [first for first, *_ in stages]
        corners = np.stack([boxes.limits for boxes in views], axis=1).reshape(-1, 4)
        places = np.stack([np.hstack([boxes.sizes, *boxes.content()]) for boxes in views], axis=1).reshape(-1, 6)
        plan = reader.plan(samples.repeat(len(views)), layout.repeat(len(views), axis=0), corners, places[:, 4:])
        methods, fills = zip(*(boxes.treatment(reader.mask) for boxes in views), strict=True)
        return Cut(plan, places[:, :4], list(methods), list(fills), [later for _, *later in stages])
