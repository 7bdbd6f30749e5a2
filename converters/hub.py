"""The Hugging Face Hub: fetching a config or a base model, and uploading a result."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.writers import hf_files

_REPO = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_id(name: str | PathLike[str]) -> bool:
    """A local folder wins over a repository of the same name."""
    return isinstance(name, str) and bool(_REPO.fullmatch(name)) and not Path(name).exists()


def local_path(name: str | PathLike[str], flag: str, weights: bool) -> Path:
    """The path itself, or the cached download of a Hub id."""
    if not is_hub_id(name):
        if not Path(name).exists():
            raise UnshardError(f"{flag} {fspath(name)} does not exist. Give a folder or a Hub id.")
        return Path(name)
    wanted = [hf_files.CONFIG, *hf_files.SIDE_FILES]
    unwanted = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "original/*"]
    if weights:
        wanted += ["model*.safetensors", hf_files.INDEX]
    with _hub(f"{flag} {fspath(name)} is not a local folder, and the Hub did not supply it") as hub:
        ignored = unwanted[weights:]
        return Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=ignored))


def check_can_push(repo: str) -> None:
    """What can be known before a long conversion."""
    if not _REPO.fullmatch(repo):
        raise UnshardError(f"{repo!r} is not a Hub id. Give one like my-team/my-model.")
    with _hub(f"{repo} cannot be pushed to"):
        pass


def push(folder: Path, files: list[str], repo: str, public: bool) -> str:
    """Uploads the model's files, and returns the repository's address."""
    with _hub(f"the model is complete in {folder}, but its upload to {repo} failed") as hub:
        api = hub.HfApi()
        address = api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.repo_info(address.repo_id).private:
            raise UnshardError("that repository exists and is public; pass --public to allow it")
        # Weights from an earlier upload would be loaded in place of the new ones.
        stale = ["model*.safetensors", hf_files.INDEX]
        api.upload_folder(
            repo_id=address.repo_id, folder_path=folder, allow_patterns=files, delete_patterns=stale
        )
        return str(address)


@contextmanager
def _hub(failure: str) -> Iterator[Any]:
    try:
        import huggingface_hub
    except ImportError:
        raise UnshardError(f"{failure}: that needs `pip install huggingface_hub`.") from None
    try:
        yield huggingface_hub
    except Exception as error:  # Its errors come from several HTTP libraries.
        lines = " ".join(str(error).split()) or type(error).__name__
        raise UnshardError(f"{failure}: {lines}") from None
