"""Making a checkpoint appear whole, while the one it replaces stays until then.

It is written in a hidden sibling of its folder. Once its manifest is there, the remaining steps
are renames that any later save or load can finish.
"""

import os
import shutil
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.files.disk import names_in
from unshard.converters.writers.switch import sync
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.manifest import FOLDERS, MANIFEST, MARKER, SETTINGS, Manifest

_OURS = MANIFEST, SETTINGS, *(folder.split("/")[0] for folder in FOLDERS.values())
# Left in place, these would make the folder hold two checkpoints.
_VERLS = "ckpt_contents.json", "model", "optim", "rng_states", "hf_config_and_tokenizer"


class Stage:
    def __init__(self, target: Path) -> None:
        self.target = Path(os.path.realpath(target))
        self._root = self.target.parent / f".{self.target.name}.saving"
        self.folder = self._root / "new"
        self._old, self._incoming = self._root / "old", self._root / "incoming"

    def open(self) -> None:
        """Starts an empty checkpoint."""
        if self.target.exists() and not self.target.is_dir():
            raise UnshardError(f"{self.target} is a file. Give a folder for the checkpoint.")
        if os.path.ismount(self.target):
            raise UnshardError(f"{self.target} is a mount point. Save in a folder under it.")
        self.finish()
        self.discard()
        self.folder.mkdir(parents=True)
        (self.folder / MARKER).touch()

    def seal(self, manifest: Manifest) -> None:
        """Writes the manifest, once everything that it vouches for is on the disk."""
        paths = sorted(self.folder.rglob("*"))
        files = [path for path in paths if path.is_file() and path.name != MARKER]
        sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}
        draft = self._root / MANIFEST
        draft.write_text(manifest.model_copy(update={"files": sizes}).text())
        sync(*paths, draft)
        draft.rename(self.folder / MANIFEST)
        sync(self.folder)

    def finish(self) -> None:
        """Puts a sealed checkpoint in its place, starting wherever the last attempt stopped."""
        if (self.folder / MANIFEST).exists():
            if self.target.exists():
                self._make_room()
                self.folder.rename(self._incoming)
            else:
                self.folder.rename(self.target)
                sync(self.target.parent)
                self.discard()
        if self._incoming.exists():
            self.target.mkdir(exist_ok=True)
            for name in sorted(names_in(self._incoming), key=lambda name: name == MANIFEST):
                (self._incoming / name).rename(self.target / name)
            sync(self.target)
            self._drop_old()
            self._incoming.rmdir()
            self.discard()

    def discard(self) -> None:
        """Deletes what was staged, unless it is whole and only waits for `finish`."""
        if not any(path.exists() for path in (self.folder / MANIFEST, self._incoming, self._old)):
            shutil.rmtree(self._root, ignore_errors=True)

    def _make_room(self) -> None:
        self._old.mkdir(exist_ok=True)
        ours = (self.target / MANIFEST).exists() or (self._old / MANIFEST).exists()
        (self.target / MARKER).touch()
        for name in _OURS if ours else (*_VERLS, *_OURS):
            if os.path.lexists(self.target / name):
                (self.target / name).rename(self._old / name)

    def _drop_old(self) -> None:
        with suppress(UnshardError, OSError):
            if old := manifests.read(self._old):
                manifests.delete(self._old, old)
        if names_in(self._old):
            aside = self._old.rename(self.target / f".replaced-{uuid.uuid4().hex[:8]}")
            warnings.warn(f"Files in the way of the checkpoint are now in {aside}.", stacklevel=2)
        elif self._old.exists():
            self._old.rmdir()
