"""What the cutter and its callers agree on."""

OK, IRREGULAR, ENDS_EARLY = 0, 1, 2

SLACK = 512
"""Zero bytes that must follow a scan. A block takes fewer, so that the end is checked once a block."""

FAST_BITS = 10
LIMITS = 1 << FAST_BITS
SHIFTS = LIMITS + 17
SYMBOLS = SHIFTS + 17
DECODER_SIZE = SYMBOLS + 256
"""In 32-bit items. `huffman.fill_decoder` explains its parts."""

TREE_SIZE = 258
"""Room for every symbol and one more, and for every length that their codes can have."""
