"""Which ranks hold a piece of the model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from unshard.arch import UnshardError
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.computed import Computed, stored_pieces, window
from unshard.converters.tensors.lazy import Held, Piece, Store


class Ranks:
    """A set of ranks in order. Equal sets are made once, so they compare by identity."""

    def __init__(self, members: Iterable[int]) -> None:
        self.members = frozenset(members)
        self.ordered = tuple(sorted(self.members))

    def __contains__(self, rank: int) -> bool:
        return rank in self.members

    def __len__(self) -> int:
        return len(self.ordered)


class ReplicaGroups:
    def __init__(self, groups: Sequence[Sequence[int]], replicas: Iterable[Replica] = ()) -> None:
        self._groups = groups
        self._group_of = {rank: group for group, ranks in enumerate(groups) for rank in ranks}
        self._sets: dict[frozenset[int], Ranks] = {}
        self._copies: dict[Store, list[tuple[int, int, Store]]] = defaultdict(list)
        for name, kept, copy, *_ in replicas:
            if (kept.shape, kept.dtype) != (copy.shape, copy.dtype):
                raise UnshardError(f"the ranks' copies of {name} differ in shape or dtype.")
            for a, b in zip(kept.pieces, copy.pieces):
                if a._replace(store=b.store) == b and a.store != b.store:
                    self._copies[a.store].append((a.offset, _last(a), b.store))

    def __call__(self, piece: Piece) -> Ranks:
        """For arithmetic, those that hold all of its inputs, which may be none."""
        groups = self._groups_of(piece)
        if groups not in self._sets:
            self._sets[groups] = Ranks(rank for group in groups for rank in self._groups[group])
        return self._sets[groups]

    def on(self, rank: int, piece: Piece) -> list[int]:
        """The numbers of all of a rank's tensors that have it."""
        group = self._group_of.get(rank)
        return [store.number for store in self._stores(piece) if store.group == group]

    def _groups_of(self, piece: Piece) -> frozenset[int]:
        if not isinstance(piece.store, Computed):
            return frozenset(store.group for store in self._stores(piece))
        inputs = piece.store.inputs(window(piece)[0])
        each = [self._groups_of(part) for tensor in inputs for part in stored_pieces(tensor)]
        return frozenset.intersection(*each) if each else frozenset()

    def _stores(self, piece: Piece) -> Iterator[Held]:
        stores = [piece.store]
        for store in stores:
            if isinstance(store, Held):
                yield store
                if copies := self._copies.get(store):
                    last = _last(piece)
                    stores += (s for low, high, s in copies if low <= piece.offset and last <= high)


def _last(piece: Piece) -> int:
    return piece.offset + sum((n - 1) * stride for n, stride in zip(piece.shape, piece.strides))
