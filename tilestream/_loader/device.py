"""The stage that moves batches to a device."""

from functools import cache
from typing import Any

import torch

from tilestream._loader.stage import Stage
from tilestream._transforms.collate import map_tensors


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

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def prepare(self, batch: Any) -> Any:
        """What can be done in a background thread."""
        return batch

    def start(self, batch: Any) -> Any:
        return map_tensors(self._moved, batch, self._moved_by_itself)

    def _moved_by_itself(self, item: Any) -> Any:
        return item if (moved := item.to(self.device)) is None else moved

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        on_mps = self.device.type == "mps"  # which has no float64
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


def mover_for(device: torch.device) -> Mover:
    return CudaMover(device) if device.type == "cuda" else Mover(device)


class ToDevice(Stage[Any]):
    def __init__(self, source: Stage[Any], mover: Mover) -> None:
        self.source, self._mover, self._moving = source, mover, list[Any]()

    def __next__(self) -> Any:
        batch = self._mover.finish(self._moving.pop() if self._moving else self._mover.start(next(self.source)))
        if self._mover.works_ahead and self.source.ready:
            self._moving.append(self._mover.start(next(self.source)))
        return batch
