"""Turn a user's name for a file or folder into a `Path` or a `Url`, and work with either."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.storage.protocol import FileStatus, StoragePath
from unshard.converters.storage.url import Status, Url

Location = str | os.PathLike[str] | StoragePath
_URL = re.compile(r"((?:[\w+.-]+::)*[a-zA-Z][\w+.-]+://[^/]*)(.*)", re.DOTALL)
_LOCAL = "file://", "local://"
# pathlib turns `s3://bucket` into `s3:/bucket`.
_FOLDED = re.compile(r"[a-zA-Z][\w+.-]+:/")


def place(location: Location) -> StoragePath:
    """Return the local path or the URL that a name stands for, with `~` expanded.

    A URL starts with an empty cache of listings, even if `location` is a `Url` that has one.
    """
    text = text_of(location)
    if url := _URL.fullmatch(text):
        if not url[1].startswith(_LOCAL):
            return Url(url[1], PurePosixPath("/")) / url[2].lstrip("/")
        text = text.partition("://")[2]
    elif _FOLDED.match(text) and not os.path.exists(text.partition("/")[0]):
        raise UnshardError(
            f"{text} looks like a URL that has lost a slash, as it does in a pathlib.Path. Give "
            f"the text {text.replace(':/', '://', 1)}, or ./{text} for a local folder."
        )
    return Path(os.path.expanduser(text))


def text_of(location: Location) -> str:
    """Return a location as text. Unlike `os.fspath`, this takes URLs too."""
    return os.fspath(location) if isinstance(location, os.PathLike) else str(location)


def as_url(path: object) -> Url | None:
    """Return a path, or the text of one, as a `Url`. Return None if it is local."""
    if isinstance(path, str) and "://" in path:
        path = place(path)
    return path if isinstance(path, Url) else None


def on_disk(path: StoragePath) -> Path:
    """Return a path that is known to be local, as the type that the operating system takes."""
    assert isinstance(path, Path), f"{path} is not a local path"
    return path


def same_place(a: StoragePath, b: StoragePath) -> bool:
    """Return whether two existing paths lead to one file or folder."""
    return a == b if as_url(a) or as_url(b) else on_disk(a).samefile(on_disk(b))


def path_of(text: str) -> StoragePath:
    """Return the path whose `str()` is `text`, which is how a `Blob` names its file."""
    return place(text) if "://" in text else Path(text)


def absolute(path: StoragePath) -> StoragePath:
    """Return the absolute path, without `..` and without following links."""
    return path if as_url(path) else Path(os.path.abspath(on_disk(path)))


def real(path: StoragePath) -> StoragePath:
    """Return the path with its links followed. Unlike `resolve`, this survives a loop of links."""
    return path if as_url(path) else Path(os.path.realpath(on_disk(path)))


def is_folder(path: StoragePath) -> bool:
    """Return whether the path is a folder. Unlike `is_dir`, this survives a lack of permission."""
    return path.is_dir() if as_url(path) else os.path.isdir(on_disk(path))


def is_there(path: StoragePath) -> bool:
    """Return whether the name is taken, even by a link that leads nowhere."""
    return path.exists() if as_url(path) else os.path.lexists(on_disk(path))


def forget(path: StoragePath) -> None:
    """Clear a URL's cached listings, in order to see what another process has changed."""
    if url := as_url(path):
        url.forget()


def files_under(folder: StoragePath) -> Iterator[StoragePath]:
    """Yield the files in a folder at any depth, without following links to folders."""
    if not folder.is_dir():
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from files_under(path)
        else:
            yield path


class Version(NamedTuple):
    """The facts that change when a file is rewritten or replaced."""

    number: int
    """The inode's number, or a digest of the object's ETag."""
    size: int
    modified: int


def versions(paths: Iterable[StoragePath], strict: bool = False) -> dict[StoragePath, Version]:
    """Return the current version of each path that exists. A store is asked once for each folder.

    A `strict` version also changes after a rewrite that restored the file's time, or a `chmod`.
    """
    found, listings = {}, {}
    for path in paths:
        status: FileStatus | None = None
        if url := as_url(path):
            if url.parent not in listings:
                listings[url.parent] = _listing(url.parent)
            status = listings[url.parent].get(url.name)
        else:
            with suppress(OSError):
                status = path.stat()
        if status:
            time = status.st_mtime_ns + (status.st_ctime_ns << 64 if strict else 0)
            found[path] = Version(status.st_ino, status.st_size, time)
    return found


def _listing(folder: Url) -> dict[str, Status]:
    try:
        return Url(folder.root, folder.key).listing()
    except OSError as error:
        raise UnshardError(f"{folder}: cannot be listed ({error.strerror}).") from None
