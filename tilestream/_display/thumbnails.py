"""Small pictures of a view's samples, read from overviews with a field's requests all at once."""

import numpy as np
from PIL import Image

from tilestream._dataset import objects
from tilestream._dataset.view import View
from tilestream._display import boxes, colours
from tilestream._display.picture import Panel
from tilestream._sampling.boxes import CropBoxes
from tilestream._schema import box, nodata

_MIDDLE_SIDE = 1024


def spread(total: int, count: int) -> np.ndarray:
    """A position from each of `count` equal stretches. Even steps could fall in phase with repeating labels."""
    if total <= count:
        return np.arange(total)
    edges = np.arange(count + 1) * total // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def sample_panels(view: View, positions: np.ndarray, side: int, most_pixels: int) -> list[Panel]:
    """A panel for each sample and image field. An image over `most_pixels` with no overviews shows only its middle."""
    if not len(positions):
        return []
    first = view.catalog.first_field
    layout = view.catalog.layout(first, view.samples(positions))
    sizes = view.sizes(first, positions)
    no_overviews = np.array([not part.overviews for part in view.catalog.parts(first)])
    costly = (sizes.prod(axis=1) > most_pixels) & no_overviews[layout["part"]]
    extents = np.where(costly[:, None], np.minimum(sizes, _MIDDLE_SIDE), sizes)
    corners = box.at((sizes - extents) // 2, extents)
    layers = read_layers(view, positions, corners, side)

    panels = []
    for row, (name, *details) in enumerate(captions(view, positions)):
        details.append("{:,} x {:,}".format(*sizes[row]) + (", middle only" if costly[row] else ""))
        for number, (field, images) in enumerate(layers.items()):
            heading = f"{name} ({field})" if len(layers) > 1 else name
            panels.append(Panel(images[row], [heading] if number else [heading, *details]))
    return panels


def read_layers(view: View, positions: np.ndarray, corners: np.ndarray, side: int) -> dict[str, list[Image.Image]]:
    """Boxes (y0, x0, y1, x1) of the first image field, as each field shows them. Masks and boxes lie over the first."""
    catalog = view.catalog

    def read(field: str) -> list[np.ndarray]:
        scale = catalog.scale(field)
        low = corners[:, :2] * scale.numerator // scale.denominator
        high = -(-corners[:, 2:] * scale.numerator // scale.denominator)
        sizes = np.minimum([colours.fit(extent, side) for extent in (high - low).tolist()], high - low)
        images, found = catalog.images[field], view.read(field, positions, np.hstack([low, high]), sizes)
        if images.dtype == np.uint8:
            return found
        levels = images.first_level[catalog.layout(field, view.samples(positions))["part"]]
        return [  # so that the gaps do not take up the range of greys
            pixels if (gap := images.nodata[level]) is None else np.where(nodata.missing(pixels, gap), np.nan, pixels)
            for pixels, level in zip(found, levels, strict=True)
        ]

    masks = [name for name, field in catalog.images.items() if field.mask]
    pictures = {field: colours.to_images(read(field)) for field in catalog.images if field not in masks}
    layers = {field: [colours.resized(image, side) for image in images] for field, images in pictures.items()}
    blank = [Image.new("RGB", colours.fit(size, side)[::-1]) for size in box.sizes(corners)]
    name, under = next(iter(layers.items()), (None, blank))
    for field in masks:
        tinted = [colours.overlay(image, mask[..., 0]) for image, mask in zip(under, read(field), strict=True)]
        layers[name if name and len(masks) == 1 else field] = tinted
    name, under = next(iter(layers.items()))
    for field in catalog.objects:
        shown = CropBoxes.of(box.moved(corners, box.starts(view.boxes(catalog.first_field, positions))))
        found = objects.in_boxes(catalog, field, view.samples(positions), shown).each()
        layers[name if len(catalog.objects) == 1 else field] = [
            boxes.drawn(*own, catalog.classes[field]) for own in zip(under, found, shown.sizes, strict=True)
        ]
    return layers


def captions(view: View, positions: np.ndarray) -> list[list[str]]:
    """For each sample: its position and classes, then its first text field and its path."""
    catalog, samples = view.catalog, view.samples(positions)
    lines = [[f"#{position}"] for position in positions]
    texts = [field for field in catalog.fields if catalog.kind(field) == "text" and field != "paths"][:1]
    for field in catalog.fields:
        kind = catalog.kind(field)
        if kind in ("class", "classes"):
            for line, value in zip(lines, catalog.values(field, samples), strict=True):
                ids = np.flatnonzero(value) if kind == "classes" else [value]
                line[0] += " " + ", ".join(str(catalog.classes[field][i]) for i in ids)
        elif field in ("labels", "paths", *texts):
            for line, value in zip(lines, catalog.values(field, samples), strict=True):
                line.append(str(value))
    return lines
