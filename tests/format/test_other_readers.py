"""Reads a store as docs/format.md says, with other Zarr libraries."""

import json
import subprocess
import sys

import google_crc32c
import numpy as np
import pytest
import tensorstore
import zarr

import tilestream as ts
from tests.support.pictures import jpeg, noise, photo, reference, store
from tilestream._codecs.zstd import encode_zstd


def with_zarr(root, path):
    return zarr.open_group(root, mode="r")[path][...]


def with_tensorstore(root, path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(root / path)}}
    return tensorstore.open(spec, read=True).result().read().result()


def manifest_of(root):
    return json.loads((root / "zarr.json").read_text())["attributes"]["tilestream"]


def column_of(root, read, column):
    values = []
    for number, first, rows in column["runs"]:
        piece = column["pieces"][number]
        own = read(root, piece["values"]["path"])
        if piece["offsets"]:
            offsets = read(root, piece["offsets"]["path"])
            own = [own[offsets[i] : offsets[i + 1]] for i in range(first + rows)]
        elif piece["first_part"]:
            own[:, 0] += piece["first_part"]
        values += list(own[first : first + rows])
    return values


def images_of(root, read):
    field = manifest_of(root)["fields"][0]
    parts = [part and read(root, part["path"]) for part in field["images"]["parts"]]
    layout = column_of(root, read, field["columns"]["layout"])
    return [parts[p][row, :height, :width] for p, row, height, width, _ in layout]


@pytest.mark.parametrize("read", [with_zarr, with_tensorstore])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "bool"])
def test_zstd_tiles_and_the_table(tmp_path, read, dtype):
    arrays = [noise(h, w, 3, seed=h, dtype=dtype) for h, w in [(5, 9), (300, 140), (32, 32), (600, 20)]]
    captions = ["a", "", "größer", "d"]
    items = [{"images": a, "labels": i % 2, "captions": captions[i]} for i, a in enumerate(arrays)]
    store(items, root := tmp_path / "store")
    assert all(np.array_equal(a, b) for a, b in zip(images_of(root, read), arrays, strict=True))

    columns = {field["name"]: field["columns"].get("values") for field in manifest_of(root)["fields"]}
    assert column_of(root, read, columns["labels"]) == [0, 1, 0, 1]
    assert [text.tobytes().decode() for text in column_of(root, read, columns["captions"])] == captions


@pytest.mark.parametrize("read", [with_zarr, with_tensorstore])
def test_a_store_that_has_been_changed(tmp_path, read, monkeypatch):
    monkeypatch.setattr("tilestream._format.table._CHUNK_BYTES", 40)
    arrays = [noise(5 + 9 * i, 9, 3, seed=i) for i in range(9)]
    items = [{"images": array, "captions": f"caption {i}"} for i, array in enumerate(arrays)]
    store(items[:5], root := tmp_path / "store")
    ds = store(items[5:], root, mode="append")
    ds = ds[[6]].update({"images": [arrays[0]], "captions": ["new"]}, progress=False)
    store(store(ds[1:], root, mode="overwrite"), root, mode="overwrite")
    expected = [*arrays[1:6], arrays[0], *arrays[7:]]
    assert all(np.array_equal(a, b) for a, b in zip(images_of(root, read), expected, strict=True))
    captions = column_of(root, read, manifest_of(root)["fields"][1]["columns"]["values"])
    assert [text.tobytes().decode() for text in captions] == ["new" if i == 6 else f"caption {i}" for i in range(1, 9)]


@pytest.mark.parametrize("subsampling", [0, 2])
def test_zarr_python_reads_jpeg_tiles(tmp_path, subsampling):
    files = [jpeg(photo(530, 601, i), subsampling=subsampling) for i in range(2)] + [jpeg(photo(40, 50)[..., 0])]
    store(files, root := tmp_path / "store")
    for pixels, file in zip(images_of(root, with_zarr), files, strict=True):
        y, x, _ = np.nonzero(pixels != reference(file))
        on_borders = np.isin(y % 256, (0, 255)) | np.isin(x % 256, (0, 255))
        assert on_borders.all() if subsampling else not len(y)


def test_the_whole_hierarchy_opens_in_a_program_that_never_imports_tilestream(tmp_path):
    store([jpeg(photo(530, 600))], tmp_path / "store")
    code = """if True:
        import sys, zarr
        members = zarr.open_group(sys.argv[1], mode="r").members(max_depth=None)
        print(sorted(node[...].shape for _, node in members if getattr(node, "ndim", 0) == 4))
    """
    run = subprocess.run(
        [sys.executable, "-W", "error", "-c", code, tmp_path / "store"], capture_output=True, text=True
    )
    assert run.stdout.strip() == "[(1, 133, 150, 3), (1, 530, 600, 3)]", run.stderr


def test_the_manifests_checksum_is_as_documented(tmp_path):
    store([noise(8, 8, 3)], tmp_path / "store")
    manifest = manifest_of(tmp_path / "store")
    stated = manifest.pop("crc32c")
    assert google_crc32c.value(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()) == stated


@pytest.mark.parametrize(("side", "values", "huffman"), [(32, 64, False), (32, 8, True), (64, 64, True)])
def test_a_tiny_tile_has_a_huffman_table_only_where_that_saves_much(tmp_path, side, values, huffman):
    pixels = np.random.default_rng(0).integers(values, size=(side, side, 3), dtype=np.uint8)
    ds = ts.ingest([pixels], tmp_path / "store", progress=False)
    (data,) = encode_zstd(pixels, side)
    assert (len(data) < 0.9 * pixels.nbytes) == huffman
    root = zarr.open_group(tmp_path / "store", mode="r")
    (part,) = root.attrs["tilestream"]["fields"][0]["images"]["parts"]
    assert np.array_equal(root[part["path"]][0], pixels) and np.array_equal(ds.images[0], pixels)
