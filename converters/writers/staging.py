"""Making a folder appear whole or not at all, whatever stops the run.

Files are written to a hidden folder beside the destination, under a lock, and then switched in.
"""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from unshard.arch import UnshardError
from unshard.converters.writers.destination import STAGE, Destination
from unshard.converters.writers.executor import writing
from unshard.converters.writers.switch import Stage


@contextmanager
def staged(destination: Destination, size: int) -> Iterator[Stage]:
    """An empty stage with room for `size` bytes. Nothing of it outlives the block uncommitted."""
    with writing(destination.path):
        destination.check_inputs()
        root = _stage_root(destination.real)
        stage = Stage(destination, root)
        made = [folder for folder in root.parents if not folder.exists()]
    try:
        with _locked(root, destination.path):
            try:
                with writing(destination.path):
                    stage.clear()
                    destination.to_replace()
                    stage.folder.mkdir()
                    _check_space(stage.folder, size, destination.path)
                yield stage
            finally:
                with writing(destination.path):
                    try:
                        stage.clear()
                    except KeyboardInterrupt:
                        stage.clear()
                        raise
    finally:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


def _check_space(folder: Path, size: int, shown: Path) -> None:
    disk = shutil.disk_usage(folder)
    # Mounted object stores report no size at all.
    if disk.total and disk.free < size:
        raise UnshardError(
            f"{shown} needs {size:,} bytes, and its disk has {disk.free:,} free. "
            "Free some space, or write elsewhere."
        )


def _stage_root(target: Path) -> Path:
    """Beside the target, unless renames cannot reach it from there, or its files would differ."""
    if target.exists() and (
        _is_mount(target)
        or not os.access(target.parent, os.W_OK)
        or _inherited(target) != _inherited(target.parent)
    ):
        return target / STAGE
    name = os.fsencode(target.name)
    return target.with_name(
        f".{target.name if len(name) < 240 else sha256(name).hexdigest()}{STAGE}"
    )


def _inherited(folder: Path) -> tuple[int | None, bytes | None]:
    """What a folder gives to the files that are made in it: a group, and an access list."""
    status, acl = folder.stat(), None
    with suppress(OSError, AttributeError):
        acl = os.getxattr(folder, "system.posix_acl_default")
    return status.st_gid if status.st_mode & stat.S_ISGID else None, acl


def _is_mount(folder: Path) -> bool:
    """`ismount` misses a bind mount, but Linux refuses even to rename nothing out of one."""
    absent = uuid4().hex
    try:
        os.rename(folder / absent, folder.parent / absent)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return os.path.ismount(folder)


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
