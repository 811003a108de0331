import io
import zipfile

from PIL import Image

from tilestream._ingest.readers import decode
from tilestream._ingest.sources import open_source


def png(level=0):
    stream = io.BytesIO()
    Image.new("L", (4, 3), level).save(stream, "PNG")
    return stream.getvalue()


def write(folder, *names):
    """Images whose grey level is their position in `names`."""
    for level, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(level))
    return folder


def zipped(path, *names, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for level, name in enumerate(names):
            archive.writestr(name, png(level))
    return path


def records(source, options=None, **keywords):
    return list(open_source(source, options, **keywords).records)


def values(source, options=None, **keywords):
    found = records(source, options, **keywords)
    assert [record.problem for record in found if record.problem] == []
    return [record.values for record in found]


def paths(source, options=None, **keywords):
    return [row["paths"] for row in values(source, options, **keywords)]


def pixels(record, field="images"):
    return decode(record.images[field], name=record.name).pixels()[:, :]


def levels(source, options=None, field="images"):
    return [pixels(record, field).max() for record in records(source, options)]
