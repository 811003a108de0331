"""What a header may claim. Checked before anything is allocated."""

from tilestream._format.manifest import MAX_CHANNELS, MAX_SIDE
from tilestream.errors import SourceError

MAX_PIXELS = 2**30
"""For an image that has to be decoded whole."""
MAX_SEGMENT_BYTES = 2**30
"""For one decoded tile or compressed strip of a TIFF."""

_SMALL = 2**26


def check_shape(name: str, height: int, width: int, channels: int) -> None:
    if min(height, width, channels) < 1:
        raise SourceError(f"{name} has no pixels: its shape is ({height}, {width}, {channels})")
    if max(height, width) > MAX_SIDE or channels > MAX_CHANNELS:
        raise SourceError(
            f"{name} claims a height of {height:,}, a width of {width:,} and {channels:,} channels; the limits are "
            f"{MAX_SIDE:,} pixels a side and {MAX_CHANNELS:,} channels. If that is its real size, split it"
        )


def check_whole(name: str, height: int, width: int, channels: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise SourceError(
            f"{name} claims {width:,} x {height:,} pixels; the limit for an image that is decoded whole is "
            f"{MAX_PIXELS:,}. If that is its real size, convert it to a tiled TIFF"
        )
    check_shape(name, height, width, channels)
    if height * width * channels > 4 * MAX_PIXELS:
        raise SourceError(
            f"{name} claims {width:,} x {height:,} pixels of {channels:,} channels; the limit for an image that is "
            f"decoded whole is {4 * MAX_PIXELS:,} samples. If that is its real size, convert it to a tiled TIFF"
        )


def check_plausible(name: str, height: int, width: int, file_size: int, pixels_per_byte: int) -> None:
    """Refuse a large image in a file too small to hold it, however well its format compresses."""
    if height * width > max(_SMALL, file_size * pixels_per_byte):
        raise SourceError(
            f"{name} claims {width:,} x {height:,} pixels in {file_size:,} bytes; the limit for its format is "
            f"{pixels_per_byte:,} pixels a byte. It is truncated or damaged; replace or remove it"
        )
