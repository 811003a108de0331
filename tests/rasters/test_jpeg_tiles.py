"""A TIFF's JPEG tiles keep their coefficients, and each is decoded alone."""

import io
import threading
import zipfile

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import tilestream as ts
from tests.rasters.support import CODINGS, aperio, by_gdal, by_openslide, coded_tiff, folder_size, jpeg_tiff, tile_jpeg
from tests.support.pictures import hwc, jpeg, photo, psnr, same, store, under
from tilestream._codecs.jpeg import codec, parse
from tilestream._codecs.jpeg.tile import EOI
from tilestream._ingest.write.tiles import encode
from tilestream.errors import SourceError

PIXELS = photo(700, 1100)


def parts(ds):
    return ds._view.catalog.parts("images")


@pytest.fixture
def small_blocks(monkeypatch):
    """Several shards to an image, several blocks to a shard, and overviews that wait in files."""
    from tilestream._format.part import design_part

    design_part.cache_clear()
    monkeypatch.setattr("tilestream._format.part._JPEG_SHARD_SIDE", 512)
    monkeypatch.setattr(encode, "_BLOCK_PIXELS", 40_000)
    monkeypatch.setattr("tilestream._ingest.spool._IN_MEMORY", 0)
    yield
    design_part.cache_clear()


@pytest.mark.parametrize("coding", [*CODINGS, "grey"])
@pytest.mark.parametrize("tile", [16, 240, 272, 512])
def test_slices_and_crops_equal_openslide(coding, tile, tmp_path, either_decoder, small_blocks):
    pixels = PIXELS[: 300 if tile == 16 else None]
    path = jpeg_tiff(tmp_path / "a.tif", pixels[..., 0] if coding == "grey" else pixels, tile, coding)
    ds, expected = store(path, tmp_path / "store"), by_openslide(path)[..., : 1 if coding == "grey" else 3]
    assert (parts(ds)[0].tile, parts(ds)[0].independent) == (tile, True)
    assert np.array_equal(ds.images[0], expected)
    for batch in ds.pytorch(20, crop=[224, 3], crops_per_image=20):
        for images, boxes in zip(batch["images"], batch["box"], strict=True):
            assert all(
                np.array_equal(hwc(image), under(expected, box)) for image, box in zip(images, boxes, strict=True)
            )
    ds.verify(progress=False)


@pytest.mark.parametrize("coding", CODINGS)
def test_the_kernel_takes_them_beside_photos(coding, tmp_path, monkeypatch):
    (tmp_path / "b.jpg").write_bytes(jpeg(PIXELS))
    ds = store([jpeg_tiff(tmp_path / "a.tif", PIXELS, 240, coding), tmp_path / "b.jpg"], tmp_path / "store")
    expected = list(ds.images)
    monkeypatch.setattr(codec, "Splicer", None)
    (batch,) = ds.pytorch(16, crop=300, crops_per_image=8)
    for image, index, box in zip(batch["images"], batch["index"], batch["box"], strict=True):
        assert np.array_equal(hwc(image), under(expected[index], box))


@pytest.mark.parametrize("turn", range(2, 9))
def test_turned_tiles(turn, tmp_path, either_decoder):
    path = jpeg_tiff(tmp_path / "a.tif", PIXELS[:300, :420], 128, extratags=[(274, "H", 1, turn, True)])
    ds, method = store(path, tmp_path / "store"), [0, 3, 1, 5, 4, 6, 2][turn - 2]
    expected = np.asarray(Image.fromarray(tifffile.imread(path)).transpose(method))
    assert np.array_equal(ds.images[0, 20:280, 100:290], expected[20:280, 100:290])
    ds.export(tmp_path / "out", progress=False)
    assert np.array_equal(store(tmp_path / "out/manifest.csv", tmp_path / "again").images[0], expected)


@pytest.mark.parametrize("size", [600, 300, 100, 30])
def test_resizes_read_shrunken_tiles_and_overviews(size, tmp_path):
    path = jpeg_tiff(tmp_path / "a.tif", photo(1500, 2100), 240)
    (batch,) = store(path, tmp_path / "store").pytorch(crop=ts.Resize((size, size)))
    expected = Image.fromarray(tifffile.imread(path)).resize((size, size), Image.BILINEAR)
    assert psnr(hwc(batch["images"][0]), expected) > 35


ODD_TILES = {
    "own tables": lambda n, piece: tile_jpeg(piece, optimize=True),
    "own quality": lambda n, piece: tile_jpeg(piece, level=60 + n // 3),
    "restarts": lambda n, piece: jpeg(piece, restart_marker_blocks=3),
    "progressive": lambda n, piece: jpeg(piece, progressive=True),
    "padding after the end": lambda n, piece: tile_jpeg(piece) + bytes(n),
    "no end": lambda n, piece: tile_jpeg(piece).removesuffix(EOI),
}


@pytest.mark.parametrize("kind", ODD_TILES)
def test_tiles_as_other_writers_make_them(kind, tmp_path):
    path = coded_tiff(tmp_path / "a.tif", PIXELS, 128, ODD_TILES[kind])
    ds = store(path, tmp_path / "store")
    assert parts(ds)[0].independent and np.array_equal(ds.images[0], tifffile.imread(path))


def test_tiles_that_a_slide_leaves_out_are_glass(tmp_path, either_decoder):
    path = coded_tiff(tmp_path / "a.svs", PIXELS, 240, lambda n, piece: tile_jpeg(piece) * (n % 3 > 0), **aperio(0.5))
    ds = store(path, tmp_path / "store")
    assert parts(ds)[0].independent and (ds.images[0, :240, :240] == 255).all()
    assert np.array_equal(ds.images[0], by_openslide(path))


def test_a_tile_that_ends_early_is_an_error_and_leaves_nothing(tmp_path, small_blocks):
    bad = coded_tiff(tmp_path / "a.tif", PIXELS, 128, lambda n, piece: tile_jpeg(piece)[: 900 if n == 50 else None])
    with pytest.raises(SourceError, match=r"a\.tif is damaged"):
        store(bad, tmp_path / "store")
    good = jpeg_tiff(tmp_path / "b.tif", PIXELS, 128)
    ds, alone = store([bad, good], tmp_path / "both", on_error="skip"), store([good], tmp_path / "alone")
    assert len(ds.skipped) == 1 and np.array_equal(ds.images[0], alone.images[0])
    assert folder_size(tmp_path / "both") < 1.1 * folder_size(tmp_path / "alone")


def test_a_late_tile_that_cannot_be_recut_makes_the_image_lossless(tmp_path, small_blocks, monkeypatch, capsys):
    def picky(data, original=parse.parse):
        if b"odd one" in data:
            raise parse.Unsupported
        return original(data)

    monkeypatch.setattr("tilestream._codecs.jpeg.independent.parse", picky)
    path = coded_tiff(tmp_path / "a.tif", PIXELS, 128, lambda n, piece: jpeg(piece, comment="odd one" * (n == 50)))
    ds = ts.ingest(path, tmp_path / "store")
    assert np.array_equal(ds.images[0], tifffile.imread(path)) and "cannot be re-cut" in capsys.readouterr().out
    assert not list((tmp_path / "store").glob("*/*jpeg*/c.*"))


@pytest.mark.parametrize(
    ("options", "codec", "remark"),
    [({"tile": 128}, "blosc", "since tile=128"), ({"codec": "zstd"}, "zstd", "zstd tiles")],
)
def test_options_that_need_pixels_are_followed(options, codec, remark, tmp_path, capsys):
    path = jpeg_tiff(tmp_path / "a.tif", PIXELS)
    ds = ts.ingest(path, tmp_path / "store", **options)
    assert (parts(ds)[0].codec, parts(ds)[0].tile) == (codec, 128) and remark in capsys.readouterr().out
    assert np.array_equal(ds.images[0], tifffile.imread(path))


def test_from_a_zip_and_from_s3_to_s3(tmp_path, s3, monkeypatch):
    import fsspec

    monkeypatch.setattr("tilestream._ingest.readers.dispatch._READ_AT_ONCE", 0)
    path = jpeg_tiff(tmp_path / "a.svs", PIXELS, 240, "rgb", **aperio(0.25))
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.write(path, "a.svs")
    for name, data in {"a.svs": path.read_bytes(), "a.zip": zipped.getvalue()}.items():
        fsspec.filesystem("s3", **s3.options).pipe(f"{s3.url}-in/{name}", data)
        ds = store(f"{s3.url}-in/{name}", s3, mode="overwrite")
        assert np.array_equal(ds.images[0], by_openslide(path)) and ds.images.info(0)["mpp"] == 0.25


@pytest.mark.parametrize("coding", [*CODINGS, "grey"])
def test_copies_exports_and_zarr_keep_every_pixel(coding, tmp_path):
    path = jpeg_tiff(tmp_path / "a.svs", PIXELS[..., 0] if coding == "grey" else PIXELS, 240, coding, **aperio(0.25))
    ds = store(path, tmp_path / "store")
    ds.export(tmp_path / "out", progress=False)
    (exported,) = (tmp_path / "out/images").iterdir()
    assert np.array_equal(by_openslide(exported), by_openslide(path))
    assert exported.stat().st_size < 1.1 * path.stat().st_size
    sources = [(ds, {}), (ds, {"overviews": False}), (tmp_path / "out/manifest.csv", {})]
    for number, (source, options) in enumerate(sources):
        copy = store(source, tmp_path / f"copy{number}", **options)
        assert parts(copy)[0].independent and np.array_equal(copy.images[0], ds.images[0])
        assert copy.images.info(0) == pytest.approx(ds.images.info(0))
    assert np.array_equal(zarr.open_array(tmp_path / "store" / parts(ds)[0].path, mode="r")[0], ds.images[0])


@pytest.mark.parametrize("shape", [(40, 70_000, 3), (66_000, 20, 1)])
@pytest.mark.parametrize("codec", ["jpeg", "jpeg:80"])
def test_the_lossy_codec_past_the_size_of_a_jpeg(shape, codec, tmp_path):
    pixels = photo(*shape[:2])[..., : shape[2]]
    ds = store([pixels], tmp_path / "store", codec=codec)
    assert parts(ds)[0].codec == "jpeg" and psnr(ds.images[0], pixels) > 30
    assert psnr(ds.downsample(4).images[0], np.atleast_3d(Image.fromarray(pixels.squeeze()).reduce(4))) > 30


def test_one_file_uses_several_threads_and_gives_the_same_store(tmp_path, small_blocks, monkeypatch):
    path, names, decoded = jpeg_tiff(tmp_path / "a.tif", PIXELS, 64), set(), encode._decoded
    monkeypatch.setattr(encode, "_decoded", lambda *given: names.add(threading.get_ident()) or decoded(*given))
    batches = []
    for count in (1, 3):
        monkeypatch.setattr("tilestream._ingest.parallel.cores", lambda count=count: count)
        names.clear()
        batches.append(list(store(path, tmp_path / str(count)).pytorch(crop=[200, ts.Resize(60)])))
        assert len(names) == count
    assert same(*batches)


@pytest.mark.parametrize("name", ["slides/cmu-1-small-region.svs", "geo/cogeo-jpeg.tif", None])
def test_a_store_is_about_as_large_as_its_file(name, shared, tmp_path):
    if name:
        path = shared / "samples" / name
    else:
        pixels = by_openslide(shared / "samples/slides/cmu-1-small-region.svs")
        path = jpeg_tiff(tmp_path / "a.tif", pixels, compressionargs={"level": 75})
    ds = store(path, tmp_path / "store")
    assert folder_size(tmp_path / "store") <= 1.3 * path.stat().st_size
    assert np.array_equal(ds.images[0], by_openslide(path))
    if name == "geo/cogeo-jpeg.tif":  # rasterio's wheels bring a libjpeg that interpolates chroma in another way
        assert psnr(ds.images[0], by_gdal(path)[0]) > 45
