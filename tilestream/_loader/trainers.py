"""What launchers and trainers expect of a loader, and how they tell it their settings."""

import os
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import SequentialSampler

_LIGHTNING_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")


def ranks_on_this_host() -> int:
    """torchrun says how many. Lightning's launcher gives only the world's size, and starts a rank for each GPU."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    world = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    return min(world, torch.cuda.device_count() or world) if world > 1 else 1


def sampler_stand_in(set_epoch: Callable[[int], None], samples: int, in_order: bool) -> Any:
    """Trainers call its `set_epoch`, and Lightning judges by its class whether the loader shuffles."""
    sampler: Any = SequentialSampler(range(samples)) if in_order else SimpleNamespace()
    sampler.set_epoch = set_epoch
    return sampler


def is_overfitting() -> bool:
    """Whether the caller is a Lightning trainer with `overfit_batches`.

    That puts a new sampler into a `DataLoader`, and tells any other loader nothing, so only its own frames show it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loops = (
        own.f_locals.get("self") for own in frames if str(own.f_globals.get("__name__")).startswith(_LIGHTNING_LOOPS)
    )
    return any(getattr(getattr(loop, "trainer", None), "overfit_batches", 0) for loop in loops)
