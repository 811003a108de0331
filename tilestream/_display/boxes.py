"""Drawing objects on a thumbnail."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tilestream._display import colours, markup
from tilestream._display.unpack import to_numpy

_MOST_BOXES, _MOST_NAMES = 5000, 30


def drawn(
    image: Image.Image, objects: Mapping[str, Any], size: Sequence[int], classes: Sequence[str] | None
) -> Image.Image:
    """Boxes in pixels of which the thumbnail shows this height and width. The largest get their names."""
    boxes = to_numpy(objects["boxes"]).reshape(-1, 4) * np.tile([image.width / size[1], image.height / size[0]], 2)
    boxes = np.nan_to_num(boxes).clip(0, np.tile(np.subtract(image.size, 1), 2))
    labels = to_numpy(objects["labels"]).astype(np.int64)
    largest = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1), kind="stable")[:_MOST_BOXES].tolist()
    result, font = image.copy(), ImageFont.load_default(10)
    draw = ImageDraw.Draw(result)
    for number in largest:
        corners = np.sort(boxes[number].reshape(2, 2), axis=0).ravel().tolist()
        draw.rectangle(corners, outline=colours.of_class(labels[number]))
    for number in largest[: _MOST_NAMES * image.width // 512]:
        label, (x, y) = labels[number], boxes[number, :2]
        name = markup.shorten(str(classes[label] if classes is not None and 0 <= label < len(classes) else label), 20)
        name += f" {float(objects['scores'][number]):.2f}" if "scores" in objects else ""
        corner = max(min(x, image.width - font.getlength(name)), 0), max(y - 12, 0)
        draw.text(corner, name, colours.of_class(label), font, stroke_width=1, stroke_fill="black")
    return result
