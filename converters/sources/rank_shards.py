"""Join one state dict for each rank into whole tensors, where each shard records its own place.

A large run has millions of shards, but only a few kinds of shard. Each kind is placed once for each
file, and joined once for the whole run.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.names.transformers import STATISTICS
from unshard.converters.files.dtensor import local_parts, mesh_size
from unshard.converters.files.fast.rank_templates import Entries, StateDicts, storage_of
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import TorchFile, read_archive, well_formed
from unshard.converters.findings import about
from unshard.converters.gc_pause import gc_paused
from unshard.converters.sources.catalogue import Catalogue, Replica
from unshard.converters.storage.prefetch import read_ahead
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, overlay
from unshard.converters.tensors.packed_pieces import PackedPieces, Pattern

_MOST_JOINS = 256


@dataclass(slots=True)
class _Parts:
    """The ranks' parts of one tensor. Each part is `like` another, with a storage of its own."""

    like: list[LazyTensor] = field(default_factory=list)
    starts: "array[int]" = field(default_factory=lambda: array("Q"))
    crcs: "array[int]" = field(default_factory=lambda: array("I"))
    partial_mesh: bool = False
    """Whether the mesh lacks some ranks, so that nothing says that those ranks hold copies."""

    def add(self, parts: list[LazyTensor], partial_mesh: bool) -> None:
        self.partial_mesh |= partial_mesh and not self.like and bool(parts)
        for part in parts:
            blob = part.pieces[0].store if part.pieces else None
            start, crc = (blob.start, blob.crc) if isinstance(blob, Blob) else (0, 0)
            self.like.append(part)
            self.starts.append(start)
            self.crcs.append(crc)

    def cropped(self, index: int, box: Box) -> LazyTensor:
        """Return a box of one part, with that part's own storage."""
        part = self.like[index].crop(box)
        ((box, blob, offset, strides),) = part.pieces
        assert isinstance(blob, Blob)
        own = Blob(blob.path, self.starts[index], blob.size, self.crcs[index])
        return LazyTensor.view(own, part.shape, part.dtype, offset, strides)


class _Join(NamedTuple):
    """How parts make a whole tensor: which are kept, where they lie, and which are copies."""

    kept: list[int]
    pattern: Pattern | None
    copies: dict[int, list[int]]


def read_ranks(paths: Sequence[StoragePath]) -> Catalogue:
    """List the whole tensors that these files, one for each rank, hold between them."""
    catalogue = Catalogue(naming="hf", parallel_sizes={"world": len(paths)})
    held: dict[str, _Parts] = defaultdict(_Parts)
    state_dicts = StateDicts()
    with gc_paused():
        for path, fetch in read_ahead(read_archive, paths):
            with catalogue.problems.collecting():
                archive = fetch()
                with about(path), well_formed("state dict"):
                    _read_rank(TorchFile(archive, state_dicts.loads), len(paths), held)
        catalogue.problems.refuse()
        joins: dict[tuple[int, ...], _Join] = {}
        for name, parts in held.items():
            with catalogue.problems.collecting(name):
                if (kind := tuple(map(id, parts.like))) not in joins:
                    if len(joins) >= _MOST_JOINS:
                        joins.clear()
                    joins[kind] = _join(parts.like)
                catalogue.tensors[name] = _whole(parts, joins[kind])
                catalogue.replicas += _replicas(name, parts, joins[kind])
    return catalogue


def _read_rank(file: TorchFile, world: int, held: dict[str, _Parts]) -> None:
    """Add one rank's parts to `held`."""
    kinds: dict[Record, LazyTensor | None] = {}
    sizes: dict[Record, int] = {}
    partial_mesh = set()
    for name, value in file.root.items():
        with about(name):
            if type(value) is not Entries:
                if not name.endswith("_extra_state"):
                    held[name].add(local_parts(file, value), mesh_size(value) not in (None, world))
                continue
            names = [name, *value.more_names]
            for like in dict.fromkeys(value.likes):
                if like not in kinds:
                    kinds[like] = next(iter(local_parts(file, like)), None)
                    sizes[like] = file.archive.blob(f"data/{storage_of(like)}").size
                    if mesh_size(like) != world:
                        partial_mesh.add(like)
        places = file.archive.locate(value.storages)
        for own, like, (start, size, crc) in zip(names, value.likes, places):
            if size != sizes[like]:
                raise UnshardError(f"{own}: its storage has another size. Copy the file again.")
            if (part := kinds[like]) is not None:
                parts = held[own]
                if partial_mesh and not parts.like:
                    parts.partial_mesh = like in partial_mesh
                parts.like.append(part)
                parts.starts.append(start)
                parts.crcs.append(crc)
            else:
                held[own].add([], False)


def _join(parts: list[LazyTensor]) -> _Join:
    """Work out how these parts fill their tensor, and refuse holes and overlaps."""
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
        first.shape, first.dtype, PackedPieces(join.pattern, starts, crcs) if join.pattern else ()
    )


def _replicas(name: str, parts: _Parts, join: _Join) -> list[Replica]:
    """Return the parts that several ranks hold, each paired with the part that is used."""
    statistic, found = name.rpartition(".")[2] in STATISTICS, list[Replica]()
    for first, others in join.copies.items():
        part = parts.like[first]
        box = part.pieces[0].box
        # A whole parameter may be one rank's share of something that was cut by hand.
        inferred = (parts.partial_mesh or box == tuple(map(range, part.shape))) and not statistic
        kept = parts.cropped(first, box)
        found += (Replica(name, kept, parts.cropped(at, box), inferred, statistic) for at in others)
    return found
