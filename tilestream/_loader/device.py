"""Moving batches to a device, and transforming them there."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from tilestream._transforms import left_behind, objects, seeding
from tilestream._transforms.collate import map_tensors
from tilestream._transforms.transform import Transform


def check_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device='{device}', but torch sees {torch.cuda.device_count()} CUDA devices")
    return device


class Mover:
    """Copies batches to any device, when they are handed over."""

    works_ahead = False

    def __init__(self, device: torch.device | None) -> None:
        self.device = device

    def prepare(self, batch: Any) -> Any:
        """What can be done in a background thread."""
        return batch

    def start(self, batch: Any) -> Any:
        return batch if self.device is None else map_tensors(self._moved, batch, self._moved_by_itself)

    def _moved_by_itself(self, item: Any) -> Any:
        return item if (moved := item.to(self.device)) is None else moved

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        on_mps = self.device is not None and self.device.type == "mps"  # which has no float64
        return tensor.to(self.device, torch.float32 if on_mps and tensor.dtype == torch.float64 else tensor.dtype)

    def finish(self, started: Any) -> Any:
        return started


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, since torch keeps freed memory for each stream apart."""
    return torch.cuda.Stream(device)


class CudaMover(Mover):
    """Copies from pinned memory on a stream of its own, while the training step runs on the current one.

    torch's allocators reuse neither the pinned nor the device memory while a stream still needs it.
    """

    works_ahead = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))
        self._stream = _copy_stream(self.device)

    def prepare(self, batch: Any) -> Any:
        with torch.cuda.device(self.device):  # a new thread would otherwise open a context on device 0
            return map_tensors(torch.Tensor.pin_memory, batch, _pinned_by_itself)

    def start(self, batch: Any) -> Any:
        with torch.cuda.stream(self._stream):
            moved = map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), batch)
        return moved, self._stream.record_event()

    def finish(self, started: Any) -> Any:
        batch, copied = started
        current = torch.cuda.current_stream(self.device)
        current.wait_event(copied)

        def recorded(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(current)
            return tensor

        # Users' own classes hide their tensors from `record_stream`, so they move on the current stream.
        return map_tensors(recorded, batch, self._moved_by_itself)


def _pinned_by_itself(item: Any) -> Any:
    pinned = item.pin_memory() if hasattr(item, "pin_memory") else None
    return item if pinned is None else pinned


def mover_for(device: torch.device | None) -> Mover:
    return CudaMover(device) if device is not None and device.type == "cuda" else Mover(device)


def transform_batch(transform: Transform, batch: Any, seed: int, device: torch.device | None) -> Any:
    """Run `batch_transform` with randomness of its own, so that a resumed run draws the same."""
    if isinstance(batch, Mapping):
        images = [name for name in transform.image_fields if name in batch and transform.sees(name)]
        batch = {**batch, **{n: map_tensors(lambda t, n=n: transform.tagged(n, t), batch[n]) for n in images}}  # type: ignore[misc]
    elif transform.whole is None:
        raise TypeError(f"batch_transform for fields needs batches that are dicts, not {type(batch).__name__}")
    cuda = device if device is not None and device.type == "cuda" else None
    with transform.generators.preserved(), torch.random.fork_rng([cuda]) if cuda else nullcontext():
        seeding.seed_globals(seed)
        transform.generators.seed(seed)
        if cuda:
            torch.cuda.default_generators[cuda.index].manual_seed(seed)
        if not _takes_objects(transform) or not isinstance(batch, dict) or transform.image_fields[0] not in batch:
            return transform(batch)
        images = batch[transform.image_fields[0]]
        batch |= {key: _on_canvas(batch[key], images) for key in transform.boxed.objects if key in batch}
        with objects.following_v2():
            return objects.map_targets(objects.settled, transform(batch))


def _takes_objects(transform: Transform) -> bool:
    return bool(transform.boxed.objects and transform.image_fields and transform.whole)


def _on_canvas(targets: Any, images: Any) -> Any:
    """Each sample's objects, in each view, as torchvision v2 knows them."""
    if objects.is_target(targets):
        return objects.as_bounding_boxes(targets, left_behind.size_of(images))
    return list(map(_on_canvas, targets, images))
