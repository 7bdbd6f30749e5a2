"""Whole tensors from one state dict a rank, each of which says where its shards belong.

A large run has millions of shards, and only a few kinds: a rank's records for tensors of one shape
differ in nothing but their storage. So each kind is read once in a file, and joined once in a run.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.arch.namings.transformers import STATISTICS
from unshard.converters.files import pickles
from unshard.converters.files.ahead import read_ahead
from unshard.converters.files.archive import Archive
from unshard.converters.files.gc_pause import gc_paused
from unshard.converters.files.pickles import Memo, Record, fields_of
from unshard.converters.files.stencils import Match, Read, Repeat, Stencil, filled
from unshard.converters.files.torch_file import TorchFile, read_archive, unwrapped, well_formed
from unshard.converters.findings import about
from unshard.converters.sources.catalogue import Catalogue, Replica
from unshard.converters.sources.dtensor import local_parts, mesh_size
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, overlay
from unshard.converters.tensors.shards import Pattern, Shards

_MOST_JOINS = 256
_NOWHERE = 0, 0, 0


class _Twin(NamedTuple):
    """A DTensor whose record equals `like`, but for the key of its storage."""

    like: Record
    storage: Any


def _twins(stencil: Stencil, memo: Memo) -> Read:
    _, subclass, _, state = stencil.values[0].args
    if subclass.name != "DTensor":
        raise ValueError
    storage = unwrapped(fields_of(state)["_local_tensor"])[1][0].args[2] - 1
    first: dict[tuple[bytes, ...], Record] = {}

    def read(found: Match) -> _Twin:
        blanks = found.groups()
        kind = blanks[:storage] + blanks[storage + 1 :]
        if (like := first.get(kind)) is None:
            size = len(memo)
            like = first[kind] = pickles.evaluate(found[0], memo)
            del memo[size:]
        key = blanks[storage]
        return _Twin(
            like, key[5:].decode(errors="replace") if key[0] == 0x58 else filled(key, memo)
        )

    return read


_DTENSORS = {"_rebuild_from_type_v2": Repeat("REDUCE", _twins, deepest=1)}


@dataclass(slots=True)
class _Parts:
    """What the ranks hold of one tensor. Each part is `like` another, with a storage of its own."""

    like: list[LazyTensor] = field(default_factory=list)
    starts: "array[int]" = field(default_factory=lambda: array("Q"))
    crcs: "array[int]" = field(default_factory=lambda: array("I"))
    unshown: bool = False
    """Its mesh lacks some of the ranks, and nothing says that those hold copies."""

    def add(self, like: LazyTensor, start: int, crc: int) -> None:
        self.like.append(like)
        self.starts.append(start)
        self.crcs.append(crc)

    def cropped(self, index: int, box: Box) -> LazyTensor:
        part = self.like[index].crop(box)
        ((box, blob, offset, strides),) = part.pieces
        assert isinstance(blob, Blob)
        own = Blob(blob.path, self.starts[index], blob.size, self.crcs[index])
        return LazyTensor.view(own, part.shape, part.dtype, offset, strides)


class _Join(NamedTuple):
    """How parts make a whole. The numbers count the parts."""

    kept: list[int]
    pattern: Pattern | None
    copies: dict[int, list[int]]


def read_ranks(paths: Sequence[Path]) -> Catalogue:
    catalogue = Catalogue(naming="hf", layout={"world": len(paths)})
    held: dict[str, _Parts] = defaultdict(_Parts)
    with gc_paused():
        for path, fetch in read_ahead(read_archive, paths):
            with catalogue.problems.noted():
                archive = fetch()
                with about(path), well_formed("state dict"):
                    _read_rank(archive, len(paths), held)
        catalogue.problems.refuse()
        joins: dict[tuple[int, ...], _Join] = {}
        for name, parts in held.items():
            with catalogue.problems.noted(name):
                if (kind := tuple(map(id, parts.like))) not in joins:
                    joins = joins if len(joins) < _MOST_JOINS else {}
                    joins[kind] = _join(parts.like)
                catalogue.tensors[name] = _whole(parts, joins[kind])
                catalogue.replicas += _replicas(name, parts, joins[kind])
    return catalogue


def _read_rank(archive: Archive, world: int, held: dict[str, _Parts]) -> None:
    file = TorchFile(archive, _DTENSORS)
    known: dict[Record, tuple[list[LazyTensor], int]] = {}
    for name, value in file.root.items():
        if name.endswith("_extra_state"):
            continue
        parts = held[name]
        with about(name):
            if type(value) is not _Twin:
                for part in local_parts(file, value):
                    blob = _blob(part)
                    parts.add(part, blob.start, blob.crc)
            else:
                value, storage = value
                if value not in known:
                    found = local_parts(file, value)
                    known[value] = found, sum(_blob(part).size for part in found)
                found, wanted = known[value]
                for part in found:
                    start, size, crc = (
                        archive.locate(b"data/" + storage.encode()) if wanted else _NOWHERE
                    )
                    if size != wanted:
                        raise UnshardError("its storage has another size. Copy the file again.")
                    parts.add(part, start, crc)
            if len(parts.like) == 1 and mesh_size(value) not in (None, world):
                parts.unshown = True


def _blob(part: LazyTensor) -> Blob:
    store = part.pieces[0].store if part.pieces else None
    return store if isinstance(store, Blob) else Blob("", 0, 0)


def _join(parts: list[LazyTensor]) -> _Join:
    if not parts:
        raise UnshardError("no rank holds any of it. Use another save.")
    holders: dict[Box | None, list[int]] = defaultdict(list)
    for index, part in enumerate(parts):
        holders[part.pieces[0].box if part.pieces else None].append(index)
    whole = overlay([parts[first] for first, *_ in holders.values()])
    if fault := tiling_fault(whole):
        raise UnshardError(f"{fault}. A rank's file is a copy of another's, or from another save.")
    holders.pop(None, None)
    return _Join(
        kept=[first for first, *_ in holders.values()],
        pattern=Pattern.of(whole.pieces) if whole.pieces else None,
        copies={first: others for first, *others in holders.values() if others},
    )


def _whole(parts: _Parts, join: _Join) -> LazyTensor:
    starts, crcs = parts.starts, parts.crcs
    if len(join.kept) < len(starts):
        starts, crcs = (array(a.typecode, [a[at] for at in join.kept]) for a in (starts, crcs))
    first = parts.like[0]
    return LazyTensor(
        first.shape, first.dtype, Shards(join.pattern, starts, crcs) if join.pattern else ()
    )


def _replicas(name: str, parts: _Parts, join: _Join) -> list[Replica]:
    statistic, found = name.rpartition(".")[2] in STATISTICS, list[Replica]()
    for first, others in join.copies.items():
        part = parts.like[first]
        box = part.pieces[0].box
        # A whole parameter may be one rank's share of something that was cut by hand.
        inferred = (parts.unshown or box == tuple(map(range, part.shape))) and not statistic
        kept = parts.cropped(first, box)
        found += (Replica(name, kept, parts.cropped(at, box), inferred, statistic) for at in others)
    return found
