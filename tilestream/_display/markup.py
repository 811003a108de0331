"""Pieces of HTML. Styles are inline and text takes the page's colour, so every host and theme can show them."""

import base64
import html
import io
import re
from collections.abc import Iterable

from PIL import Image

BLUE, ORANGE = "#4c8dd6", "#e8853d"
FAINT = "opacity:0.7"


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters. The middle goes, since a path's end says the most."""
    line = " ".join(text.encode(errors="backslashreplace").decode().split())
    return line if len(line) <= limit else f"{line[: limit // 2]}…{line[limit // 2 + 1 - limit :]}"


def escape(text: str, limit: int = 400) -> str:
    # MathJax reads the parsed page, where an entity is a dollar again, but it never pairs delimiters across elements.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(shorten(text, limit)))


def div(content: str, style: str = "") -> str:
    return f'<div style="{style}">{content}</div>'


def page(*blocks: str) -> str:
    style = "display:flex;flex-direction:column;gap:10px;padding:4px 0;font-size:13px;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(filter(None, blocks))}</div>'


def side_by_side(blocks: Iterable[str], gap: int) -> str:
    return div("".join(blocks), f"display:flex;flex-wrap:wrap;align-items:flex-start;gap:10px {gap}px")


def columns(rows: Iterable[Iterable[str]], widths: str) -> str:
    """A table made of a grid, since hosts restyle real tables, each in its own way."""
    cells = "".join(f"<div>{cell}</div>" for row in rows for cell in row)
    return div(cells, f"display:grid;grid-template-columns:{widths};gap:2px 14px;align-items:center")


def bars(rows: Iterable[tuple[str, float, str]], colour: str = BLUE) -> str:
    """A bar chart from rows of a name, a share of the full length, and the figure to write."""

    def bar(share: float) -> str:
        filled = div("", f"height:10px;width:{100 * min(share, 1):.1f}%;background:{colour};border-radius:2px")
        return div(filled, "background:rgba(128,128,128,0.18);border-radius:2px")

    cells = ([escape(name, 32), bar(share), escape(figure)] for name, share, figure in rows)
    return columns(cells, "max-content 140px max-content")


def image(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88, subsampling=0)  # full colour resolution keeps thin lines sharp
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img src="{source}" alt="" width="{picture.width}" style="display:block;max-width:100%;margin:0">'
