"""The pixels of boxes of one image field, in three steps that can run in different places: plan, fetch, decode."""

import struct
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from tilestream._dataset.channels import conform
from tilestream._dataset.locate import Locator, Tiles, merge, read_ranges
from tilestream._dataset.pixel_cache import PixelCache
from tilestream._dataset.plan import (
    ARRAY,
    DIRECT,
    FROM_CACHE,
    INTO_CACHE,
    MASK_OVERSAMPLING,
    OVERSAMPLING,
    ROUTE,
    SAMPLE,
    SIZE,
    WINDOW,
    Plan,
    count_halvings,
)
from tilestream._dataset.resample import Resampler, resample
from tilestream._format import chunks, orientation, tiles
from tilestream._format.jpeg.splice import Splicer, one_window
from tilestream._format.manifest import HEIGHT, ORIENTATION, PART, ROW, WIDTH, is_mask
from tilestream._format.part import Part
from tilestream._storage import Store
from tilestream._storage.scope import current_scope
from tilestream.errors import CorruptError

_DECODE_ERRORS = (ValueError, RuntimeError, IndexError, ZeroDivisionError, struct.error)

_SMALL_WINDOW_TILES = 25


class ImageReader:
    """Reads one field. `parts` are numbered as the `layout` rows given to `plan` number them."""

    def __init__(
        self, field: str, stores: Sequence[Store], parts: Sequence[tuple[int, Part]], channels: int, dtype: np.dtype
    ) -> None:
        self.stores, self.channels, self.dtype = stores, channels, dtype
        self.mask = is_mask(field)
        self.cache: PixelCache | None = None
        self._arrays = [(store, level) for store, part in parts for level in part.levels]
        self._locator = Locator(stores, self._arrays)
        self._overviews = np.array([len(part.overviews) for _, part in parts])
        self._bases = (self._overviews + 1).cumsum() - self._overviews - 1
        self._jpeg_tiles = np.array([level.tile * (level.codec == "jpeg") for _, level in self._arrays])
        self._shrinks = np.array([8 if part.codec == "jpeg" else 1 for _, part in parts])

    def plan(self, samples: np.ndarray, layout: np.ndarray, corners: np.ndarray, sizes: np.ndarray | None) -> Plan:
        """Plan upright boxes (y0, x0, y1, x1), each resized to its row of `sizes` if that is not its own size."""
        part, turn, stored = layout[:, PART], layout[:, ORIENTATION], layout[:, [HEIGHT, WIDTH]]
        corners = orientation.to_stored(corners, stored, turn).astype(float)
        extents = corners[:, 2:] - corners[:, :2]
        sizes = extents.astype(np.int64) if sizes is None else orientation.turned(sizes, turn)
        resized = ((sizes != extents).any(axis=1) | (corners % 1 != 0).any(axis=1)) & sizes.all(axis=1)

        halvings = count_halvings(extents, sizes, MASK_OVERSAMPLING if self.mask else OVERSAMPLING)
        level = np.clip(halvings - 1, 0, self._overviews[part])
        reduction = np.where(level > 0, 2 << level, 1)
        shrink = np.minimum((1 << halvings) // reduction, self._shrinks[part])

        size = -(-stored // reduction[:, None])
        boxes = corners / (reduction * shrink)[:, None]
        low, high = np.floor(boxes[:, :2]).astype(np.int64), np.ceil(boxes[:, 2:]).astype(np.int64)
        windows = np.hstack([low * shrink[:, None], np.minimum(high * shrink[:, None], size)])
        windows[~sizes.all(axis=1)] = 0

        route, fetched = np.full(len(samples), DIRECT), windows
        if self.cache is not None:
            # Overviews and shrunken decodes give other pixels than a resize of the cached image would.
            route = np.where(reduction * shrink > 1, DIRECT, INTO_CACHE - self.cache.held[samples])
            whole = np.hstack([np.zeros_like(size), size * (route == INTO_CACHE)[:, None]])
            fetched = np.where((route == DIRECT)[:, None], windows, whole)
            current_scope().add(cache_hits=int((route == FROM_CACHE).sum()))
        arrays = self._bases[part] + level
        steps = np.column_stack([samples, arrays, route, turn, shrink, size, windows, sizes * resized[:, None]])
        return Plan(steps, boxes - np.tile(low, 2), self._locator.locate(arrays, layout[:, ROW], fetched, size))

    def whole_images(self, layout: np.ndarray, overviews: bool) -> list[Tiles]:
        """Every tile of some images, level by level."""
        found = []
        for level in range(1 + overviews * int(self._overviews[layout[:, PART]].max())):
            rows = layout[self._overviews[layout[:, PART]] >= level]
            size = -(-rows[:, [HEIGHT, WIDTH]] // (2 << level if level else 1))
            windows = np.hstack([np.zeros_like(size), size])
            found.append(self._locator.locate(self._bases[rows[:, PART]] + level, rows[:, ROW], windows, size))
        return found

    def fetch(self, located: Tiles) -> list[bytes]:
        """The bytes of each tile, all requested at once."""
        reads = merge(located)
        data = read_ranges(self.stores, reads.ranges)
        return [data[number][start:end] for number, start, end in reads.cuts.tolist()]

    def fill_caches(self, layout: np.ndarray, overviews: bool) -> None:
        """Bring whole images into the stores' caches, as far as those have room."""
        for located in self.whole_images(layout, overviews):
            ranges = merge(located).ranges
            for number, store in enumerate(self.stores):
                store.fill([wanted[1:] for wanted in ranges if wanted[0] == number])

    def checked(self, located: Tiles, blobs: list[bytes], start: int = 0, stop: int | None = None) -> list[bytes]:
        """Some of the fetched tiles, once their checksums hold."""
        some = blobs[start:stop]
        if not all(map(chunks.intact, some)):
            for i, blob in enumerate(some):
                if not chunks.intact(blob):
                    number, offset, length, _ = located.places[start + i].tolist()
                    store, key = located.objects[number]
                    some[i] = chunks.read_again(self.stores[store], key, (offset, length))
        return some

    def decode(
        self,
        plan: Plan,
        blobs: list[bytes],
        methods: Sequence[str] = (),
        resampler: Resampler = resample,
        rgbx: bool = False,
    ) -> Iterator[np.ndarray]:
        """Each box, upright, as (height, width, channels). Copy it before changing it: it may lie in the cache.

        Boxes that are resized take their turns through `methods`. With `rgbx`, a box of an RGB field may come with a
        fourth, meaningless channel, which makes it quicker to resize and to take apart.
        """
        first = plan.tiles.first.tolist()
        widened = (rgbx and self.channels == 3) & (plan.boxes % 1 == 0).all(axis=1)

        splicer, places = self._shared_splicer(plan, blobs)

        def read(i: int, array: int, window: Sequence[int], size: Sequence[int], shrink: int, wide: bool) -> np.ndarray:
            part = self._arrays[array][1]
            wide = wide and part.codec == "jpeg" and part.channels == 3
            try:
                if part.codec == "zstd":
                    pixels = tiles.decode_window(part, self.checked(plan.tiles, blobs, *first[i : i + 2]), window)
                elif splicer and i in places:
                    pixels = splicer.pixels(places[i], shrink, wide)
                else:
                    some = self.checked(plan.tiles, blobs, *first[i : i + 2])
                    pixels = one_window(some, part.tile, window, size).pixels(0, shrink, wide)
                return pixels if wide else conform(pixels, self.channels, self.dtype)
            except _DECODE_ERRORS as error:
                store, key = plan.tiles.objects[plan.tiles.places[first[i], 0]]
                raise CorruptError(
                    f"{self.stores[store].describe(key)} is corrupt: {error}; {chunks.REPAIR}"
                ) from error

        for i, step in enumerate(plan.steps.tolist()):
            sample, array, route, turn, shrink, height, width, y0, x0, y1, x1, *size = step
            if y1 == y0:
                pixels = np.empty((0, 0, self.channels), self.dtype)
            elif self.cache is None or route == DIRECT:
                pixels = read(i, array, (y0, x0, y1, x1), (height, width), shrink, widened[i])
            else:
                if not self.cache.held[sample]:
                    self.cache.put(sample, read(i, array, (0, 0, height, width), (height, width), 1, False))
                pixels = self.cache.image(sample)[y0:y1, x0:x1]
            if size[0]:
                method = methods[i % len(methods)] if methods else "nearest" if self.mask else "bilinear"
                pixels = resampler(pixels, plan.boxes[i].tolist(), size, method)
            yield orientation.upright(pixels, turn)

    def _shared_splicer(self, plan: Plan, blobs: list[bytes]) -> tuple[Splicer | None, dict[int, int]]:
        """One splicer for the plan's small JPEG windows, and each one's place in it. A large one is spliced alone."""
        counts, tile = np.diff(plan.tiles.first), self._jpeg_tiles[plan.steps[:, ARRAY]]
        chosen = (tile > 0) & (plan.steps[:, ROUTE] == DIRECT) & (counts > 0) & (counts <= _SMALL_WINDOW_TILES)
        if not chosen.any():
            return None, {}
        try:
            some = list(compress(self.checked(plan.tiles, blobs), chosen.repeat(counts).tolist()))
            splicer = Splicer(some, tile[chosen], plan.steps[chosen, WINDOW], plan.steps[chosen, SIZE])
        except (CorruptError, *_DECODE_ERRORS):
            return None, {}  # taken one by one, the damaged box raises in its turn
        return splicer, {i: place for place, i in enumerate(np.flatnonzero(chosen).tolist())}

    def decode_stack(self, plan: Plan, blobs: list[bytes]) -> np.ndarray | None:
        """What `decode` gives, as one array, if the boxes are one and the same window of small images; else None."""
        steps = plan.steps
        _, array, route, turn, _, _, _, y0, x0, y1, x1, resized, _ = steps[0].tolist()
        if resized or turn != 1 or y1 == y0 or (steps[:, ARRAY:] != steps[0, ARRAY:]).any():
            return None
        if self.cache is not None and route == FROM_CACHE and self.cache.uniform:
            return self.cache.stack()[steps[:, SAMPLE], y0:y1, x0:x1]
        part = self._arrays[array][1]
        if route != DIRECT or part.codec != "zstd" or max(y1, x1) > part.tile:
            return None
        try:
            stack = tiles.decode_whole_tiles(part, self.checked(plan.tiles, blobs))
        except (CorruptError, *_DECODE_ERRORS):
            return None  # `decode` finds out which image it is
        return conform(stack[:, y0:y1, x0:x1], self.channels, self.dtype)
