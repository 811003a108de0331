"""What to add to an error of users' code that may only want its images in another form. The code is not run again."""

import re

import numpy as np
import torch
from PIL import Image

from tilestream.errors import TilestreamError

_TYPES = {"tensor": torch.Tensor, "pil": Image.Image, "numpy": np.ndarray}
_NAMES = {"pil": r"PIL|Image\b|Picture", "numpy": r"ndarray|numpy|NumPy", "tensor": r"[Tt]ensor"}


def advice(error: Exception, image_type: str, from_files: bool) -> str:
    """`from_files` says that the code has steps of a library whose pipelines usually start from PIL images."""
    text = str(error)
    if isinstance(error, TilestreamError):
        return ""
    if image_type == "lazy" and re.search("not a numpy array|LazyArray", text):
        return "\nWith image_type='lazy', compiled code needs a slice of the image, or np.asarray(image) for all of it."
    own = "numpy" if image_type == "lazy" else image_type
    named = [name for name in _TYPES if re.search(_NAMES[name], text)]
    wanted = named if own in named or isinstance(error, TypeError) else []
    if isinstance(error, AttributeError) and isinstance(error.obj, _TYPES[own]):
        wanted = [name for name, cls in _TYPES.items() if hasattr(cls, error.name or "")]
    elif from_files and own == "tensor" and isinstance(error, TypeError | AttributeError) and named != ["numpy"]:
        wanted = ["pil"]
    choices = " or ".join(f"image_type={name!r}" for name in wanted if name != own)
    return choices and f"\nThe transform got its images as {image_type!r}. If it expects another form, pass {choices}."
