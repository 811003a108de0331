"""Cuts sound and damaged JPEGs with two builds of the cutter. A checked build kills its process at a stray access.

python -m tests.kernels.cutter_fuzz OBJECT_FILE ROUNDS
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support.pictures import jpeg, noise, photo
from tilestream._codecs.jpeg import cut, markers, parse
from tilestream._kernels import loading
from tilestream._kernels.linking import link


def random_file(rng):
    height, width = map(int, rng.integers(5, 70, 2))
    pixels = noise(height, width, 3, seed=width) if rng.random() < 0.4 else photo(height, width, width)
    return jpeg(
        pixels if rng.random() < 0.8 else pixels[..., 0],
        quality=int(rng.choice([5, 50, 90, 100])),
        progressive=rng.random() < 0.5,
        optimize=rng.random() < 0.5,
        subsampling=int(rng.integers(3)),
        restart_marker_blocks=int(rng.choice([0, 0, 1, 5])),
    )


def damaged(rng, file):
    """Mostly where the cutter reads: in a table, a frame, a scan's header or its data."""
    data = bytearray(file)
    read = [marker for marker in markers.walk(file) if marker.code not in (*markers.REMARKS, markers.DQT)]
    for _ in range(rng.integers(1, 4)):
        marker = read[rng.integers(len(read))]
        at = int(marker.end - rng.integers(len(marker.body) + 1) if rng.random() < 0.5 else rng.integers(len(file)))
        match rng.integers(6):
            case 0 | 1:
                data[at : at + 1] = bytes(byte ^ 1 << int(rng.integers(8)) for byte in data[at : at + 1])
            case 2:
                data[at : at + 2] = bytes([0xFF, rng.choice([0, 0xD0 + rng.integers(8), 0xFF, 0xD9])])
            case 3:
                data[at : at + 600] = [b"\0\0", b"\xff\0", b"\xfe\xfe"][rng.integers(3)] * 300
            case 4:
                data[at : at + rng.integers(3)] = rng.bytes(rng.integers(1, 3))
            case _:
                del data[at:]
    return bytes(data)


def outcome(kernel, file):
    loading.kernels["cutter"] = kernel
    try:
        return "cut", cut.cut(file, 32)
    except (parse.Truncated, parse.Unsupported) as error:
        return type(error).__name__, str(error)


def run(kernel, rounds):
    loading.load("cutter")
    rng, usual, kinds = np.random.default_rng(0), loading.kernels["cutter"], Counter()
    for number in range(rounds):
        if number % 20 == 0:
            file = sound = random_file(rng)
        found = outcome(kernel, file)
        assert found == outcome(usual, file) and (file != sound or found[0] == "cut"), f"round {number}"
        kinds[found[0]] += 1
        file = damaged(rng, sound)
    return kinds["cut"], kinds["Truncated"], kinds["Unsupported"]


if __name__ == "__main__":
    print(*run(link(Path(sys.argv[1]).read_bytes()), int(sys.argv[2])))
