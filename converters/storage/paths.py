"""What a user's name for a file or folder stands for: a local path, or a URL that acts like one."""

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
    """Nothing is known of a URL yet, even if it was given as one that has been used."""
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
    """`os.fspath`, for URLs too."""
    return os.fspath(location) if isinstance(location, os.PathLike) else str(location)


def as_url(path: object) -> Url | None:
    """`None` for a local path. Text is taken as a `Blob` has it."""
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
    """The reverse of `str(path)`, which is how a `Blob` names its file."""
    return place(text) if "://" in text else Path(text)


def absolute(path: StoragePath) -> StoragePath:
    """Without `..`, and with its links left as they are."""
    return path if as_url(path) else Path(os.path.abspath(on_disk(path)))


def real(path: StoragePath) -> StoragePath:
    """With its links followed. Unlike `resolve`, this bears a link that leads to itself."""
    return path if as_url(path) else Path(os.path.realpath(on_disk(path)))


def is_folder(path: StoragePath) -> bool:
    """Unlike `is_dir`, this is false for a local folder that is closed to us."""
    return path.is_dir() if as_url(path) else os.path.isdir(on_disk(path))


def is_there(path: StoragePath) -> bool:
    """Even a link that leads nowhere is."""
    return path.exists() if as_url(path) else os.path.lexists(on_disk(path))


def forget(path: StoragePath) -> None:
    """Call this before looking again at a place that another process may have changed."""
    if url := as_url(path):
        url.forget()


def files_under(folder: StoragePath) -> Iterator[StoragePath]:
    """At any depth. Links to folders are not followed."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        yield from files_under(path) if path.is_dir() and not path.is_symlink() else [path]


class Version(NamedTuple):
    """What tells a file from another that took its name."""

    number: int
    size: int
    modified: int


def versions(paths: Iterable[StoragePath], strict: bool = False) -> dict[StoragePath, Version]:
    """Of those that exist, as they are now. A store is asked once for each folder.

    A `strict` one notices a rewrite that restored the file's time, but also a mere `chmod`.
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
