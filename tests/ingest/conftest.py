import pytest


@pytest.fixture
def small_jobs(monkeypatch):
    """Two images to a job, so that a few tiny ones make several shards."""
    monkeypatch.setattr("tilestream._ingest.write.jobs._MOST_ROWS", 2)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.zarr"
