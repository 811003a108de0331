"""The `zarr.json` documents that let any Zarr v3 library read a store. tilestream itself reads only the root's."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestream._format.chunks import ZSTD_LEVEL

NAME = "zarr.json"
JPEG_CODEC = "tilestream.jpeg"

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
CODECS: dict[str, list[dict[str, Any]]] = {
    "zstd": [_BYTES, {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}, _CRC32C],
    "jpeg": [{"name": JPEG_CODEC}, _CRC32C],
}


def group(attributes: dict[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def folder(path: str) -> tuple[str, bytes]:
    """The key and content of a folder's metadata."""
    return f"{path}/{NAME}", group({})


def sharded(chunk: Sequence[int], codec: str) -> list[dict[str, Any]]:
    configuration = {
        "chunk_shape": list(chunk),
        "codecs": CODECS[codec],
        "index_codecs": [_BYTES, _CRC32C],
        "index_location": "start",
    }
    return [{"name": "sharding_indexed", "configuration": configuration}]


def array(
    shape: Sequence[int], chunk: Sequence[int], dtype: str, codecs: list[dict[str, Any]], attributes: dict[str, Any]
) -> bytes:
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {"b": False, "c": [0, 0]}.get(np.dtype(dtype).kind, 0),
        "codecs": codecs,
        "attributes": attributes,
    }
    return json.dumps(document).encode()
