import os

import pytest


@pytest.fixture
def fuzz_rounds():
    """Set FUZZ_ROUNDS for a longer run."""
    return int(os.environ.get("FUZZ_ROUNDS", 3000))
