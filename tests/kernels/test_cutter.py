"""The cutter keeps inside its buffers. tests/format compares its tiles with libjpeg's pixels."""

import numpy as np
import pytest

from tests.kernels.support import python
from tests.support.compiled import checked_kernel
from tests.support.pictures import jpeg, noise
from tests.support.rounds import FUZZ_ROUNDS
from tilestream._codecs.jpeg import parse
from tilestream._codecs.jpeg.cutter import call, layout


@pytest.mark.timeout(600)
def test_damaged_files_cause_no_access_out_of_bounds():
    rounds = FUZZ_ROUNDS // 2
    counts = python("-m", "tests.kernels.cutter_fuzz", checked_kernel("cutter", "native"), rounds).split()
    assert len(counts) == 3 and min(map(int, counts)) > rounds // 10


def test_it_decodes_into_no_block_that_is_not_there():
    decoders, zero = np.zeros((8, layout.DECODER_SIZE), np.int32), np.zeros(1, np.int64)
    assert call.fill_decoder(np.array([1] + [0] * 16, np.uint8), decoders[0])  # "0" is a DC of 0, or a block's end
    for place, status in [(-1, layout.IRREGULAR), (0, layout.OK), (1, layout.IRREGULAR)]:
        scan = (memoryview(bytes(9)), 1, zero + place, zero, np.zeros((1, 4), np.int64), decoders, (0, 63, 0, 0))
        assert call.decode_scan(*scan, np.zeros((1, 64), np.int16), zero.copy())[0] == status


@pytest.mark.parametrize(("rows", "room"), [(4, 1500), (5, 50_000)])
def test_it_codes_nothing_past_the_output_or_the_image(rows, room):
    image, out = parse.parse(jpeg(noise(32, 32), quality=100)), np.zeros(60_000, np.uint8)
    common = (image.blocks, image.nonzero, 4, image.components, np.array([[0, 0, rows, 4]]), 4)
    with pytest.raises(AssertionError, match="do not fit"):
        call.code_regions(*common, np.full((2, 256), 1 << 5 | 16), out[:room], np.zeros(rows, np.int64))
    assert out[:room].any() and not out[room:].any()


def test_codes_are_complete_and_short_however_uneven_the_counts():
    counts, codes = np.zeros((2, 256), np.int64)
    counts[:60] = 1 << np.arange(60)  # a tree with one leaf at each depth
    body = call.fill_encoder(counts, codes)
    lengths = codes[:60] & 31
    assert sorted(body[16:]) == list(range(60)) and lengths.max() == 16 and (np.diff(lengths) <= 0).all()
    assert (1 << 16 - lengths).sum() == (1 << 16) - 1  # all but the reserved code
