"""`prune`: deleting a checkpoint's files once a model is proven to hold its weights."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.checks.compare import Tolerance
from unshard.converters.checks.folders import stored_tensors
from unshard.converters.options import SourceOptions
from unshard.converters.reading.workers import Progress
from unshard.converters.sources.trainer_state import other_weights_in_any
from unshard.converters.storage.hf_files import ADAPTER_CONFIG, CONFIG, INDEX
from unshard.converters.storage.inputs import names_in, read_json, reason
from unshard.converters.storage.paths import (
    Location,
    as_url,
    files_under,
    is_folder,
    is_there,
    on_disk,
    path_of,
    place,
    real,
    versions,
)
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import blobs_of
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish.switch import sync
from unshard.registry.api.open import open_save
from unshard.registry.api.verify import Verification, against_source

JOURNAL = ".unshard_prune.json"
"""Lists the verified files while they are being deleted, so that a second run can finish."""
_DEPTH = 5


@dataclass(frozen=True)
class Prunable:
    """The files of a checkpoint that `prune` would delete."""

    checkpoint: StoragePath
    files: dict[StoragePath, int]
    """Each file, with the bytes that deleting it would free."""
    model_files: list[StoragePath]
    begun: bool = False
    """Whether an earlier run verified the model, and was stopped while it deleted the files."""


def prunable(checkpoint: Location, model: StoragePath) -> Prunable:
    """List the files to delete, or those that an interrupted run had left."""
    stored = {path_of(blob.path) for blob in blobs_of(stored_tensors(model).values())}
    verified = sorted({*stored, *(model / n for n in (CONFIG, ADAPTER_CONFIG, INDEX))})
    given = place(checkpoint)
    # A file that stood for its checkpoint may be among those that are gone.
    for journal in _journals(given, _DEPTH) if is_folder(given) else _journals(given.parent, 0):
        if found := _resumed(journal, verified):
            return found
    source = open_save(checkpoint)
    files = {path: path.lstat().st_size for path in source.files() if is_there(path)}
    if not files:
        raise UnshardError(
            f"{source.checkpoint.path} holds no shards to delete. Give the training checkpoint."
        )
    return Prunable(source.checkpoint.path, files, verified)


def _journals(folder: StoragePath, depth: int) -> Iterator[StoragePath]:
    """Yield the journals of interrupted runs, up to `depth` folders down."""
    if not (as_url(folder) or os.access(on_disk(folder), os.R_OK)):
        return
    for name in names_in(folder):
        if name == JOURNAL:
            yield folder / name
        elif depth and name[0] != "." and is_folder(folder / name):
            yield from _journals(folder / name, depth - 1)


def _resumed(journal: StoragePath, verified: list[StoragePath]) -> Prunable | None:
    """Return what a journal still lists, if the model and those files are unchanged since."""
    noted = read_json(journal)
    if noted.get("model") != list(_versions(verified).values()) or not isinstance(
        noted.get("files"), dict
    ):
        return None
    files = {journal.parent / name: version for name, version in noted["files"].items()}
    left = _versions(files)
    if any(files[path] != version for path, version in left.items()):
        return None
    return Prunable(
        journal.parent, {path: version[1] for path, version in left.items()}, verified, True
    )


def prove(
    found: Prunable,
    checkpoint: Location,
    model: StoragePath,
    options: SourceOptions,
    progress: Progress | None,
) -> Verification:
    """Sync the model to the disk, and then compare every byte of it with the checkpoint."""
    before = _versions(found.files)
    if not as_url(model):
        _put_on_disk(model, {real(path.parent) / path.name for path in found.files})
    result, expected = against_source(model, [checkpoint], options, Tolerance(), progress)
    # Reading a checkpoint looks at one rank's state for all, which is too little for deleting.
    if others := other_weights_in_any(found.files):
        result.losses.append(f"The files to delete also hold {listing(others, 4)}.")
    if expected.origin.path != found.checkpoint:
        raise UnshardError(
            f"{checkpoint} gained a newer save meanwhile. Name the save's own folder."
        )
    if _versions(found.files) != before:
        raise UnshardError(
            f"{found.checkpoint} changed while it was verified, so nothing is deleted. "
            "Wait for the run that is saving there."
        )
    return result


def _put_on_disk(model: StoragePath, doomed: set[StoragePath]) -> None:
    with writing(model):
        files = list(files_under(model))
        for path in files:
            if path.is_symlink() and real(path) in doomed:
                raise UnshardError(f"{path} is a link into the checkpoint. Copy the file.")
        folders = {path.parent for path in files} | {real(model).parent}
        for path in (*(file for file in files if file.is_file()), *folders):
            sync(path)


def _versions(files: Iterable[StoragePath]) -> dict[StoragePath, list[int]]:
    """Return each file's version. A broken link has none, but is listed so that it is deleted."""
    found = versions(files := list(files))
    return {p: list(found.get(p, (0, 0, 0))) for p in files if p in found or p.is_symlink()}


def _note_verified(found: Prunable, journal: StoragePath) -> None:
    """Write the journal, so that a second run can finish without the files that are gone."""
    home = str(real(found.checkpoint))
    files = {
        os.path.relpath(str(real(path.parent) / path.name), home): version
        for path, version in _versions(found.files).items()
    }
    text = json.dumps({"model": list(_versions(found.model_files).values()), "files": files})
    with writing(journal):
        if as_url(journal):
            journal.write_text(text)
            return
        draft = journal.with_suffix(".draft")
        draft.write_text(text)
        sync(draft)
        on_disk(draft).rename(on_disk(journal))


def delete(found: Prunable) -> None:
    """Delete the files, and keep a journal until the last of them is gone."""
    journal = found.checkpoint / JOURNAL
    if not found.begun:
        _note_verified(found, journal)
    for done, path in enumerate((*found.files, journal)):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UnshardError(
                f"{path}: cannot be deleted ({reason(error)}); {done} of {len(found.files)} files "
                "are gone. The model is verified: run this again, or delete the rest by hand."
            ) from None
