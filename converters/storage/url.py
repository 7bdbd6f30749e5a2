"""A file or folder in an object store, with the methods of `pathlib.Path` that readers use.

It is no `os.PathLike`, so that it can never be taken for a local path. Its name is plain text:
only those calls of fsspec are used that expand no pattern, and none that could make a bucket.
"""

import errno
import os
import stat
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
"""Requests at a time."""
_TAGS = "ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class Status(NamedTuple):
    st_mode: int
    st_size: int = 0
    st_ino: int = 0
    """Changes whenever the object is written; 0 if the store does not tell."""
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0


_FOLDER = Status(stat.S_IFDIR)


@dataclass(frozen=True, order=True, repr=False)
class Url:
    root: str
    """Such as `s3://bucket`."""
    key: PurePosixPath
    """Absolute, and without `..`."""
    # All paths that derive from one `place()` share what they have learnt.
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
        """What the folder holds. Consoles and mounts add empty objects that stand for folders."""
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
        """The store is asked anew from here on."""
        self._listings.clear()
        self._found.clear()

    def read_range(self, start: int, size: int) -> bytes:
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

    def copy_from(self, source: "Url") -> None:
        """Within one store, which moves the bytes itself."""
        with source.store() as (_, origin), self.changing() as (store, path):
            store.cp_file(origin, path)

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
        """A folder comes with its first file."""

    @contextmanager
    def changing(self) -> Iterator[tuple[Any, str]]:
        with self.store() as (store, path):
            if _has_folders(self.root):
                store.makedirs(path.rpartition("/")[0], exist_ok=True)
            try:
                yield store, path
            finally:
                self.forget()

    @contextmanager
    def store(self) -> Iterator[tuple[Any, str]]:
        """The fsspec file system, and this path in it. Its failures leave as `OSError`."""
        store, base = _connect(self.root, os.getpid())
        with as_os_errors():
            yield store, (base + str(self.key)).rstrip("/") or "/"


@contextmanager
def as_os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each store's library has errors of its own.
        code = errno.ENOENT if isinstance(error, FileNotFoundError) else getattr(error, "errno", 0)
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OSError(code, " ".join(str(text).split()).rstrip(".")) from error


@cache
def _connect(root: str, pid: int) -> tuple[Any, str]:
    """A forked process cannot use its parent's connections."""
    protocol = root.partition(":")[0]
    extra = _EXTRAS.get(protocol)
    try:
        from fsspec.config import conf
        from fsspec.core import url_to_fs

        options: dict[str, Any] = {"use_listings_cache": False}
        if extra == "s3":
            own = conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * IN_FLIGHT, **own}
        store, base = url_to_fs(root, **(options if extra else {}))
    except ImportError as error:
        install = f"Run `pip install 'unshard[{extra}]'`." if extra else f"It needs fsspec: {error}"
        raise UnshardError(f"{root} is a URL, and its library is missing. {install}") from None
    except Exception as error:
        raise UnshardError(f"{root} is a URL that cannot be opened ({error}).") from None
    return store, base.rstrip("/")


def _has_folders(root: str) -> bool:
    """Such as HDFS. The stores that name a bucket first have no root folder, and need none."""
    return bool(_connect(root, os.getpid())[0].root_marker)


def _status_of(info: dict[str, Any]) -> Status:
    if info["type"] == "directory" or info["name"].endswith("/"):
        return _FOLDER
    tag = next((str(info[name]).strip('"') for name in _TAGS if info.get(name)), None)
    number = int(sha256(tag.encode()).hexdigest()[:32], 16) if tag else 0
    return Status(stat.S_IFREG, int(info["size"] or 0), number)
