"""What the `show` functions return: captioned panels that a notebook draws and a script saves."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from tilestream._common import counted
from tilestream._display import markup

_NARROWEST = 128  # leaves room for a caption under a tall image
_SHEET_WIDTH, _GAP, _LINE = 1100, 10, 16


@dataclass(frozen=True)
class Panel:
    image: Image.Image
    caption: Sequence[str]

    @property
    def width(self) -> int:
        return max(self.image.width, _NARROWEST)

    def html(self) -> str:
        # About two lines of text each.
        lines = [markup.escape(line, self.width // 3) for line in self.caption]
        caption = [markup.div(line, markup.FAINT if number else "margin-top:3px") for number, line in enumerate(lines)]
        style = f"width:{self.width}px;max-width:100%;font-size:12px"
        return markup.div(markup.image(self.image) + "".join(caption), style)


def panels_html(panels: Sequence[Panel]) -> str:
    return markup.side_by_side((panel.html() for panel in panels), _GAP)


class Figure:
    """Images with captions under a title. `save` writes them to a file."""

    def __init__(self, title: str, panels: Sequence[Panel]) -> None:
        self._title, self._panels = title, panels
        self._drawn_in: int | None = None

    def __repr__(self) -> str:
        return f"<picture of {counted(len(self._panels), 'image')}: {self._title}; .save('name.png') writes it>"

    def _repr_html_(self) -> str:
        return markup.page(markup.div(markup.escape(self._title)), panels_html(self._panels))

    def _ipython_display_(self) -> None:
        # Once a cell: as the last expression, it comes here a second time.
        shell = _shell()
        if shell is not None and self._drawn_in != shell.execution_count:
            self._drawn_in = shell.execution_count
            shell.display_pub.publish({"text/html": self._repr_html_(), "text/plain": repr(self)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one image file, in the format that the name's ending says."""
        self.to_pil().save(path)

    def to_pil(self) -> Image.Image:
        """The whole picture as one image, on white."""
        font = ImageFont.load_default(12)
        places = []
        x, y = _GAP, 2 * _GAP + _LINE
        right, bottom = int(font.getlength(self._title)) + 2 * _GAP, y
        for panel in self._panels:
            if x > _GAP and x + panel.width > _SHEET_WIDTH:
                x, y = _GAP, bottom
            places.append((x, y))
            x += panel.width + _GAP
            right, bottom = max(right, x), max(bottom, y + panel.image.height + _LINE * len(panel.caption) + _GAP)

        sheet = Image.new("RGB", (right, bottom), "white")
        draw = ImageDraw.Draw(sheet)
        draw.text((_GAP, _GAP), self._title, "black", font)
        for panel, (x, y) in zip(self._panels, places, strict=True):
            sheet.paste(panel.image, (x, y))
            for number, line in enumerate(panel.caption):
                place = x, y + panel.image.height + 2 + _LINE * number
                draw.text(place, markup.shorten(line, panel.width // 6), "#333", font)
        return sheet


def shown(picture: Figure) -> Figure:
    """Draw it now if this is a notebook, so that `show` also works in a loop or in the middle of a cell."""
    if hasattr(_shell(), "kernel"):
        picture._ipython_display_()
    return picture


def _shell() -> Any:
    """The running IPython shell, if any. Nobody runs one without having imported it."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
