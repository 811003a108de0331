"""Checking that the images of one sample lie on each other."""

from fractions import Fraction

import numpy as np

from tilestream._dataset.view import View
from tilestream._format import orientation
from tilestream._format.manifest import HEIGHT, ORIENTATION, WIDTH
from tilestream._ingest.enlarge import downsampled, enlarged
from tilestream._ingest.prepare import Prepared
from tilestream._ingest.records import Extent, Picture
from tilestream.errors import SourceError


def stored(view: View, positions: np.ndarray) -> list[Extent]:
    """The first image of each of these samples."""
    first = view.catalog.first_field
    layout = view.catalog.layout(first, view.samples(positions))
    sizes = orientation.turned(layout[:, [HEIGHT, WIDTH]], layout[:, ORIENTATION]).tolist()
    rows = zip(positions.tolist(), sizes, layout[:, ORIENTATION].tolist(), downsampled(view, positions), strict=True)
    return [Extent(f"{first!r} of sample {at}", size[0], size[1], turn, shown) for at, size, turn, shown in rows]


def fitted(picture: Picture, partner: Extent | None, mask: bool) -> Picture:
    """As it is stored beside its partner."""
    return enlarged(picture, partner and partner.shown)


def extent(picture: Picture, image: Prepared) -> Extent:
    height, width = image.shape[1::-1] if picture.orientation > 4 else image.shape[:2]
    return Extent(picture.name, height, width, picture.orientation)


def scale(first: Extent, other: Extent) -> Fraction:
    """The other image's upright size over the first one's, which must be a whole number or one over that."""
    scale = Fraction(other.height, first.height)
    if scale == Fraction(other.width, first.width) and 1 in (scale.numerator, scale.denominator):
        return scale
    message = (
        f"{other.name} is {other.height}x{other.width} (height x width), "
        f"but its partner {first.name} is {first.height}x{first.width}"
    )
    for turned in (first, other):
        if turned.orientation > 4 and (other.height, other.width) == (first.width, first.height):
            raise SourceError(
                f"{message}: {turned.name} has EXIF orientation {turned.orientation}, which was not applied to its "
                "partner. Turn the partner to match the upright picture"
            )
    raise SourceError(f"{message}; their sizes must be equal or differ by a whole factor")
