"""The lazy PIL image. Pillow's own files are lazy too: whatever needs pixels calls `load`, or takes `im`."""

import operator
import traceback
from functools import partial
from typing import Any

from PIL import Image

from tilestream._schema.box import Box
from tilestream._transforms.lazy import operands
from tilestream._transforms.lazy.canvas import Canvas
from tilestream._transforms.lazy.graph import Size, cropped
from tilestream._transforms.lazy.image import Call, Lazy, StandIn
from tilestream._transforms.lazy.operands import Effect, Operand, Result
from tilestream._transforms.lazy.resize import Resizing
from tilestream._transforms.lazy.specs import PictureSpec

_LINEAR_MODES = ("L", "LA", "RGB", "RGBA", "F")
_METHODS = {"box": "bicubic"} | {name: name for name in ("nearest", "bilinear", "bicubic", "lanczos", "hamming")}


class LazyPicture(Lazy, Image.Image, metaclass=StandIn):
    """Once it is read, it becomes a plain `Image`."""

    real_type = Image.Image

    def __init__(self, result: Result) -> None:
        Image.Image.__init__(self)
        self._canvas, self._probe = Canvas(result.node, result.spec), result.probe
        self._mode, self._size = result.probe.mode, result.node.size[::-1]
        self.info, self.palette = result.probe.info, result.probe.palette

    def _place(self) -> tuple[Canvas, Box]:
        return self._canvas, self._canvas.node.box

    def _operand(self) -> Operand:
        self._probe.info, self._probe.palette = self.info, self.palette  # the user may have replaced them
        return Operand(self._canvas.node, PictureSpec(self._probe))

    def _settled(self) -> Image.Image:
        real = self._operand().spec.wrap(self._canvas.pixels(self._canvas.node.box))
        real.load()
        self.palette, self.im = real.palette, real.im
        return self

    def load(self) -> Any:
        return self._real(_pillow_call()).load()

    @property
    def im(self) -> Any:
        return self._real(_pillow_call()).im

    @im.setter
    def im(self, core: Any) -> None:
        del self._canvas, self._probe
        self.__class__ = Image.Image  # type: ignore[assignment]
        self.im = core

    def close(self) -> None:
        self.im = None
        self.close()

    def __eq__(self, other: object) -> bool:
        return Call(operator.eq, (self, other), {}).real("==")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real("pickling").__reduce_ex__(protocol)

    def _like(self, node: Any) -> "LazyPicture":
        spec = self._operand().spec
        return LazyPicture(Result(node, spec, spec.wrap(spec.probe())))

    def _per_pixel(self, name: str, effect: Effect | None, *args: Any, **kwargs: Any) -> Any:
        call = Call(getattr(Image.Image, name), (self, *args), kwargs)
        return LazyPicture(result) if effect and (result := call.deferred(effect)) else call.real(name)

    def copy(self) -> Image.Image:
        return self._like(self._canvas.node)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Image.Image:
        return self.copy()

    def crop(self, box: Any = None) -> Image.Image:
        if box is None:
            return self.copy()
        left, top, right, bottom = (round(float(side)) for side in box)
        inside = Box(max(top, 0), max(left, 0), min(bottom, self.height), min(right, self.width))
        if min(inside.size) <= 0:
            return self._probe.crop((left - right, top - bottom, 0, 0))  # all padding, empty, or Pillow's error
        crop = self._like(cropped(self._canvas.node, inside))
        sides = inside.y0 - top, bottom - inside.y1, inside.x0 - left, right - inside.x1
        if not any(sides):
            return crop
        padded = operands.padded(_crop_around, crop._operand(), sides, "constant")
        around = left - inside.x0, top - inside.y0, right - inside.x0, bottom - inside.y0
        return LazyPicture(padded) if padded else crop._real("crop").crop(around)

    def transpose(self, method: Any) -> Image.Image:
        return self._per_pixel("transpose", Effect.MOVES, method)

    def convert(self, mode: Any = None, *args: Any, **kwargs: Any) -> Image.Image:  # type: ignore[override]
        if mode == self.mode and not args and not kwargs:
            return self.copy()
        linear = mode in _LINEAR_MODES and self.mode in _LINEAR_MODES and not args and not kwargs
        effect = None if mode in ("1", "P", "PA") else Effect.COPIES if linear else Effect.CHANGES  # those dither
        return self._per_pixel("convert", effect, mode, *args, **kwargs)

    def getchannel(self, channel: int | str) -> Image.Image:
        return self._per_pixel("getchannel", Effect.COPIES, channel)

    def split(self) -> tuple[Image.Image, ...]:
        bands = len(self.getbands())
        return tuple(map(self.getchannel, range(bands))) if bands > 1 else (self.copy(),)

    def point(self, lut: Any, mode: str | None = None) -> Image.Image:
        if callable(lut) and self.mode in ("L", "LA", "P", "RGB", "RGBA"):  # the user's function runs now, and once
            lut = list(map(lut, range(256))) * len(self.getbands())
        return self._per_pixel("point", Effect.CHANGES, lut, mode)

    def getpalette(self, rawmode: str | None = "RGB") -> list[int] | None:
        return self._like(self._canvas.node)._probe.getpalette(rawmode)

    def putpalette(self, data: Any, rawmode: str = "RGB") -> None:
        if self.mode not in ("L", "P"):
            return self._real("putpalette").putpalette(data, rawmode)
        self._probe.putpalette(data, rawmode)
        self._mode, self.palette = self._probe.mode, self._probe.palette

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        try:
            width, height = map(operator.index, size)
            method = Image.Resampling(Image.Resampling.BICUBIC if resample is None else resample).name.lower()
            left, top, right, bottom = (0, 0, *self.size) if box is None else box
            fitting = 0 <= left < right <= self.width and 0 <= top < bottom <= self.height
        except (TypeError, ValueError):
            fitting = False
        if not fitting:
            return self._real("resize").resize(size, resample, box, reducing_gap)
        whole = (left, top, right, bottom) == (0, 0, *self.size)
        if whole and (width, height) == self.size:
            return self.copy()
        method = "nearest" if self.mode in ("1", "P") else method
        weighted = self.mode in ("LA", "RGBA") and method != "nearest"  # by alpha, as overviews are not
        plain = whole and not weighted and reducing_gap is None
        ours = None if weighted else _METHODS.get(method)
        resizing = Resizing((height, width), ours, plain, (top, left, bottom, right))
        on_probe = partial(_resize_to, resample=resample, reducing_gap=reducing_gap)
        on_image = partial(on_probe, box=None if whole else (left, top, right, bottom))
        resized = operands.resized(on_probe, self._operand(), resizing, on_image)
        return LazyPicture(resized) if resized else on_image(self._real("resize"), resizing.size)

    def reduce(self, factor: Any, box: Any = None) -> Image.Image:
        across, down = factor if isinstance(factor, list | tuple) else (factor, factor)
        whole_blocks = all(isinstance(n, int) and n > 0 for n in (across, down))
        whole_blocks = whole_blocks and self.width % across == self.height % down == 0
        if box is not None or not whole_blocks or self.mode not in ("L", "RGB", "F"):
            return self._real("reduce").reduce(factor, box)
        resizing = Resizing((self.height // down, self.width // across), "bicubic", separable=False)
        reduced = operands.resized(_resize_to, self._operand(), resizing, lambda image, _: image.reduce(factor))
        return LazyPicture(reduced) if reduced else self._real("reduce").reduce(factor)


def _resize_to(image: Image.Image, size: Size, **options: Any) -> Image.Image:
    return image.resize(size[::-1], **options)


def _crop_around(image: Image.Image, width: int) -> Image.Image:
    return image.crop((-width, -width, image.width + width, image.height + width))


def _pillow_call() -> str:
    """The function of Pillow's that the user's code is in."""
    name = "load"
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("PIL."):
            name = frame.f_code.co_name
        elif module != __name__:
            break
    return "its conversion to an array" if name == "__array_interface__" else name
