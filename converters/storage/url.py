"""A path in an object store, reached through fsspec.

A `Url` is not `os.PathLike`, so it can never be taken for a local path. Its name is plain text:
this module avoids the fsspec calls that expand patterns, and those that could create a bucket.
"""

import errno
import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from pathlib import PurePath, PurePosixPath
from posixpath import normpath
from typing import Any, NamedTuple

from unshard.arch import UnshardError

IN_FLIGHT = 32
"""The most requests that are sent at a time."""
COPY_PATIENCE = 30.0
"""Seconds to wait for a copy that the store has only begun, plus one for every 4 MiB."""
_TAGS = "ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created"
_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
}
"""The extra that installs each protocol's library."""

log = logging.getLogger(__name__)


class Status(NamedTuple):
    """What a store says about an object, under the names of `os.stat_result`."""

    st_mode: int
    st_size: int = 0
    st_ino: int = 0
    """A digest of the object's ETag or generation, or 0 if the store gives neither."""
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0


_FOLDER = Status(stat.S_IFDIR)


@dataclass(frozen=True, order=True, repr=False)
class Url:
    """A file or folder in an object store. It has the methods of `StoragePath`.

    All paths that derive from one `place()` share a cache of listings, which any write through
    them clears. Call `forget` to see what another process has changed.
    """

    root: str
    """The protocol and the bucket, such as `s3://bucket`."""
    key: PurePosixPath
    """The absolute path inside the bucket, without `..`."""
    _listings: dict["Url", dict[str, Status]] = field(default_factory=dict, compare=False)
    _found: dict["Url", Status | None] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return self.root + (str(self.key) if self.key.name else "")

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.root, self.key)

    def joinpath(self, *names: str | PurePath) -> "Url":
        return replace(self, key=PurePosixPath(normpath(self.key.joinpath(*names))))

    def __truediv__(self, name: str | PurePath) -> "Url":
        return self.joinpath(name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.root, *self.key.parts[1:])

    @property
    def parent(self) -> "Url":
        return replace(self, key=self.key.parent)

    @property
    def parents(self) -> tuple["Url", ...]:
        return tuple(replace(self, key=key) for key in self.key.parents)

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Url":
        return replace(self, key=self.key.with_suffix(suffix))

    def is_relative_to(self, other: object) -> bool:
        return other in (self, *self.parents)

    def relative_to(self, other: "Url") -> PurePosixPath:
        return self.key.relative_to(other.key)

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return bool(self._mode())

    def is_dir(self) -> bool:
        return self._mode() == stat.S_IFDIR

    def is_file(self) -> bool:
        return self._mode() == stat.S_IFREG

    def _mode(self) -> int:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return 0
        except OSError as error:
            raise UnshardError(f"{self}: cannot be reached ({error.strerror}).") from None

    def stat(self) -> Status:
        if (status := self._status()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return status

    lstat = stat

    def _status(self) -> Status | None:
        for folder, name in zip(self.parents, reversed(self.key.parts)):
            listed = self._listings.get(folder)
            if listed is not None and (name not in listed or folder == self.parent):
                return listed.get(name)
        with suppress(KeyError):
            return self._found[self]
        status = None
        with suppress(FileNotFoundError), self.store() as (store, path):
            status = _status_of(store.info(path))
        if status and status != _FOLDER and not status.st_size and self.listing():
            status = _FOLDER
        self._found[self] = status
        return status

    def listing(self) -> dict[str, Status]:
        """Return the folder's entries, without the empty objects that mark it as a folder."""
        if (listed := self._listings.get(self)) is None:
            listed = {}
            with suppress(FileNotFoundError, NotADirectoryError), self.store() as (store, path):
                for info in store.ls(path, detail=True):
                    whole = info["name"].rstrip("/")
                    name = whole.rpartition("/")[2]
                    own = whole.strip("/") == path.strip("/") or name.endswith("_$folder$")
                    if not own and name not in ("", ".", "..") and listed.get(name) != _FOLDER:
                        listed[name] = _status_of(info)
            self._listings[self] = listed
        return listed

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.listing())

    def forget(self) -> None:
        """Clear the cache, so that the next question goes to the store."""
        self._listings.clear()
        self._found.clear()

    def read_range(self, start: int, size: int) -> bytes:
        """Return `size` bytes from `start`, or fewer where the file ends."""
        with self.store() as (store, path):
            return bytes(store.cat_file(path, start=start, end=start + size)) if size else b""

    def read_bytes(self) -> bytes:
        with self.store() as (store, path):
            return bytes(store.cat_file(path))

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def write_bytes(self, data: bytes) -> None:
        with self.changing() as (store, path):
            store.pipe_file(path, data)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def create(self, data: bytes) -> None:
        """Write the file only if it does not exist, and otherwise raise `OSError`."""
        with self.changing() as (store, path):
            store.pipe_file(path, data, mode="create")

    def copy_from(self, source: "Url", size: int) -> None:
        """Have the store copy a file of `size` bytes, and wait until the copy is whole.

        Azure may answer while its copy is still pending. The new file is empty until the copy
        ends, and stays empty if the copy fails.
        """
        with source.store() as (_, origin), self.changing() as (store, path):
            store.cp_file(origin, path)
            deadline, pause = time.monotonic() + COPY_PATIENCE + (size >> 22), 0.05
            while _size_in(store, path) != size:
                if time.monotonic() > deadline or _size_in(store, origin) != size:
                    raise OSError(errno.EIO, f"the store did not finish copying {self.name}")
                time.sleep(pause)
                pause = min(2 * pause, 2.0)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self.store() as (store, path):
            store.rm_file(path)
        self.forget()

    def rmdir(self) -> None:
        if _has_folders(self.root):
            with self.store() as (store, path):
                store.rmdir(path)
        self.forget()

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing, since a store makes a folder together with its first file."""

    @contextmanager
    def changing(self) -> Iterator[tuple[Any, str]]:
        """Yield what `store` does, for a write. The cache is cleared afterwards."""
        with self.store() as (store, path):
            if _has_folders(self.root):
                store.makedirs(path.rpartition("/")[0], exist_ok=True)
            try:
                yield store, path
            finally:
                self.forget()

    @contextmanager
    def store(self) -> Iterator[tuple[Any, str]]:
        """Yield the fsspec file system and this path in it. Any failure becomes an `OSError`."""
        store, base = _connect(self.root, os.getpid())
        with as_os_errors():
            yield store, (base + str(self.key)).rstrip("/") or "/"


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn any error of a store's library into an `OSError` with a message of one line."""
    try:
        yield
    except Exception as error:  # Each store's library has errors of its own.
        code = errno.ENOENT if isinstance(error, FileNotFoundError) else getattr(error, "errno", 0)
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OSError(code, " ".join(str(text).split()).rstrip(".")) from error


@cache
def _connect(root: str, pid: int) -> tuple[Any, str]:
    """Return a bucket's fsspec file system, and the bucket's path in it.

    `pid` is part of the cache's key, since a forked process cannot use its parent's connections.
    """
    protocol = root.partition(":")[0]
    extra = _EXTRAS.get(protocol)
    try:
        from fsspec.config import conf
        from fsspec.core import url_to_fs

        options: dict[str, Any] = {"skip_instance_cache": True}
        if extra == "s3":
            own = conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * IN_FLIGHT, **own}
            options["fixed_upload_size"] = True  # Cloudflare R2 refuses parts of unequal size.
        store, base = url_to_fs(root, **options)
    except ImportError as error:
        install = f"Run `pip install 'unshard[{extra}]'`." if extra else f"It needs fsspec: {error}"
        raise UnshardError(f"{root} is a URL, and its library is missing. {install}") from None
    except Exception as error:
        raise UnshardError(f"{root} is a URL that cannot be opened ({error}).") from None
    # A library's own cache would hide what other runs publish, and adlfs's even hides our copies.
    # The keyword of the same name would not do, since some libraries pass it to their client.
    with suppress(AttributeError):
        store.dircache.use_listings_cache = False
    log.debug("Opened %s with %s", root, type(store).__name__)
    return store, base.rstrip("/")


def _size_in(store: Any, path: str) -> int | None:
    """Return a file's size as the store sees it now, or None if there is no such file."""
    with suppress(FileNotFoundError):
        return int(store.info(path)["size"] or 0)
    return None


def _has_folders(root: str) -> bool:
    """Return whether the store has real folders, as HDFS has and a bucket has not."""
    return bool(_connect(root, os.getpid())[0].root_marker)


def _status_of(info: dict[str, Any]) -> Status:
    if info["type"] == "directory" or info["name"].endswith("/"):
        return _FOLDER
    tag = next((str(info[name]).strip('"') for name in _TAGS if info.get(name)), None)
    number = int(sha256(tag.encode()).hexdigest()[:32], 16) if tag else 0
    return Status(stat.S_IFREG, int(info["size"] or 0), number)
