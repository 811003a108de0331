"""The conditional writes of Google Cloud Storage, Azure and the Hugging Face Hub, which fsspec has no call for.

Each method gets a file system and a path, and returns an awaitable if the file system is asynchronous.
"""

import inspect
from typing import Any, Protocol


class Condition(Protocol):
    def tag(self, fs: Any, path: str) -> Any:
        """Something that any write of the object changes. `FileNotFoundError` stands for the tag None."""

    def write(self, fs: Any, path: str, data: bytes, tag: Any) -> Any:
        """Raises unless the tag is still the same."""


class _Generation:
    async def tag(self, fs: Any, path: str) -> int:
        return int((await fs._info(path))["generation"])

    async def write(self, fs: Any, path: str, data: bytes, tag: int | None) -> None:
        if "if_generation_match" in inspect.signature(fs._pipe_file).parameters:
            await fs._pipe_file(path, data, if_generation_match=tag or 0)
        else:  # an older gcsfs
            bucket, _, name = path.partition("/")
            url = f"{fs._location}/upload/storage/v1/b/{bucket}/o"
            await fs._call("POST", url, uploadType="media", name=name, ifGenerationMatch=str(tag or 0), data=data)


class _ETag:
    async def tag(self, fs: Any, path: str) -> str:
        return (await fs._info(path))["etag"]

    async def write(self, fs: Any, path: str, data: bytes, tag: str | None) -> None:
        from azure.core import MatchConditions

        condition = {"etag": tag, "match_condition": MatchConditions.IfNotModified} if tag else {"overwrite": False}
        await fs._pipe_file(path, data, **condition)


class _ParentCommit:
    def tag(self, fs: Any, path: str) -> str:
        at = fs.resolve_path(path)
        return fs._api.repo_info(at.repo_id, repo_type=at.repo_type, revision=at.revision, expand=["sha"]).sha

    def write(self, fs: Any, path: str, data: bytes, tag: str) -> None:
        at = fs.resolve_path(path)
        repository = {"repo_id": at.repo_id, "repo_type": at.repo_type, "revision": at.revision}
        fs._api.upload_file(path_or_fileobj=data, path_in_repo=at.path_in_repo, parent_commit=tag, **repository)


def condition_for(kind: type, url: str) -> Condition | None:
    """The Hub's buckets have no commits, and in a chain of file systems the paths are the outer one's."""
    if "::" in url or url.startswith("hf://buckets/"):
        return None
    known: dict[str, Condition] = {"gcsfs": _Generation(), "adlfs": _ETag(), "huggingface_hub": _ParentCommit()}
    return next(filter(None, (known.get(base.__module__.partition(".")[0]) for base in kind.__mro__)), None)
