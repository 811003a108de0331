"""An image's JPEG tiles as they are, or as one file again with the same coefficients."""

import struct

import numpy as np

from tilestream._codecs.jpeg import cut
from tilestream._read.fetch import fetch_coded
from tilestream._read.field import TiledField
from tilestream._read.plan import stored_tiles
from tilestream._schema.box import Box


def tiles_under(field: TiledField, layout: np.ndarray, box: Box) -> list[bytes]:
    """For a layout of one row, and a box of the stored image. They come row by row."""
    return list(fetch_coded(field, stored_tiles(field, layout, field.first_level[layout["part"]], np.array([box]))))


def jpeg_file(field: TiledField, layout: np.ndarray) -> bytes:
    """For a layout of one row."""
    part, (height, width), orientation = (layout[name][0].tolist() for name in ("part", "size", "orientation"))
    data = cut.join(tiles_under(field, layout, Box(0, 0, height, width)), field.part(part).tile, height, width)
    if orientation == 1:
        return data
    # A TIFF header and one directory whose only entry is Orientation, a single SHORT.
    exif = b"Exif\0\0MM" + struct.pack(">HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
    return data[:2] + struct.pack(">HH", 0xFFE1, len(exif) + 2) + exif + data[2:]
