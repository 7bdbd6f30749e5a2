"""The Hugging Face Hub: fetching a config or a base model, and uploading a result."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Location, place, text_of
from unshard.converters.storage.protocol import StoragePath

_REPO = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATIENCE = 10
"""Seconds to wait for a first answer. Many clusters drop outgoing connections without one."""
_SAFETENSORS = "model.safetensors", "model*-of-*.safetensors", hf_files.INDEX
_PICKLES = "pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"
_ADAPTER = "adapter_config.json", "adapter_model.safetensors"


def is_hub_id(name: Location) -> bool:
    """A local folder wins over a repository of the same name."""
    return isinstance(name, str) and bool(_REPO.fullmatch(name)) and not Path(name).exists()


def local_path(
    name: Location, flag: str, weights: bool, revision: str | None = None
) -> StoragePath:
    """The path itself, or the cached download of a Hub id."""
    if (path := place(name)).exists():
        return path
    absent = f"{flag} {text_of(name)} does not exist{_near_miss(path)}"
    if not is_hub_id(name):
        raise UnshardError(f"{absent}. Give a folder or a Hub id.")
    with _hub(f"{absent}, and the Hub did not supply it") as hub:
        return _download(hub, text_of(name), weights, revision)


def _near_miss(path: StoragePath) -> str:
    with suppress(UnshardError):
        for near in get_close_matches(path.name, names_in(path.parent), 1, 0.8):
            return f" (did you mean {path.parent / near}?)"
    return ""


def _download(hub: Any, repo: str, weights: bool, revision: str | None) -> StoragePath:
    def snapshot(weight_files: Collection[str], **options: Any) -> StoragePath:
        wanted = [hf_files.CONFIG, *hf_files.SIDE_FILES, *(weight_files if weights else ())]
        # The patterns of side files could also match weights, and other formats' folders.
        unwanted = [
            "*/*/*",
            "original/*",
            "onnx/*",
            *(() if weights else ("*.safetensors", "*.bin")),
        ]
        options = {"allow_patterns": wanted, "ignore_patterns": unwanted, **options}
        return Path(hub.snapshot_download(repo, revision=revision, **options))

    try:
        info = hub.HfApi().repo_info(repo, revision=revision, timeout=_PATIENCE)
    except Exception:
        with suppress(OSError):  # An earlier download may be in the cache.
            return snapshot(_SAFETENSORS, local_files_only=True)
        raise
    held = {file.rfilename for file in info.siblings or ()}
    usual = _PICKLES if held & {*_PICKLES} and not held & {*_SAFETENSORS} else _SAFETENSORS
    folder = snapshot(usual)
    if weights and (index := folder / usual[-1]).exists():
        listed = read_json(index).get("weight_map")
        names = {str(name) for name in listed.values()} if isinstance(listed, dict) else set()
        if others := [name for name in names & held if not (folder / name).exists()]:
            folder = snapshot([*usual, *map(glob.escape, others)], ignore_patterns=None)
    return folder


def check_can_push(repo: str) -> None:
    """What can be known before a long conversion."""
    if not _REPO.fullmatch(repo):
        raise UnshardError(f"{repo!r} is not a Hub id. Give one like my-team/my-model.")
    with _hub(f"{repo} cannot be pushed to"):
        pass


def push(folder: StoragePath, files: list[str], repo: str, public: bool) -> str:
    """Uploads the model's files, and returns the repository's address."""
    with _hub(f"the model is complete in {folder}, but its upload to {repo} failed") as hub:
        api = hub.HfApi()
        address = api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.repo_info(address.repo_id).private:
            raise UnshardError(
                "that repository exists and is public. Name another, or allow a public upload."
            )
        api.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            allow_patterns=files,
            delete_patterns=_superseded(files),
        )
        return str(address)


def _superseded(files: Collection[str]) -> list[str] | None:
    """What an earlier upload may have left, which would be loaded in place of a new model."""
    if hf_files.CONFIG not in files or _ADAPTER[0] in files:
        return None
    return [*_SAFETENSORS, *_ADAPTER, *(f"{hf_files.ADAPTER_FOLDER}/{name}" for name in _ADAPTER)]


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
