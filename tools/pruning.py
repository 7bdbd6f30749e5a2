"""`prune`: deleting a checkpoint's files once a model is proven to hold its weights."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.checks.compare import Tolerance
from unshard.converters.checks.folders import stored_tensors
from unshard.converters.files.disk import names_in, read_json, reason
from unshard.converters.files.workers import Progress
from unshard.converters.storage.places import Location, place
from unshard.converters.tensors.computed import blobs_of
from unshard.converters.writers.executor import writing
from unshard.converters.writers.switch import sync
from unshard.registry.opening import Options, open_source
from unshard.registry.verifying import Verification, against_source

JOURNAL = ".unshard_prune.json"
"""Lists the verified files while they are being deleted, so that a second run can finish."""
_DEPTH = 5


@dataclass(frozen=True)
class Prunable:
    checkpoint: Path
    files: dict[Path, int]
    """With the bytes that deleting each would free."""
    model_files: list[Path]
    begun: bool = False
    """An earlier run verified the model, and was stopped while it deleted these."""


def prunable(checkpoint: Location, model: Path) -> Prunable:
    weights = sorted({Path(blob.path) for blob in blobs_of(stored_tensors(model).values())})
    for journal in _journals(place(checkpoint), _DEPTH):
        if found := _resumed(journal, weights):
            return found
    source = open_source(checkpoint)
    files = {path: path.lstat().st_size for path in source.files() if os.path.lexists(path)}
    if not files:
        raise UnshardError(
            f"{source.checkpoint.path} holds no shards to delete. Give the training checkpoint."
        )
    return Prunable(source.checkpoint.path, files, weights)


def _journals(folder: Path, depth: int) -> Iterator[Path]:
    for name in names_in(folder) if os.access(folder, os.R_OK) else ():
        if name == JOURNAL:
            yield folder / name
        elif depth and name[0] != "." and (folder / name).is_dir():
            yield from _journals(folder / name, depth - 1)


def _resumed(journal: Path, weights: list[Path]) -> Prunable | None:
    """Only if the model and the remaining files are the very ones that were verified."""
    noted = read_json(journal)
    if noted.get("model") != list(_versions(weights).values()) or not isinstance(
        noted.get("files"), dict
    ):
        return None
    files = {journal.parent / name: version for name, version in noted["files"].items()}
    left = _versions(files)
    if any(files[path] != version for path, version in left.items()):
        return None
    return Prunable(
        journal.parent, {path: version[1] for path, version in left.items()}, weights, True
    )


def prove(
    found: Prunable,
    checkpoint: Location,
    model: Path,
    options: Options,
    workers: int | None,
    progress: Progress | None,
) -> Verification:
    """Puts the model on the disk for good, and then verifies every byte of it."""
    before = _versions(found.files)
    doomed = {os.path.join(os.path.realpath(path.parent), path.name) for path in found.files}
    with writing(model):
        for folder, _, names in os.walk(model):
            for path in (Path(folder, name) for name in names):
                if path.is_symlink() and os.path.realpath(path) in doomed:
                    raise UnshardError(f"{path} is a link into the checkpoint. Copy the file.")
                if path.is_file():
                    sync(path)
            sync(Path(folder))
        sync(model.resolve().parent)
    result, job = against_source(model, checkpoint, options, Tolerance(), workers, progress)
    if job.source.checkpoint.path != found.checkpoint:
        raise UnshardError(
            f"{checkpoint} gained a newer save meanwhile. Name the save's own folder."
        )
    if _versions(found.files) != before:
        raise UnshardError(
            f"{found.checkpoint} changed while it was verified, so nothing is deleted. "
            "Wait for the run that is saving there."
        )
    return result


def _versions(files: Iterable[Path]) -> dict[Path, list[int]]:
    found = {
        path: path.stat() if path.exists() else path.lstat()
        for path in files
        if os.path.lexists(path)
    }
    return {path: [s.st_ino, s.st_size, s.st_mtime_ns] for path, s in found.items()}


def delete(found: Prunable) -> None:
    journal, home = found.checkpoint / JOURNAL, found.checkpoint.resolve()
    if not found.begun:
        versions = _versions(found.files).items()
        files = {
            os.path.relpath(path.parent.resolve() / path.name, home): v for path, v in versions
        }
        draft = journal.with_suffix(".draft")
        with writing(journal):
            draft.write_text(
                json.dumps({"model": list(_versions(found.model_files).values()), "files": files})
            )
            sync(draft)
            draft.rename(journal)
    for done, path in enumerate((*found.files, journal)):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UnshardError(
                f"{path}: cannot be deleted ({reason(error)}); {done} of {len(found.files)} files "
                "are gone. The model is verified: run this again, or delete the rest by hand."
            ) from None
