"""A checkpoint's folder while it is written: what a save replaces there, and what it keeps."""

import uuid
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.runs.folder_names import LORA_SETTINGS
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import as_url, files_under, on_disk
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import recover, stage_for, staged
from unshard.converters.writers.publish.switch import sync
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.manifest import (
    FOLDERS,
    MANIFEST,
    MARKER,
    SETTINGS,
    Manifest,
)

_OURS = MANIFEST, MARKER, SETTINGS, LORA_SETTINGS, *(f.split("/")[0] for f in FOLDERS.values())
# Left in place, these would make the folder hold two checkpoints.
_VERLS = (
    *("ckpt_contents.json", "model", "optim", "rng_states"),
    *("hf_config_and_tokenizer", "adapter_checkpoint"),
)


class CheckpointFolder(Destination):
    """A destination whose manifest decides whether it holds a checkpoint."""

    switches = (MANIFEST,)
    stage_suffix = ".saving"
    needs_lock = False

    def publish_order(self, name: str) -> int:
        return {MARKER: -1, MANIFEST: 1}.get(name, 0)

    def to_replace(self) -> list[str]:
        names = names_in(self.real)
        if not as_url(self.path):
            wanted = _OURS if MANIFEST in names else (*_OURS, *_VERLS)
            return [name for name in names if name in wanted]
        # A store cannot set a folder aside, so only what a save wrote is named.
        if old := manifests.read(self.real):
            return [MANIFEST, MARKER, *old.files]
        return [name for name in names if name in _OURS] if MARKER in names else []

    def rescue(self, replaced: Path) -> None:
        """Delete the replaced checkpoint, and keep any other files that were in the way."""
        with suppress(UnshardError, OSError):
            (replaced / MARKER).unlink(missing_ok=True)
            if old := manifests.read(replaced):
                manifests.delete(replaced, old)
        if names_in(replaced):
            aside = replaced.rename(on_disk(self.real) / f".replaced-{uuid.uuid4().hex[:8]}")
            warnings.warn(f"Files in the way of the checkpoint are now in {aside}.", stacklevel=2)


class Draft:
    """A local checkpoint that is being written. Any rank may use `folder`; rank 0 does the rest."""

    def __init__(self, target: Path) -> None:
        self._destination = CheckpointFolder(path=target, fsync=True)
        self.target = self._destination.real
        self._held = ExitStack()
        self._commit: Callable[[], None] | None = None

    @cached_property
    def folder(self) -> Path:
        return on_disk(stage_for(self._destination).folder)

    def open(self) -> None:
        """Start an empty checkpoint."""
        self._commit = self._held.enter_context(staged(self._destination, 0)).commit
        (self.folder / MARKER).touch()

    def seal(self, manifest: Manifest) -> None:
        """Add the manifest, and sync every file to the disk."""
        files = [path for path in files_under(self.folder) if path.name != MARKER]
        sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}
        (self.folder / MANIFEST).write_text(manifest.model_copy(update={"files": sizes}).text())
        sync(*files_under(self.folder))

    def finish(self) -> None:
        """Put the open checkpoint in its place. If none is open, undo what a killed save began."""
        if self._commit:
            self._commit()
            self.discard()
        elif MANIFEST not in names_in(self.target):
            recover(self._destination)

    def discard(self) -> None:
        """Delete the open checkpoint, unless it has been put in its place."""
        self._commit = None
        self._held.close()
