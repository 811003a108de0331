import functools
import pickle
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.sources.support import levels, paths, pixels, png, records, values, write, zipped
from tilestream._ingest.sources import Manifest, open_source
from tilestream.errors import AccessError, MissingError, SourceError, StorageError

S3_OPTIONS = {"key": "a", "secret": "b", "client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch, no_backoff):
    monkeypatch.setattr("tilestream._storage.retry.THROTTLED_DEADLINE", 0.1)


def upload(url, options, tmp_path):
    fs, path = fsspec.core.url_to_fs(url, **options)
    fs.pipe({f"{path}/set/a/1.png": png(1), f"{path}/set/b/2": png(2), f"{path}/set/out/c/0": png()})
    fs.pipe(f"{path}/a.zip", zipped(tmp_path / "a.zip", "x.png", "y.png").read_bytes())
    fs.pipe(f"{path}/set/list.csv", b"id,label\na/1,cat\n")
    return fs, path


@pytest.fixture
def memory(tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    fs, path = upload(url, {}, tmp_path)
    yield url
    fs.rm(path, recursive=True)


def test_every_form_on_s3(s3, tmp_path):
    fs, path = upload(s3.url, s3.options, tmp_path)
    folder = f"{s3.url}/set"
    assert values(folder, s3.options, exclude=f"{folder}/out/") == [
        {"labels": "a", "paths": "a/1.png"},
        {"labels": "b", "paths": "b/2"},
    ]
    assert paths(f"{folder}/*/*.png", s3.options) == ["a/1.png"]
    assert levels([f"{folder}/b/2", f"{folder}/a/1.png"], s3.options) == [2, 1]
    assert values(f"{folder}/list.csv", s3.options) == [{"labels": "cat", "paths": "a/1.png"}]
    assert pixels(pickle.loads(pickle.dumps(records(f"{s3.url}/a.zip", s3.options)[1]))).max() == 1
    before = open_source(folder, s3.options).fingerprint
    fs.pipe(f"{path}/set/a/1.png", png(1))
    assert open_source(folder, s3.options).fingerprint == before
    fs.pipe(f"{path}/set/a/1.png", png(3))
    assert open_source(folder, s3.options).fingerprint != before
    with pytest.raises(MissingError):
        records(f"{s3.url}/nothing", s3.options)


@pytest.mark.parametrize(
    ("fault", "error"),
    [(TimeoutError(), StorageError), (PermissionError(), AccessError), (FileNotFoundError(), SourceError)],
)
@pytest.mark.parametrize("source", ["set/a", "a.zip"])
def test_a_storage_fault_is_not_a_bad_file(fault, error, source, memory, monkeypatch):
    record = records(f"{memory}/{source}")[0]

    def fail(*arguments, **keywords):
        raise fault

    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail)
    with pytest.raises(error, match=source):
        pixels(record)


def test_a_read_that_is_cut_short_is_retried(memory, monkeypatch):
    (record,) = records(f"{memory}/set/a")
    answers = iter([png(1)[:20], png(1)])
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *arguments: next(answers))
    assert pixels(record).max() == 1


def test_a_remote_folder_that_fails_to_list(memory, monkeypatch):
    ls = MemoryFileSystem.ls

    def flaky(self, path, **keywords):
        if path.endswith("/b/"):
            raise OSError("503")
        return ls(self, path, **keywords)

    monkeypatch.setattr(MemoryFileSystem, "ls", flaky)
    with pytest.raises(StorageError, match="set/b/"):
        records(f"{memory}/set")


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_head(self):
        return self.send_error(503) if "busy" in self.path else super().send_head()


def test_a_web_server_gets_no_options_meant_for_s3(tmp_path):
    write(tmp_path, "set/a/1.png", "set/b/1.png")
    zipped(tmp_path / "a.zip", "x.png", "y.png")
    (tmp_path / "list.csv").write_text("image\nb/1.png\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert levels(f"{url}/set/", S3_OPTIONS) == levels(f"{url}/a.zip", S3_OPTIONS) == [0, 1]
            assert paths(Manifest(f"{url}/list.csv", root=f"{url}/set"), S3_OPTIONS) == ["b/1.png"]
            signed, gone = records([f"{url}/set/b/1.png?signature=secret", f"{url}/gone.png"], S3_OPTIONS)
            assert pixels(signed).max() == 1 and "secret" not in signed.name
            assert "does not exist" in gone.problem
            with pytest.raises(StorageError, match="503"):
                records([f"{url}/busy.png"])
        finally:
            server.shutdown()
            thread.join()
