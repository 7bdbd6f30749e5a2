"""A stage on a file system: a hidden folder beside the destination, under a lock."""

import errno
import fcntl
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from unshard.arch import UnshardError
from unshard.converters.storage.paths import files_under, on_disk
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish.destination import STAGE, Destination
from unshard.converters.writers.publish.switch import SwitchedStage

log = logging.getLogger(__name__)


class DiskStage(SwitchedStage):
    """The place, the lock and the free space of a local stage. Its base class does the switch."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(
            destination, _stage_root(on_disk(destination.real), destination.stage_suffix)
        )

    def prepare(self, size: int) -> None:
        self._destination.to_replace()
        log.debug("Staging %s in %s", self._target, self.folder)
        if self._target.exists() and self._root.parent != self._target:
            # The destination may be closed to other users, and its parent open to them.
            with suppress(OSError):  # Some mounts have no modes.
                self._root.chmod(self._root.stat().st_mode & ~0o077)
        self.folder.mkdir(exist_ok=True)
        size -= sum(path.stat().st_size for path in files_under(self.folder))
        disk = shutil.disk_usage(self.folder)
        # Mounted object stores report no size at all.
        if disk.total and disk.free < size:
            raise UnshardError(
                f"{self._destination.path} needs {size:,} bytes, and its disk has {disk.free:,} "
                "free. Free some space, or write elsewhere."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold a `flock`. The system releases it when a process dies, so its holder is alive."""
        root, lock, fd = self._root, self._root / "lock", -1
        with writing(self._destination.path):
            if root.is_symlink():
                raise UnshardError(f"{root} is a link, and unshard needs that name. Remove it.")
            while fd < 0:
                left_behind = lock.exists()
                # Another run that is just ending may delete the folder at any moment.
                with suppress(FileNotFoundError, FileExistsError):
                    root.mkdir(parents=True)
                with suppress(FileNotFoundError):
                    fd = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
                if fd < 0:
                    continue
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    held = error.errno in (errno.EAGAIN, errno.EACCES)
                    # Some cluster file systems have no locks; there the file itself is the lock.
                    if held or (left_behind and self._destination.needs_lock):
                        os.close(fd)
                        raise self._busy("" if held else f" If none is, delete {lock}.") from None
                if not _is_at(fd, lock):
                    os.close(fd)  # Its last holder deleted it while we were opening it.
                    fd = -1
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
            os.close(fd)
            with suppress(OSError):
                for folder in (root, *self._parents):
                    folder.rmdir()


def _is_at(fd: int, path: Path) -> bool:
    """Return whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False


def _stage_root(target: Path, suffix: str) -> Path:
    """Return the stage's folder, which is beside the target if possible and otherwise inside it.

    Staging beside the target fails if a rename cannot cross over, and is wrong if the files would
    get another group or access list there.
    """
    # Another run's switch can move the target away at any moment, if that run stages beside it.
    with suppress(FileNotFoundError):
        if target.exists() and (
            _is_mount(target)
            or not os.access(target.parent, os.W_OK)
            or _sharing(target) != _sharing(target.parent)
        ):
            return target / STAGE
    name = os.fsencode(target.name)
    return target.with_name(
        f".{target.name if len(name) < 240 else sha256(name).hexdigest()}{suffix}"
    )


def _sharing(folder: Path) -> list[int | bytes]:
    """Return the group that the folder gives to new files, if any, and its access lists."""
    status = folder.stat()
    found: list[int | bytes] = [status.st_gid] if status.st_mode & stat.S_ISGID else []
    for kind in ("default", "access"):
        with suppress(OSError, AttributeError):
            found.append(os.getxattr(folder, f"system.posix_acl_{kind}"))
    return found


def _is_mount(folder: Path) -> bool:
    """Return whether the folder is a mount point.

    `os.path.ismount` misses bind mounts. A rename out of one fails with EXDEV, even for a file
    that does not exist.
    """
    absent = uuid4().hex
    try:
        os.rename(folder / absent, folder.parent / absent)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return os.path.ismount(folder)
