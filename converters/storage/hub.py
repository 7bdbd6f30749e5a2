"""Download a config or a model from the Hugging Face Hub."""

import glob
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_bytes, read_json
from unshard.converters.storage.paths import Location, place, text_of
from unshard.converters.storage.protocol import StoragePath

REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PATIENCE = 10
"""Seconds to wait for a first answer. Many clusters drop outgoing connections without one."""
_SAFETENSORS = "model.safetensors", "model*-of-*.safetensors", hf_files.INDEX
_OF_THE_RUN = hf_files.ADAPTER_CONFIG, "value_head.*", "args.json", "trainer_state.json"
_PICKLES = "pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"

log = logging.getLogger(__name__)


def is_hub_id(name: Location) -> bool:
    """Return whether a name is a repository's. A local folder of the same name wins."""
    return isinstance(name, str) and bool(REPO_ID.fullmatch(name)) and not Path(name).exists()


def local_path(
    name: Location, flag: str, weights: bool, revision: str | None = None
) -> StoragePath:
    """Return the path that `name` gives, or download the repository of that name to the cache.

    `flag` names the option in errors. Without `weights`, only the config and side files come.
    """
    if (path := place(name)).exists():
        return path
    absent = f"{flag} {text_of(name)} does not exist{_near_miss(path)}"
    if not is_hub_id(name):
        raise UnshardError(f"{absent}. Give a folder or a Hub id.")
    with hub_library(f"{absent}, and the Hub did not supply it") as hub:
        return _download(hub, text_of(name), weights, revision)


def _near_miss(path: StoragePath) -> str:
    """Return a question that suggests a similar name in the same folder, if there is one."""
    with suppress(UnshardError):
        for near in get_close_matches(path.name, names_in(path.parent), 1, 0.8):
            return f" (did you mean {path.parent / near}?)"
    return ""


def _download(hub: Any, repo: str, weights: bool, revision: str | None) -> StoragePath:
    """Download a model in one format of weights, preferring safetensors, and return its folder."""
    log.debug("Fetching %s from the Hub", repo)

    def snapshot(weight_files: Collection[str], **options: Any) -> StoragePath:
        wanted = [hf_files.CONFIG, *hf_files.SIDE_FILES, *(weight_files if weights else ())]
        # A pattern for side files could also match a file in another format's folder.
        unwanted = ["original/*", "onnx/*", "openvino/*", "checkpoint-*/*"]
        options = {"allow_patterns": wanted, "ignore_patterns": unwanted, **options}
        return Path(hub.snapshot_download(repo, revision=revision, **options))

    try:
        info = hub.HfApi().repo_info(repo, revision=revision, timeout=PATIENCE)
    except Exception:
        with suppress(OSError):  # An earlier download may be in the cache.
            return snapshot(_SAFETENSORS, local_files_only=True)
        raise
    held = {file.rfilename for file in info.siblings or ()}
    usual = _PICKLES if held & {*_PICKLES} and not held & {*_SAFETENSORS} else _SAFETENSORS
    more = [name for name in held if _goes_with_model(name, hf_files.ADAPTER_CONFIG in held)]
    folder = snapshot([*usual, *map(glob.escape, more)])
    # The model's own code may read any further file, by a name that the code has.
    code = b"".join(read_bytes(folder / n) for n in names_in(folder) if n.endswith(".py"))
    unread = (name for name in held if not hf_files.goes_with_weights(name))
    if named := [n for n in unread if n.encode() in code and not (folder / n).exists()]:
        folder = snapshot((), allow_patterns=list(map(glob.escape, named)))
    if weights and (index := folder / usual[-1]).exists():
        listed = read_json(index).get("weight_map")
        names = {str(name) for name in listed.values()} if isinstance(listed, dict) else set()
        if others := [name for name in names & held if not (folder / name).exists()]:
            folder = snapshot([*usual, *map(glob.escape, others)], ignore_patterns=None)
    return folder


def _goes_with_model(name: str, is_adapter: bool) -> bool:
    """Return whether a file records a part of what a run trained, apart from the usual weights."""
    if name.startswith(f"{hf_files.ADAPTER_FOLDER}/") or hf_files.matches(name, *_OF_THE_RUN):
        return True
    return is_adapter and "/" not in name and hf_files.matches(name, "*.safetensors", "*.bin")


@contextmanager
def hub_library(failure: str) -> Iterator[Any]:
    """Yield `huggingface_hub`. Any error in the block becomes a refusal that starts `failure`."""
    try:
        import huggingface_hub
    except ImportError:
        raise UnshardError(
            f"{failure}: to reach the Hub, run `pip install huggingface_hub`."
        ) from None
    try:
        yield huggingface_hub
    except Exception as error:  # The library's errors come from several HTTP libraries.
        lines = " ".join(str(error).split()) or type(error).__name__
        raise UnshardError(f"{failure}: {lines}") from None
