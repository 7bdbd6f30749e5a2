"""`prune`: deleting a checkpoint's files once a model is proven to hold its weights."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.checks.compare import Tolerance
from unshard.converters.files.disk import reason
from unshard.converters.workers import Progress
from unshard.converters.writers.executor import writing
from unshard.converters.writers.switch import sync
from unshard.registry.opening import Location, Options, open_source
from unshard.registry.verifying import Verification, against_source


@dataclass(frozen=True)
class Prunable:
    checkpoint: Path
    files: dict[Path, int]
    """With the bytes that deleting each would free."""


def prunable(checkpoint: Location) -> Prunable:
    source = open_source(checkpoint)
    files = {path: path.lstat().st_size for path in source.files() if os.path.lexists(path)}
    if not files:
        raise UnshardError(
            f"{source.checkpoint.path} holds no shards to delete. Give the training checkpoint."
        )
    return Prunable(source.checkpoint.path, files)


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
        if model.is_dir():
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


def _versions(files: Iterable[Path]) -> list[tuple[int, int]]:
    found = (path.stat() for path in files if path.exists())
    return [(status.st_size, status.st_mtime_ns) for status in found]


def delete(found: Prunable) -> None:
    for done, path in enumerate(found.files):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UnshardError(
                f"{path}: cannot be deleted ({reason(error)}); {done} of {len(found.files)} files "
                "are gone. The model is verified, so the rest can be deleted by hand."
            ) from None
