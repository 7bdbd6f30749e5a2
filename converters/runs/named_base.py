"""Find, without downloading anything, a model that a run's files name."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from unshard.arch import UnshardError
from unshard.converters.runs.folder_names import POINTERS, SAVE
from unshard.converters.runs.local_paths import hub_id_of, revision_in
from unshard.converters.runs.save import Save
from unshard.converters.storage.hf_files import CONFIG, TOKENIZER_CONFIG, is_weights
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import as_url, real
from unshard.converters.storage.protocol import StoragePath

log = logging.getLogger(__name__)


def find_named(names: Iterable[str], save: Save) -> StoragePath | None:
    """Return the folder of the first name that is on this disk or in the Hub's cache."""
    for name in names:
        with suppress(UnshardError, OSError, ValueError):
            if folder := _on_disk(name, save) or _in_cache(name, save.revision_of(name)):
                log.debug("The run names %s, which is at %s.", name, folder)
                return folder
    return None


def public_name(names: Iterable[str], save: Save) -> str | None:
    """Return the first name that is a Hub id. A relative path can look like one."""
    ids = (hub_id_of(name) for name in names if name.startswith("/") or not _places(name, save))
    return next(filter(None, ids), None)


def _places(name: str, save: Save) -> set[StoragePath]:
    """Return the folders that a recorded path may mean.

    A relative path starts where the trainer ran, which is usually here or above the save.
    """
    starts = [Path(), *([] if as_url(save.homes[0]) else save.homes[0].parents)]
    with suppress(UnshardError, ValueError):
        return {real(start / name) for start in starts if names_in(start / name)}
    return set()


def models_named(name: str, save: Save) -> list[StoragePath]:
    """Return the folders of the models on this disk that a recorded path may mean."""
    places = sorted(_places(name, save) - {real(save.checkpoint.path)}, key=str)
    return places if len(places) == 1 else list(filter(_may_hold_model, places))


def _may_hold_model(folder: StoragePath) -> bool:
    signs = CONFIG, TOKENIZER_CONFIG, *POINTERS
    return any(n in signs or is_weights(n) or SAVE.fullmatch(n) for n in names_in(folder))


def is_another_base(given: str, folder: StoragePath, save: Save) -> bool:
    """Return whether the user's base, which is in `folder`, seems not to be the run's.

    A base that has been moved or downloaded can only be known by the last part of its name.
    """
    names = [*save.frozen_weights_names, *save.base_names]
    # verl exports the base's weights in the folder around the adapter.
    own = [find_named(names, save), save.checkpoint.path.parent]
    if not save.base_names or real(folder) in (real(place) for place in own if place):
        return False
    return {_last_name(given), _last_name(str(real(folder)))}.isdisjoint(map(_last_name, names))


def _last_name(name: str) -> str:
    return PurePosixPath(hub_id_of(name.rstrip("/")) or name).name.lower()


def _on_disk(name: str, save: Save) -> StoragePath | None:
    places = models_named(name, save)
    return places[0] if len(places) == 1 else None


def _in_cache(name: str, revision: str | None) -> StoragePath | None:
    """Look in the Hub's cache by its documented layout. Its library is slow to import."""
    repository = hub_id_of(name)
    if repository is None:
        return None
    folder = _hub_cache() / f"models--{repository.replace('/', '--')}"
    revision = revision or revision_in(name) or "main"
    if (branch := folder / "refs" / revision).is_file():
        revision = branch.read_text().strip()
    snapshot = folder / "snapshots" / revision
    return snapshot if (snapshot / CONFIG).is_file() else None


def _hub_cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{caches}/huggingface")
    usual = os.environ.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub")
    return Path(os.path.expandvars(os.environ.get("HF_HUB_CACHE", usual))).expanduser()
