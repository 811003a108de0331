"""The Zarr codec for JPEG tiles, which zarr-python finds through the `zarr.codecs` entry point."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import simplejpeg
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer

from tilestream._format.zarr_metadata import JPEG_CODEC


@dataclass(frozen=True)
class JpegTileCodec(ArrayBytesCodec):
    """Decodes each tile alone. With subsampled chroma, pixels on a tile's border can differ by a few levels."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": JPEG_CODEC}

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        pixels = simplejpeg.decode_jpeg(chunk_data.to_bytes(), "GRAY" if chunk_spec.shape[-1] == 1 else "RGB")
        chunk = np.zeros(chunk_spec.shape, np.uint8)
        chunk[0, : pixels.shape[0], : pixels.shape[1]] = pixels
        return chunk_spec.prototype.nd_buffer.from_numpy_array(chunk)

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        raise PermissionError("JPEG tiles are read-only in Zarr; write them with tilestream.ingest")

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError  # how Zarr's codec interface says that the size varies
