"""Open and read input files, with limits on their size and errors that name them."""

import json
import os
import stat
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.findings import about
from unshard.converters.gc_pause import gc_paused
from unshard.converters.storage.paths import as_url, on_disk
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.ranges import (
    SLOW,
    SLOW_GAP,
    Handle,
    Range,
    at_once,
    merged,
    read_some,
)
from unshard.converters.storage.url import Url

MOST_TEXT_BYTES = 100 << 20
MOST_JSON_ITEMS = 3_000_000
"""Large tokenizers and indexes come near this."""
MOST_SETTINGS_ITEMS = 400_000
"""The limit for JSON that is copied, compared and written again, such as a config."""
MOST_JSON_NESTING = 100
_PAGE = 4096
_LFS = b"version https://git-lfs"


@contextmanager
def opened(path: StoragePath | str) -> Iterator[tuple[Handle, int]]:
    """Yield an open regular file and its size. Any refusal inside the block names the file."""
    with about(path):
        try:
            url = as_url(path)
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            fd = url or os.open(str(path), os.O_RDONLY | os.O_NONBLOCK)
            status = fd.stat() if isinstance(fd, Url) else os.fstat(fd)
        except FileNotFoundError:
            raise UnshardError("the file is missing. Copy the whole checkpoint again.") from None
        except UnshardError:
            raise
        except (OSError, ValueError) as error:
            raise UnshardError(f"cannot be opened ({reason(error)}).") from None
        try:
            if not stat.S_ISREG(status.st_mode):
                raise UnshardError("this is not a regular file.")
            if len(_LFS) <= status.st_size < 1024 and read_some(fd, 0, len(_LFS)) == _LFS:
                raise UnshardError("this is a Git LFS pointer, not the file. Run `git lfs pull`.")
            yield fd, status.st_size
        except OSError as error:
            raise UnshardError(f"cannot be read ({reason(error)}).") from None
        finally:
            if isinstance(fd, int):
                os.close(fd)


def reason(error: Exception) -> str:
    """Return an error's message without its number and its path."""
    return getattr(error, "strerror", None) or str(error)


def read_at(fd: Handle, start: int, size: int) -> bytes:
    """Return exactly `size` bytes from `start`, or refuse the file as truncated."""
    if len(data := read_some(fd, start, size)) != size:
        raise UnshardError("the file is truncated. Copy it again, or use another save.")
    return data


def read_ranges(fd: Handle, ranges: Sequence[Range]) -> list[bytes]:
    """Return the bytes of many small ranges. After two slow reads, the rest are read at once."""
    spans = list(merged(ranges, _PAGE if isinstance(fd, int) else SLOW_GAP))
    parts: list[bytes] = []
    slow = 0 if isinstance(fd, int) else 2
    while slow < 2 and len(parts) < len(spans):
        began = time.perf_counter()
        parts.append(read_at(fd, *spans[len(parts)]))
        if time.perf_counter() - began > SLOW:
            slow += 1
    parts += at_once(lambda span: read_at(fd, *span), spans[len(parts) :])
    starts, found = [start for start, _ in spans], []
    for start, size in ranges:
        index = bisect_right(starts, start) - 1
        found.append(parts[index][start - starts[index] : start - starts[index] + size])
    return found


def read_bytes(path: StoragePath, most: int = MOST_TEXT_BYTES) -> bytes:
    """Return a small file's bytes. The JSON and YAML libraries work out the encoding."""
    with opened(path) as (fd, size):
        if size > most:
            raise UnshardError(f"it has {size:,} bytes; the limit for such a file is {most:,}.")
        return read_at(fd, 0, size)


@gc_paused()
def parse_json(text: str | bytes, most: int = MOST_JSON_ITEMS) -> dict[str, Any]:
    """Parse a JSON object of at most `most` items. Items are counted by its punctuation."""
    data = text.encode() if isinstance(text, str) else text
    if sum(map(data.count, b",:[{")) > most:
        raise UnshardError(f"it holds over {most:,} items, the limit for such a file.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnshardError(f"this is not valid JSON ({error}). Repair or replace it.") from None
    if not isinstance(value, dict):
        raise UnshardError("this is not a JSON object. Repair or replace it.")
    # What parses may still be too deep to copy, compare or print.
    level: list[Any] = [value]
    for _ in range(MOST_JSON_NESTING):
        items = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = [item for item in items if type(item) in (dict, list)]
    if level:
        raise UnshardError(f"it nests deeper than {MOST_JSON_NESTING} levels, the limit.")
    return value


def read_json(path: StoragePath, most: int = MOST_JSON_ITEMS) -> dict[str, Any]:
    """Return the JSON object in a file, and refuse anything else."""
    text = read_bytes(path)
    with about(path):
        return parse_json(text, most)


def inside(folder: StoragePath, name: object) -> StoragePath:
    """Return the file that a checkpoint's metadata names, and refuse one outside `folder`."""
    usable = isinstance(name, str) and "\0" not in name and len(name) < 256
    parts = PurePosixPath(str(name)).parts if usable else ()
    path = folder.joinpath(*parts)
    # The file itself may be a link, as in Hugging Face's cache; a folder on the way may not.
    on_the_way = () if as_url(folder) else path.parents[: max(len(parts) - 1, 0)]
    linked = any(os.path.islink(str(step)) for step in on_the_way)
    if not parts or parts[0].startswith("/") or ".." in parts or linked:
        shown = repr(name[:200]) if isinstance(name, str) else "a file name"
        raise UnshardError(f"{shown} points outside the checkpoint, so it is not read.")
    return path


def names_in(folder: StoragePath) -> list[str]:
    """Return a folder's sorted entries, or an empty list if there is no such folder."""
    try:
        return sorted(url.listing() if (url := as_url(folder)) else os.listdir(on_disk(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UnshardError(f"{folder}: cannot be listed ({reason(error)}).") from None
