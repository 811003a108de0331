"""What lies in and beside a file means what it means to GDAL."""

import gc
import sys
import tempfile
import warnings
import zipfile

import pytest
import rasterio
import rasterio.shutil
from PIL import Image

from tests.decoding.support import noise, opened
from tests.rasters.support import scene
from tilestream._ingest.readers import decode
from tilestream._ingest.sources.places import Places
from tilestream._schema import nodata
from tilestream.errors import SourceError

WORLD, TRANSFORM = "2\n0\n0\n-2\n101\n199\n", (2, 0, 100, 0, -2, 200)
PIXELS = noise(32, 48, 3) // 64 * 60


def notes(path, *bands, dataset=""):
    each = "".join(f'<PAMRasterBand band="{n + 1}">{text}</PAMRasterBand>' for n, text in enumerate(bands))
    path.with_name(path.name + ".aux.xml").write_text(f"<PAMDataset>{dataset}{each}</PAMDataset>")


def assert_as_in_gdal(path, picture=None):
    picture = picture or opened(path)
    pixels, info = picture.pixels()[:, :], picture.info
    if picture.valid:
        valid = picture.valid()[:, :] != 0
    elif info.nodata is None and not picture.bands and pixels.shape[2] in (2, 4):
        valid = pixels[:, :, -1:] != 0
    else:
        valid = ~nodata.missing(pixels, nodata.value(info.nodata, pixels.dtype))
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as dataset:
        assert (valid[:, :, 0] == (dataset.read_masks(1) != 0)).all()
        assert (info.scale or (1,) * dataset.count, info.offset or (0,) * dataset.count) == (
            dataset.scales,
            dataset.offsets,
        )
        assert (info.channel_names or (None,) * dataset.count) == dataset.descriptions
        assert (info.transform or (1, 0, 0, 0, 1, 0)) == tuple(dataset.transform)[:6]
    return valid


@pytest.mark.parametrize(
    ("image", "world"),
    [
        *[("a.tif", f"a.{own}") for own in ("tfw", "TFW", "tifw", "wld", "WLD")],
        ("a.b.tiff", "a.b.tiffw"), ("A.TIF", "A.tfw"), ("a.jpeg", "a.jpegw"), ("a.jpeg", "a.jgw"), ("a.jpg", "a.jpw"),
        ("a.PNG", "a.pngw"), ("a.bmp", "a.bpw"), ("a.gif", "a.gfw"), ("a.jp2", "a.j2w"), ("a.ppm", "a.wld"),
    ],
)  # fmt: skip
def test_world_files(image, world, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / image)
    (tmp_path / world).write_text(WORLD)
    assert opened(tmp_path / image).info.transform == TRANSFORM
    assert_as_in_gdal(tmp_path / image)


@pytest.mark.parametrize(("name", "driver"), [("a.tif", "GTiff"), ("a.img", "HFA"), ("a.png", "PNG")])
def test_scales_offsets_and_names(name, driver, tmp_path):
    with rasterio.open(scene(tmp_path / "source.tif", PIXELS), "r+") as dataset:
        dataset.scales, dataset.offsets = (1e-4, 1, 2.5), (0, -0.1, 0)
        dataset.descriptions = ("VV & VH", '<b> &amp; "it\'s"', "höhe &copy")
    rasterio.shutil.copy(tmp_path / "source.tif", tmp_path / name, driver=driver)
    assert opened(tmp_path / name).info.scale == (1e-4, 1, 2.5)
    assert_as_in_gdal(tmp_path / name)
    with pytest.raises(SourceError, match=r"for each band, so it has no grey|3 bands"):
        opened(tmp_path / name, channels=1)


@pytest.mark.parametrize(
    "text",
    ["<NoDataValue>60</NoDataValue>", "<Scale>0.5</Scale>", "<Offset>3</Offset>", "<Description>b</Description>"],
)
def test_gdals_notes_win_over_the_file(text, tmp_path):
    with rasterio.open(path := scene(tmp_path / "a.tif", PIXELS[:, :, 0], names=["a"], nodata=0), "r+") as dataset:
        dataset.scales = [2]
    before = opened(path).info
    notes(path, text)
    assert opened(path).info != before
    assert_as_in_gdal(path)


def test_a_no_data_value_for_each_band_is_refused(tmp_path):
    notes(path := scene(tmp_path / "a.tif", PIXELS), *(f"<NoDataValue>{n}</NoDataValue>" for n in range(3)))
    with pytest.raises(SourceError, match="a no-data value for each band"):
        opened(path)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_a_mask_beside_the_file(name, tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        scene(tmp_path / "source.tif", PIXELS, mask=PIXELS[:, :, 1] > 0)
    Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "source.tif.msk").rename(tmp_path / f"{name}.msk")
    assert not assert_as_in_gdal(tmp_path / name).all()


@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize(("mode", "clear"), [("L", 60), ("I;16", 60), ("RGB", (60, 0, 120)), ("P", 1)])
def test_a_pngs_transparent_colour(mode, clear, placed, tmp_path):
    image = Image.fromarray(PIXELS if mode in ("RGB", "P") else PIXELS[:, :, 0])
    (image.quantize(9) if mode == "P" else image.convert(mode)).save(tmp_path / "a.png", transparency=clear)
    if placed:
        (tmp_path / "a.pgw").write_text(WORLD)
    assert not assert_as_in_gdal(tmp_path / "a.png").all()
    assert opened(tmp_path / "a.png").info.nodata == (None if mode in ("RGB", "P") else "60")


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_a_no_data_value_that_is_a_palettes_index(name, tmp_path):
    Image.fromarray(PIXELS).quantize(9).save(tmp_path / name)
    notes(tmp_path / name, "<NoDataValue>0</NoDataValue>")
    assert not assert_as_in_gdal(tmp_path / name).all() and opened(tmp_path / name).info.nodata is None


def test_a_colour_that_stands_for_no_data(tmp_path):
    with rasterio.open(path := scene(tmp_path / "a.tif", PIXELS), "r+") as dataset:
        dataset.update_tags(NODATA_VALUES="0 60 0")
    assert not assert_as_in_gdal(path).all()


@pytest.mark.parametrize("last", ["alpha", "undefined"])
@pytest.mark.parametrize("first", [["red", "green", "blue"], ["gray", "undefined", "undefined"], ["gray"]], ids=str)
@pytest.mark.parametrize(
    ("dtype", "way"), [("uint8", "tags"), ("uint16", "tags"), ("uint8", "notes"), ("uint16", "notes")]
)
def test_a_last_band_is_alpha_where_gdal_says_so(first, last, dtype, way, tmp_path):
    path = scene(tmp_path / "a.tif", noise(32, 48, len(first) + 1, dtype=dtype) % 3)
    if way == "notes":
        notes(path, *(f"<ColorInterp>{own}</ColorInterp>" for own in (*first, last)))
    else:
        with rasterio.open(path, "r+") as dataset:
            dataset.colorinterp = [rasterio.enums.ColorInterp[own] for own in (*first, last)]
    assert_as_in_gdal(path)


def test_the_fourth_band_of_a_jpeg_2000_scene_is_no_alpha(tmp_path):
    path = scene(tmp_path / "a.jp2", noise(32, 48, 4, dtype="uint16") % 3, driver="JP2OpenJPEG", reversible=True)
    assert assert_as_in_gdal(path).all() and opened(path).bands


def test_sidecars_in_a_zip_count_as_they_do_in_a_folder(tmp_path, monkeypatch):
    notes(path := scene(tmp_path / "a.tif", PIXELS[:, :, 0], nodata=0), "<NoDataValue>60</NoDataValue>")
    Image.fromarray(PIXELS).save(tmp_path / "b.png")
    (tmp_path / "b.pgw").write_text(WORLD)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("a.tif", "a.tif.aux.xml", "b.png", "b.pgw"):
            archive.write(tmp_path / name, f"in/{name}")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    places = Places(None, None)
    listed = places.tree(str(tmp_path / "all.zip"), "source").list("in/").files
    assert places.file(f"{tmp_path}/all.zip/in/b.png").beside[0].path == "b.pgw"
    for file, own in zip(listed[::2], (path, tmp_path / "b.png"), strict=True):
        assert decode(file, name="").name == f"{tmp_path}/all.zip/in/{own.name}"
        assert_as_in_gdal(own, decode(file, name=""))
    gc.collect()
    assert not list(temporary.iterdir())


def test_without_rasterio_a_georeference_is_not_dropped(tmp_path, monkeypatch):
    path = scene(tmp_path / "a.tif", PIXELS)
    Image.fromarray(PIXELS).save(tmp_path / "b.png")
    notes(tmp_path / "b.png", '<Metadata><MDI key="STATISTICS_MEAN">3</MDI></Metadata>')
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert opened(tmp_path / "b.png").info.transform is None
    (tmp_path / "b.pgw").write_text(WORLD)
    for own in (path, tmp_path / "b.png"):
        with pytest.raises(SourceError, match=r"tilestream\[geo\]"):
            opened(own)
