"""Writes the stores and the expected values. It has to run on the first release, commit d6175d5:

    mkdir -p build/release-1 && git archive d6175d5 tilestream | tar -x -C build/release-1
    PYTHONPATH=build/release-1:. python -P -m tests.release_1.record

Stores that exist are kept, so after adding a case the diff holds that case alone.
"""

import hashlib
import json
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import tilestream as ts
from tests.release_1 import cases
from tests.support.pictures import jpeg, numbered


def photos():
    sizes = [(70, 100), (97, 65), (64, 64), (90, 75), (66, 99), (53, 88), (100, 71), (81, 82)]
    for i, size in enumerate(sizes):
        file = jpeg(cases.pattern(*size, 3, i), 1 + i, subsampling=(2 - i) % 3, quality=60)
        mask = cases.pattern(*(size[::-1] if i >= 4 else size), 1, i)[..., 0] // 50
        yield {"images": file, "masks": mask, "labels": "aaaaabbc"[i], "caption": f"photo {i}"}


def wide():
    pixels = cases.pattern(30, 130, 3, 0).repeat(4, 0).repeat(4, 1)
    return [jpeg(pixels, 3, subsampling=2, quality=60), pixels]


def write_stores():
    sources = {
        "photos": (photos(), {"tile": 32}),
        "arrays": (cases.array_samples(), {"tile": 32}),
        "wide": (wide(), {}),
        "tiny": (numbered(10_000, side=4, classes=100), {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (source, options) in sources.items():
            ts.ingest(source, f"{folder}/{name}.zarr", progress=False, **options)
        with tarfile.open(cases.ARCHIVE, "w:xz") as archive:
            for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                archive.add(path, path.relative_to(folder))


def saved(case):
    """A state from the second epoch, so that the epoch in it matters."""
    name, options, taken, _ = cases.STATES[case]
    with cases.loader(cases.dataset(name), options) as loader:
        loader.set_epoch(1)
        list(islice(loader, taken))
        state = loader.state_dict()
    return {"state": state, "rest": cases.resumed(case, state)}


def main():
    code = b"".join(path.read_bytes() for path in sorted(Path(ts.__file__).parent.rglob("*.py")))
    if not hashlib.sha256(code).hexdigest().startswith("ca12d3d83bc1"):
        raise SystemExit(f"{ts.__file__} is not the first release.\n\n{__doc__}")
    if not cases.ARCHIVE.exists():
        write_stores()
    expected = {
        "epochs": {case: cases.epochs(cases.dataset(name), options) for case, (name, options) in cases.EPOCHS.items()},
        "states": {case: saved(case) for case in cases.STATES},
        "splits": {case: cases.split(case) for case in cases.SPLITS},
    }
    sections = []
    for section, entries in expected.items():  # a line for each case
        lines = ",\n".join(f'  "{case}": {json.dumps(value)}' for case, value in entries.items())
        sections.append(f' "{section}": {{\n{lines}\n }}')
    (cases.HERE / "expected.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
