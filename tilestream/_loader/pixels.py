"""From a cut's tiles to tensors."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from tilestream._dataset.resample import resample
from tilestream._loader.clock import Clock
from tilestream._loader.failures import named
from tilestream._loader.recipe import Recipe, Work
from tilestream._loader.recycling import Allocator
from tilestream._sampling.boxes import Boxes
from tilestream.errors import CorruptError, MissingError


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def channels_first(pixels: np.ndarray, channels: int | None = None) -> torch.Tensor:
    out = np.empty((channels or pixels.shape[2], *pixels.shape[:2]), pixels.dtype)
    _take_apart(pixels, out)
    return torch.from_numpy(out)


def _take_apart(pixels: np.ndarray, out: np.ndarray) -> None:
    """Copy the first channels of (height, width, channels) pixels to the planes of `out`."""
    channels, height, width = out.shape
    rgbx = pixels.strides[1:] == (4, 1) and pixels.shape[2] == 4 and pixels.dtype == np.uint8 and pixels.strides[0] > 0
    if rgbx and out.size > 4096:
        # Narrowing 32-bit words to their low bytes is vector code, and twice as fast as a strided copy of bytes. Words
        # that start in the last pixel would reach past it, so the last row is copied as it is.
        out[:, :-1] = as_strided(pixels.view("<u4"), (channels, height - 1, width), (1, pixels.strides[0], 4))
        out[:, -1] = pixels[-1, :, :channels].T
    else:
        out[:] = pixels.transpose(2, 0, 1)[:channels]


def _resample(pixels: np.ndarray, box: Sequence[float], size: Sequence[int], method: str) -> np.ndarray:
    """torch has vector code for 8-bit pictures that is far faster than Pillow's, but it takes only whole pixels."""
    if pixels.dtype != np.uint8 or method not in ("bilinear", "bicubic") or list(box) != [0, 0, *pixels.shape[:2]]:
        return resample(pixels, box, size, method)
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(image, tuple(size), mode=method, antialias=True)[0].permute(1, 2, 0).numpy()


def fetched(recipe: Recipe, work: Work, field: str, clock: Clock) -> list[bytes]:
    """The tiles of a field's cut, read now unless they were fetched ahead."""
    if work.blobs is not None:
        return work.blobs[field]
    reader, cut = recipe.view.catalog.readers[field], work.cuts[field]
    clock.switch("fetch")
    try:
        return reader.fetch(cut.plan.tiles)
    except (MissingError, CorruptError):
        for row in range(len(work)):  # find the sample that it belongs to
            with named(recipe.view, work.items.indices[row]):
                reader.fetch(cut.samples(row, row + 1).plan.tiles)
        raise
    finally:
        clock.switch("decode")


def decoded(recipe: Recipe, work: Work, field: str, blobs: list[bytes], rgbx: bool = False) -> Iterator[np.ndarray]:
    """Each view of each sample as (height, width, channels), padded where its crop pads. Copy before changing."""
    reader, cut = recipe.view.catalog.readers[field], work.cuts[field]
    boxes = reader.decode(cut.plan, blobs, cut.methods, _resample, rgbx)
    for number, (height, width, top, left) in enumerate(cut.canvases.tolist()):
        try:
            pixels = next(boxes)
        except Exception:
            with named(recipe.view, work.items.indices[number // len(cut.methods)]):
                raise
        row, view = divmod(number, len(cut.methods))
        pixels = _padded(pixels, (height, width), (top, left), cut.fills[view])
        for stage in cut.later[view]:
            pixels = _through(stage[row : row + 1], pixels, reader.mask)
        yield pixels


def _padded(pixels: np.ndarray, size: Sequence[int], corner: Sequence[int], fill: float) -> np.ndarray:
    if pixels.shape[:2] == tuple(size):
        return pixels
    canvas = np.full((*size, pixels.shape[2]), fill, pixels.dtype)
    canvas[corner[0] :, corner[1] :][: pixels.shape[0], : pixels.shape[1]] = pixels
    return canvas


def _through(stage: Boxes, pixels: np.ndarray, mask: bool) -> np.ndarray:
    """One image's later stage, on the pixels that the stage before it gave."""
    (method, fill), (corner, size) = stage.treatment(mask), (rows[0].tolist() for rows in stage.content())
    box = stage.limits[0].clip(0, np.tile(pixels.shape[:2], 2)).tolist()
    content = _resample(pixels, box, size, method if stage.method else "nearest") if all(size) else pixels[:0, :0]
    return _padded(content, stage.sizes[0].tolist(), corner, fill)


def batched(
    recipe: Recipe, work: Work, field: str, clock: Clock, empty: Allocator
) -> list[torch.Tensor | list[torch.Tensor]]:
    """For each view, a (samples, channels, height, width) tensor, or a list if the sizes can differ."""
    reader, cut = recipe.view.catalog.readers[field], work.cuts[field]
    blobs = fetched(recipe, work, field, clock)
    count = len(recipe.crops)
    outs: list[np.ndarray | list[np.ndarray]] = []
    for number, size in enumerate(recipe.sizes):
        sizes = cut.later[number][-1].sizes if cut.later[number] else cut.canvases[number::count, :2]
        if size and (sizes == sizes[0]).all():
            outs.append(empty((len(work), reader.channels, *sizes[0].tolist()), reader.dtype))
        else:
            outs.append([empty((reader.channels, *own), reader.dtype) for own in sizes.tolist()])

    stack = reader.decode_stack(cut.plan, blobs) if count == 1 and isinstance(outs[0], np.ndarray) else None
    if stack is not None and not cut.later[0] and (cut.canvases[:, :2] == stack.shape[1:3]).all():
        np.copyto(outs[0], stack.transpose(0, 3, 1, 2))  # type: ignore[arg-type]
    else:
        for number, pixels in enumerate(decoded(recipe, work, field, blobs, rgbx=True)):
            _take_apart(pixels, outs[number % count][number // count])

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.squeeze(-3) if reader.mask else array)

    return [list(map(tensor, out)) if isinstance(out, list) else tensor(out) for out in outs]
