"""Where an array keeps its channels. (height, width, channels) is the rule, but rasterio and others put bands first."""

_SHORTEST_SIDE = 8
_FEW_BANDS = 16
_TOO_MANY_BANDS = 512

Shape = tuple[int, ...]


def may_be_bands_first(shape: Shape) -> bool:
    """Whether the last two axes look more like the sides of an image than the first two."""
    if len(shape) != 3 or min(shape[1:]) < _SHORTEST_SIDE:
        return False
    if shape[2] <= _FEW_BANDS and shape[1] > 2 * shape[2]:  # A strip of a few bands.
        return False
    return shape[0] != shape[1] and (shape[1] == shape[2] or 2 * shape[0] <= min(shape[1:]))


def is_bands_first(shape: Shape, channels: int | None = None, mask: bool = False) -> bool:
    """Whether the other reading is absurd: a strip of a few rows, with about as many bands as it has columns."""
    if len(shape) != 3 or channels == shape[2]:
        return False
    if shape[2] > 4 and (channels == shape[0] or (mask and shape[0] == 1)):
        return True
    if not may_be_bands_first(shape) or shape[0] > _FEW_BANDS:
        return False
    if min(shape[1:]) <= _FEW_BANDS and 4 * shape[0] > min(shape[1:]):  # So small a patch may be either.
        return False
    return max(shape[1:]) <= 2 * min(shape[1:]) or shape[2] > _TOO_MANY_BANDS


def rows_first(pages: int, height: int, width: int, channels: int | None) -> bool:
    """Whether the pages of a TIFF that holds one 3-D array are the rows of an image, and not its bands."""
    if channels in (pages, width):
        return channels != pages
    return pages == height or (width < min(pages, height) and width != height and pages > _FEW_BANDS)


def doubt(shape: Shape, channels: int | None) -> str | None:
    """A warning, if the order of the axes is a guess."""
    if channels in (shape[:1] + shape[2:]) or not may_be_bands_first(shape):
        return None
    if is_bands_first(shape):
        return (
            f"An array of the shape {shape} is read as (bands, height, width). To confirm that, pass "
            f"np.moveaxis(image, 0, -1) or channels={shape[0]}; if its bands come last, pass channels={shape[2]}."
        )
    return (
        f"An array of the shape {shape} is read as (height, width, channels). To confirm that, pass "
        f"channels={shape[2]}; if its bands come first, pass np.moveaxis(image, 0, -1) or channels={shape[0]}."
    )


def doubt_of_pages(shape: Shape, channels: int | None) -> str | None:
    """The same for a TIFF that holds one 3-D array, of which `rows_first` has to guess the order."""
    pages, height, width = shape
    rows = rows_first(pages, height, width, channels)
    if channels in (pages, width) or (not may_be_bands_first(shape) if rows else is_bands_first(shape)):
        return None
    order, own, other = (
        ("(height, width, channels)", width, pages) if rows else ("(bands, height, width)", pages, width)
    )
    return (
        f"A TIFF that holds an array of the shape {shape} is read as {order}. To confirm that, pass "
        f"channels={own}; if its bands come {'first' if rows else 'last'}, pass channels={other}."
    )


def doubt_of_tensor(shape: Shape, channels: int | None) -> str | None:
    """The same for a tensor that is read as (channels, height, width), but looks like the other order."""
    if channels == shape[0] or shape[2] > _FEW_BANDS or min(shape[:2]) <= _FEW_BANDS or not is_bands_first(shape[::-1]):
        return None
    return (
        f"A tensor of the shape {shape} is read as (channels, height, width). To confirm that, pass "
        f"channels={shape[0]}; if its channels come last, pass tensor.permute(2, 0, 1)."
    )
