import pytest

from tests.support.rounds import FUZZ_ROUNDS


@pytest.fixture
def fuzz_rounds():
    return FUZZ_ROUNDS
