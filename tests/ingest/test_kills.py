"""An ingest in a process of its own, which sends itself SIGKILL at a chosen write or deletion."""

import multiprocessing
import os
import re
import signal

import pytest

from tests.ingest.support import Inline, arrays, assert_images, assert_no_garbage, folder_of, ingest, reopen
from tilestream._ingest.write import jobs
from tilestream._storage import open_store
from tilestream.errors import MissingError

# The call before which it dies, the jobs that are finished by then, and whether it has committed.
POINTS = [
    (r"write tiles-.*/c\.0\.", 0, False),
    (r"write pending-.*/receipt-4-", 2, False),
    (r"write table-.*/layout0/c", 3, False),
    (r"swap zarr\.json", 3, False),
    (r"delete_tree pending-", 3, True),
]


def ingest_until_killed(source, url, options, mode, point):
    jobs._MOST_ROWS = 2
    kind = type(open_store(url, options))

    def watch(name, method):
        def watched(store, key, *arguments):
            if re.match(point, f"{name} {key}"):
                os.kill(os.getpid(), signal.SIGKILL)
            return method(store, key, *arguments)

        setattr(kind, name, watched)

    for name in ("write", "swap", "delete_tree"):
        watch(name, getattr(kind, name))
    ingest(
        iter(source) if isinstance(source, list) else source, url, storage_options=options, mode=mode, executor=Inline()
    )


@pytest.mark.usefixtures("small_jobs")
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.parametrize(("point", "finished", "committed"), POINTS)
def test_a_killed_ingest_leaves_the_old_or_the_new_dataset_and_resumes(
    point, finished, committed, mode, place, tmp_path
):
    from_files = (POINTS.index((point, finished, committed)) + (mode == "append") + bool(place.options)) % 2
    old, images = arrays(2, 90), arrays(6)
    new = old + images if mode == "append" else images
    if mode != "create":
        ingest(folder_of(tmp_path / "old", old) if from_files else old, place)
    source = folder_of(tmp_path / "new", images) if from_files else images

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "s3fs", "tilestream._ingest.run", "tilestream._ingest.sources.dispatch"])
    process = context.Process(target=ingest_until_killed, args=(source, place.url, place.options, mode, point))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL

    if committed or mode != "create":
        assert_images(reopen(place).images, new if committed else old)
    else:
        with pytest.raises(MissingError, match="incomplete"):
            reopen(place)
    assert_images(ingest(source, place, mode=mode, executor=(executor := Inline())).images, new)
    assert executor.jobs == 3 - finished
    assert_no_garbage(place)
