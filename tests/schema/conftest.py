import pytest

from tests.changes.conftest import no_syncing, url

__all__ = ["no_syncing", "url"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
