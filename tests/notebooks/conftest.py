import pytest

from tests.notebooks.support import new_kernel


@pytest.fixture(scope="package")
def shared_kernel(tmp_path_factory):
    """Starting a kernel and importing torch take longer than most notebooks do."""
    with new_kernel(tmp_path_factory.mktemp("kernel")) as execute:
        yield execute


@pytest.fixture
def execute(shared_kernel, tmp_path, s3):
    """Runs cells in a kernel that has no variables, works in a new folder, and finds the tests' S3 server."""
    shared_kernel(f"%cd {tmp_path}\n%env AWS_ENDPOINT_URL={s3.proxy.endpoint}")
    yield shared_kernel
    shared_kernel("%reset -f")
