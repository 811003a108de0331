import pytest


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few samples cross the borders of shards, chunks and pieces."""
    monkeypatch.setattr("tilestream._ingest.write.jobs._MOST_ROWS", 4)
    monkeypatch.setattr("tilestream._format.table._CHUNK_BYTES", 96)
    monkeypatch.setattr("tilestream._ingest.write.worker._UNLISTED_PIXELS", 200)
    monkeypatch.setattr("tilestream._ingest.write.table._PIECE_BYTES", 700)


@pytest.fixture
def url(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    """These tests write thousands of files, and none of them cuts the power."""
    monkeypatch.setattr("tilestream._storage.files._sync", lambda fd: None)
