"""Rename staged files into a local destination, so that a crash at any step loses nothing.

The replaced files wait in `old`. They are deleted only once `new` is empty, the destination holds
a model, and that model is synced. In any other state this run, or the next, undoes the switch.
"""

import errno
import filecmp
import json
import os
import shutil
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from unshard.arch import UnshardError
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import files_under, is_there, on_disk
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.publish.destination import STAGE, Destination
from unshard.converters.writers.publish.stage import JOURNAL, OLD, Stage, ignore_signals

_UNSUPPORTED = errno.EXDEV, errno.EPERM, errno.EACCES, errno.EBUSY, errno.ENOSYS, errno.EOPNOTSUPP


class SwitchedStage(Stage):
    """The switch of a local stage, and its undoing."""

    _target: Path
    _root: Path
    folder: Path

    def __init__(self, destination: Destination, root: Path) -> None:
        super().__init__(destination, root)
        self._old, self._journal = root / OLD, root / JOURNAL
        self._parents = [folder for folder in self._target.parents if not folder.exists()]

    def was_switching(self) -> bool:
        return self._old.exists()

    def commit(self) -> None:
        leaving = self._destination.to_replace()
        # Writers sync their large files as they finish them, which makes this step quick.
        files = filter(Path.is_file, self.folder.rglob("*"))
        self._sync(*files, *(Path(folder) for folder, _, _ in os.walk(self.folder)))
        try:
            if not self._target.exists():
                os.rename(self.folder, self._target)
            elif not (leaving == names_in(self._target) and self._switch_folder()):
                self._switch_files(leaving)
            ignore_signals()
        except KeyboardInterrupt:
            if names_in(self.folder) or not ignore_signals():
                raise
        self._committed = True
        self._sync(self._target, self._target.parent, *(made.parent for made in self._parents))

    def clear(self, names: Collection[str] = ()) -> None:
        if not self._committed and (names_in(self.folder) or not self._holds_model()):
            journal: dict[str, list[Any]] = {"before": [], "arriving": []}
            with suppress(FileNotFoundError, ValueError):
                journal = json.loads(self._journal.read_text())
            self._take_back(journal["arriving"])
            self._restore_old(journal["before"])
        elif self._old.exists():
            self._sync(self._target, self._target.parent)  # The run that switched may not have.
            self._destination.rescue(self._old)
            with suppress(FileNotFoundError):
                # Under its own name, half a model would be taken for one to restore.
                os.rename(self._old, self._root / f"trash-{uuid4().hex}")
        self._journal.unlink(missing_ok=True)
        doomed = [on_disk(self.receipts.folder), self.folder]
        if kept := self._finished(self.folder, self.receipts, names):
            doomed = []
            for path in set(files_under(self.folder)) - {self.folder / name for name in kept}:
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
        for folder in (*doomed, *self._root.glob("trash-*")):
            shutil.rmtree(folder, ignore_errors=True)
            if folder.exists():
                warnings.warn(f"{folder} is left over and cannot be deleted.", stacklevel=1)

    def _holds_model(self) -> bool:
        return any(is_there(self._target / name) for name in self._destination.switches)

    def _sync(self, *paths: Path) -> None:
        if self._destination.fsync:
            sync(*paths)

    def _switch_folder(self) -> bool:
        """Swap the whole folder in two renames, and return True.

        Return False instead if the swap would change the folder's owner, or if the folder is the
        working folder or holds the stage.
        """
        theirs, ours = self._target.stat(), self.folder.stat()
        with suppress(OSError):  # The working folder may be closed to us.
            if os.path.samestat(theirs, os.stat(".")):
                return False
        if (theirs.st_uid, theirs.st_gid) != (ours.st_uid, ours.st_gid) or self._root.name == STAGE:
            return False
        try:
            shutil.copymode(self._target, self.folder)
            os.rename(self._target, self._old)
        except OSError as error:
            # An overlay cannot rename a folder of its lower layer, and some mounts have no modes.
            if error.errno in _UNSUPPORTED:
                return False
            raise
        self._sync(self._root)
        os.rename(self.folder, self._target)
        return True

    def _switch_files(self, leaving: list[str]) -> None:
        """Move `leaving` out and the new files in, one at a time and in publishing order."""
        publish_order = self._destination.publish_order
        staying = set(self._destination.entries()) - set(leaving)
        if hf_files.INDEX in staying and hf_files.INDEX in self._destination.switches:
            # A stale index would list the new shards while they are still arriving.
            self._keep_original(hf_files.INDEX)
            staying.remove(hf_files.INDEX)
            leaving = [*leaving, hf_files.INDEX]
        originals = {}
        for name in staying.intersection(names_in(self.folder)):
            if filecmp.cmp(self._target / name, self.folder / name, shallow=False):
                (self.folder / name).unlink()
            else:
                # Replaced in one step: the next run may need this very config to start.
                originals[name] = self._keep_original(name)
        arriving = sorted(names_in(self.folder), key=lambda n: (publish_order(n), n in originals))
        steps = [(name, _stamp(self.folder / name), originals.get(name)) for name in arriving]
        self._journal.write_text(json.dumps({"before": names_in(self._target), "arriving": steps}))
        self._old.mkdir()
        self._sync(self._journal, self.folder, self._root)
        for name in sorted(leaving, key=publish_order, reverse=True):
            _move(self._target / name, self._old / name)
        for name in arriving:
            if publish_order(name) > 0:
                self._sync(self._old, self._target)
            os.rename(self.folder / name, self._target / name)

    def _keep_original(self, name: str) -> str:
        """Stage a copy of a file of the destination under a `.orig` name, and return that name."""
        free = self._free_name(name)
        shutil.copyfile(self._target / name, self.folder / free, follow_symlinks=False)
        self._sync(*filter(Path.exists, [self.folder / free]))
        return free

    def _take_back(self, arriving: list[Any]) -> None:
        """Remove the new files that an unfinished switch had already moved in."""
        for name, stamp, original in reversed(arriving):
            there, staged = self._target / Path(name).name, self.folder / Path(name).name
            if os.path.lexists(staged) or _stamp(there) != stamp:
                continue  # The file never arrived, or someone has replaced it since.
            if not original:
                self.folder.mkdir(exist_ok=True)
                os.rename(there, staged)
            elif os.path.lexists(there.with_name(original)):
                os.rename(there.with_name(original), there)

    def _restore_old(self, before: list[str]) -> None:
        """Move the replaced files back, unless other files have taken their place."""
        names = names_in(self._old)
        in_the_way = {*names, *({*self._destination.switches} - {*before})}
        if names and in_the_way.intersection(names_in(self._target)):
            raise UnshardError(
                f"an interrupted run moved the earlier model from {self._destination.path} to "
                f"{self._old}, and other files have taken its place since. Move that folder "
                "elsewhere or delete it, and run again."
            )
        if self._old.exists() and not self._target.exists():
            os.rename(self._old, self._target)
        elif self._old.exists():
            for name in sorted(names, key=self._destination.publish_order):
                os.rename(self._old / name, self._target / name)
            self._old.rmdir()


def _move(source: Path, target: Path) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)  # A folder of an overlay's lower layer.


def sync(*paths: StoragePath) -> None:
    """Wait until the local files and folders are on the disk."""
    for path in paths:
        try:
            fd = os.open(on_disk(path), os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
        except OSError as error:
            # Some file systems cannot sync a folder, and a parent may be closed to us.
            if not (path.is_dir() and error.errno in (errno.EINVAL, *_UNSUPPORTED)):
                raise


def _stamp(path: Path) -> Any:
    """Return the file's size and time, which survive a rename but not a replacement."""
    if not os.path.lexists(path):
        return None
    if path.is_dir() and not path.is_symlink():
        return {name: _stamp(path / name) for name in names_in(path)}
    return [path.lstat().st_size, path.lstat().st_mtime_ns]
