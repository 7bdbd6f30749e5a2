"""Making a folder appear whole or not at all, whatever stops the run.

Files are written to a hidden folder beside the destination, under a lock. A new destination is
then one rename. An existing one changes by several, listed first in a journal so that this run, or
the next one after a crash, can take them back.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.files.disk import names_in
from unshard.converters.writers import hf_files
from unshard.converters.writers.destination import STAGE, Destination
from unshard.converters.writers.executor import writing

# A loader sees a model only once one of these is there, so they come last and go first.
_SWITCHES = hf_files.INDEX, "model.safetensors", "adapter_model.safetensors", "metadata.json"


class Stage:
    def __init__(self, destination: Destination) -> None:
        self.destination, self._target = destination, destination.real
        self._root = _stage_root(self._target)
        self.folder = self._root / "new"
        self._journal = self._root / "journal.json"

    def clear(self) -> None:
        """Takes back an unfinished switch, and deletes all that was staged."""
        moves = []
        with suppress(FileNotFoundError, ValueError):
            moves = [self._places(move) for move in json.loads(self._journal.read_text())]
        if moves and os.path.lexists(moves[-1][0]):
            # Two moves may share a name, so each is taken back only where it has happened.
            for source, to in reversed(moves):
                if os.path.lexists(to) and not os.path.lexists(source):
                    os.rename(to, source)
        self._journal.unlink(missing_ok=True)
        for name in ("new", "old"):
            if (self._root / name).exists():
                shutil.rmtree(self._root / name)

    def _places(self, move: Sequence[str]) -> tuple[Path, Path]:
        roots = {"target": self._target, "new": self.folder, "old": self._root / "old"}
        source, to = (roots[root] / Path(name).name for root, name in (move[:2], move[2:]))
        return source, to

    def commit(self) -> None:
        gone, fsync = self.destination.to_replace(), self.destination.fsync
        if fsync:
            for folder, _, _ in os.walk(self.folder):
                sync(Path(folder))
        if not self._target.exists():
            os.rename(self.folder, self._target)
        else:
            moves = self._moves(gone)
            self._journal.write_text(json.dumps(moves))
            if fsync:
                sync(self._journal, self._root)
            for source, to in map(self._places, moves):
                if fsync and to.name in _SWITCHES:
                    sync(self._target)
                os.rename(source, to)
        if fsync:
            sync(self._target, *self._target.parents[:1])

    def _moves(self, gone: list[str]) -> list[list[str]]:
        present, new = self.destination.entries(), names_in(self.folder)
        here = Path.cwd() if os.path.exists(".") and os.stat(".").st_nlink else None
        swappable = self._root.parent != self._target and here != self._target
        if gone == present != [] and swappable:
            return [["target", "", "old", ""], ["new", "", "target", ""]]
        (self._root / "old").mkdir()
        moves = [
            ["target", name, "old", name] for name in sorted(gone, key=_lateness, reverse=True)
        ]
        for name in present:
            # The folder's own config, and any stale index, stay under another name.
            if name not in gone and (name in new or name == hf_files.INDEX):
                endings = (f".{n}.orig" if n else ".orig" for n in count())
                free = next(name + end for end in endings if name + end not in present)
                same = name in new and _same(self._target / name, self.folder / name)
                moves.append(["target", name, *(("old", name) if same else ("target", free))])
        return moves + [["new", name, "target", name] for name in sorted(new, key=_lateness)]


@contextmanager
def staged(destination: Destination, size: int) -> Iterator[Stage]:
    """An empty stage with room for `size` bytes. Nothing of it outlives the block uncommitted."""
    destination.check_inputs()
    stage = Stage(destination)
    made = [folder for folder in stage.folder.parents if not folder.exists()]
    try:
        with _locked(stage.folder.parent, destination.path):
            try:
                with writing(destination.path):
                    stage.clear()
                    destination.to_replace()
                    stage.folder.mkdir()
                    free = shutil.disk_usage(stage.folder).free
                if free < size:
                    raise UnshardError(
                        f"{destination.path} needs {size:,} bytes, and its disk has {free:,} free. "
                        "Free some space, or write elsewhere."
                    )
                yield stage
            finally:
                with writing(destination.path):
                    stage.clear()
    finally:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _stage_root(target: Path) -> Path:
    """Beside the target, unless renames cannot reach it from there."""
    apart = target.exists() and (os.path.ismount(target) or not os.access(target.parent, os.W_OK))
    return target / STAGE if apart else target.with_name(f".{target.name[:200]}{STAGE}")


def _lateness(name: str) -> int:
    return 2 if name in _SWITCHES else int(name == hf_files.CONFIG)


def _same(a: Path, b: Path) -> bool:
    return a.is_file() and a.stat().st_size == b.stat().st_size and a.read_bytes() == b.read_bytes()


@contextmanager
def _locked(root: Path, shown: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so one that is held means a live run."""
    lock, fd = root / "lock", -1
    busy = f"another run is writing {shown}. Wait for it, or choose another folder."
    with writing(shown):
        if root.is_symlink():
            raise UnshardError(f"{root} is a link, and unshard needs that name. Remove it.")
        while fd < 0:
            left_behind = lock.exists()
            root.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                fd = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            if fd < 0:
                continue
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                held = error.errno in (errno.EAGAIN, errno.EACCES)
                # Some cluster file systems have no locks; there the file itself is the lock.
                if held or left_behind:
                    os.close(fd)
                    raise UnshardError(
                        busy + ("" if held else f" If none is, delete {lock}.")
                    ) from None
            if not lock.exists() or not os.path.samestat(os.fstat(fd), lock.stat()):
                os.close(fd)  # Its last holder deleted it while we were opening it.
                fd = -1
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
        os.close(fd)
        with suppress(OSError):
            root.rmdir()
