"""Record which files are finished and what they were made from, so that `--resume` keeps them."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Version, as_url, place, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.ranges import at_once
from unshard.converters.tensors.computed import Computed
from unshard.converters.tensors.lazy import Blob, LazyTensor
from unshard.converters.writers.output_files import OutputFile


@dataclass(frozen=True)
class Receipts:
    """A folder with one receipt for each finished file.

    The receipts are separate files because several machines may be writing at once.
    """

    folder: StoragePath

    def give(self, folder: StoragePath, name: str, recipe: str, synced: bool) -> None:
        """Record that `folder / name` is finished. `recipe` is the file's `PlanDigest`."""
        status = place(folder / name).stat()
        receipt = {
            "recipe": recipe,
            "file": [status.st_ino, status.st_size, status.st_mtime_ns],
            # After a reboot, a file that was never synced may be damaged and yet of full size.
            "boot": "any" if synced or as_url(folder) else _boot(),
        }
        self.folder.mkdir(exist_ok=True)
        self.path(name).write_text(json.dumps(receipt))

    def recipe(self, name: str) -> str | None:
        """Return the digest that the file was made from, or None if it has no receipt."""
        return self._read(name).get("recipe")

    def intact(self, folder: StoragePath, names: Collection[str]) -> set[str]:
        """Return the files among `names` that have not changed since they were finished."""
        found = versions(folder / name for name in names) if names_in(self.folder) else {}
        there = [name for name in names if folder / name in found]
        return {
            name
            for name, receipt in zip(there, at_once(self._read, there))
            if receipt.get("file") == list(found[folder / name])
            and receipt.get("boot") in ("any", _boot() or "any")
        }

    def withdraw(self, name: str) -> None:
        """Delete the receipt of a file that is about to be written again."""
        self.path(name).unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any]:
        with suppress(UnshardError):
            return read_json(self.path(name))
        return {}

    def path(self, name: str) -> StoragePath:
        """Return the path of a file's receipt."""
        return self.folder / f"{name.replace('/', '+')}.json"


class PlanDigest:
    """A digest of all that decides a file's bytes: the code, the plan, and the sources' versions.

    The options count through the plan. Headers alone would not do: all steps of a run share them.
    """

    def __init__(self, sources: Mapping[StoragePath, Version]) -> None:
        self._sources = {str(path): repr(found) for path, found in sources.items() if found.number}
        self._operations: dict[int, str] = {}
        self._code = version("unshard")

    def of(self, shard: OutputFile) -> str:
        """Empty if nothing tells whether one of its sources was rewritten."""
        digest = sha256(self._code.encode() + shard.header)
        try:
            for _, tensor in shard.tensors:
                digest.update(self._described(tensor).encode())
        except KeyError:
            return ""
        return digest.hexdigest()

    def _described(self, value: object) -> str:
        if isinstance(value, LazyTensor):
            pieces = [(p.box, self._described(p.store), p.offset, p.strides) for p in value.pieces]
            return repr((value.shape, value.dtype.name, pieces))
        if isinstance(value, Blob):
            return f"{self._sources[value.path]} {value.start} {value.crc}"
        if isinstance(value, Computed):
            if id(value) not in self._operations:
                fields = [getattr(value, name) for name in value.__dataclass_fields__]
                text = f"{type(value)} {self._described(fields)}"
                self._operations[id(value)] = sha256(text.encode()).hexdigest()
            return self._operations[id(value)]
        if isinstance(value, RoundingErrors):
            return ""  # It only counts, and its text would hold its address.
        if isinstance(value, list | tuple):
            return repr([self._described(item) for item in value])
        if hasattr(value, "__dataclass_fields__"):
            return f"{type(value)} {self._described(list(vars(value).values()))}"
        return repr(value)


@cache
def _boot() -> str | None:
    """Return an identifier that changes each time this machine starts."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None
