"""What a crop will do to a view's images, found out when the loader is made."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilestream._common import counted
from tilestream._dataset.subsets import snap
from tilestream._dataset.view import View
from tilestream._sampling import hashing
from tilestream._sampling.boxes import CropBoxes
from tilestream._sampling.crops import CenterCrop, Chain, DoesNotFit, Draw, RandomCrop

_PROBES = 64


class CropChecks:
    def __init__(self, view: View, image_fields: Sequence[str]) -> None:
        self._view, self._image_fields = view, image_fields
        self._snap = snap(view, image_fields)

    def checked(self, chain: Chain) -> Chain:
        """A crop that pads no image loses its padding, so that it can share a phase with a resize after it."""
        steps = list(chain.steps)
        for number, step in enumerate(steps):
            if isinstance(step, RandomCrop | CenterCrop) and step.pad:
                unpadded = replace(step, pad=False)
                steps[number] = unpadded if self._surely_fits(Chain((*steps[:number], unpadded))) else step
        chain = Chain(tuple(steps))
        self._check_fit(chain)
        self._check_fills(chain)
        return chain

    def _try(self, chain: Chain, sizes: np.ndarray, indices: np.ndarray) -> CropBoxes:
        draw = Draw(hashing.mix(hashing.key("probe"), indices), indices, self._snap)
        return chain._apply(CropBoxes.whole(sizes), draw)

    def _surely_fits(self, chain: Chain) -> bool:
        if chain.custom:
            return False
        least, most = self._view.size_range()
        extremes = np.array([least, (least[0], most[1]), (most[0], least[1]), [least.max()] * 2])
        try:
            self._try(chain, extremes, np.arange(4))
        except DoesNotFit:
            return False
        return True

    def _check_fills(self, chain: Chain) -> None:
        for step in chain.steps:
            for name in self._image_fields if getattr(step, "pad", True) else ():
                field = self._view.catalog.images[name]
                argument = "mask_fill" if field.mask and hasattr(step, "mask_fill") else "fill"
                value = getattr(step, argument, 0)
                with np.errstate(invalid="ignore"):
                    held = field.dtype.kind in "fc" or np.array(value).astype(field.dtype) == value
                if not held:
                    raise ValueError(
                        f"{argument}={value} is no {field.dtype} value, so it cannot pad {name!r}. "
                        "Pad with one that is, such as 255, and replace it in batch_transform"
                    )

    def _check_fit(self, chain: Chain) -> None:
        size = chain._size
        if size and (size[0] % self._snap or size[1] % self._snap):
            raise ValueError(f"an image field is {self._snap} times smaller, so crop={size} must be a multiple of that")
        if chain.custom or self._surely_fits(chain):
            return
        sizes = self._view.sizes(self._view.catalog.first_field)  # only now is it worth reading the whole table
        try:
            self._try(chain, sizes, np.arange(len(sizes)))
        except DoesNotFit as error:
            rows = np.flatnonzero(error.rows)
            worst = int(rows[sizes[rows].min(axis=1).argmin()])
            shown = size[0] if size and size[0] == size[1] else size
            raise ValueError(
                f"crop={shown} does not fit {len(rows):,} of {counted(len(sizes), 'image')} (smallest: "
                f"{self._view.describe(worst)}, {sizes[worst, 0]}x{sizes[worst, 1]}); "
                f"use ts.RandomCrop({shown}, pad=True) or ts.RandomResizedCrop({shown})"
            ) from None

    def common_size(self, chain: Chain) -> tuple[int, int] | None:
        """The size that all samples get in the first image field, if there is one."""
        view, first = self._view, self._view.catalog.first_field
        if chain._size or not len(view):
            return chain._size
        least, most = view.size_range()
        if chain.custom:
            indices = np.linspace(0, len(view) - 1, _PROBES).astype(np.int64)
            sizes = view.sizes(first, indices)
        elif (least == most).all() or (view.whole and not chain.steps):
            indices, sizes = np.arange(2), np.array([least, most])
        else:
            indices, sizes = np.arange(len(view)), view.sizes(first)
        sizes = self._try(chain, sizes, indices).sizes
        return (int(sizes[0, 0]), int(sizes[0, 1])) if (sizes == sizes[0]).all() else None
