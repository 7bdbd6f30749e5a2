"""Find the ranks that hold a piece of the model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from unshard.arch import UnshardError
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.computed import Computed, stored_pieces, window
from unshard.converters.tensors.lazy import Held, Piece, Store


class Ranks:
    """An ordered set of ranks. Each distinct set is made once, so sets compare by identity."""

    def __init__(self, members: Iterable[int]) -> None:
        self.members = frozenset(members)
        self.ordered = tuple(sorted(self.members))

    def __contains__(self, rank: int) -> bool:
        return rank in self.members

    def __len__(self) -> int:
        return len(self.ordered)


class ReplicaGroups:
    """The ranks of each replica group, and the tensors of other groups that are copies too."""

    def __init__(self, groups: Sequence[Sequence[int]], replicas: Iterable[Replica] = ()) -> None:
        self._groups = [frozenset(ranks) for ranks in groups]
        self._by_groups: dict[frozenset[int], Ranks] = {}
        self._by_members: dict[frozenset[int], Ranks] = {}
        self._copies: dict[Store, list[tuple[int, int, Store]]] = defaultdict(list)
        for replica in replicas:
            kept, copy = replica.kept, replica.copy
            if (kept.shape, kept.dtype) != (copy.shape, copy.dtype):
                raise UnshardError(f"the ranks' copies of {replica.name} differ in shape or dtype.")
            for a, b in zip(kept.pieces, copy.pieces):
                if a._replace(store=b.store) == b and a.store != b.store:
                    self._copies[a.store].append((a.offset, _last(a), b.store))

    def first_copies(self) -> "ReplicaGroups":
        """Return the groups as if each tensor existed only on the first rank that holds it."""
        return ReplicaGroups([[min(ranks)] for ranks in self._groups])

    def holders(self, piece: Piece) -> Ranks:
        """Return the ranks that hold a piece, or all the inputs of a computed piece."""
        if isinstance(piece.store, Computed):
            inputs = piece.store.inputs(window(piece)[0])
            each = {self.holders(part) for tensor in inputs for part in stored_pieces(tensor)}
            if len(each) == 1:
                return each.pop()
            members = [ranks.members for ranks in each] or [frozenset()]
            return self._ranks(frozenset.intersection(*members))
        groups = frozenset(store.group for store in self._stores(piece))
        if groups not in self._by_groups:
            members = [self._groups[group] for group in groups]
            self._by_groups[groups] = self._ranks(frozenset[int]().union(*members))
        return self._by_groups[groups]

    def holds(self, rank: int, store: Held) -> bool:
        """Tell whether a rank is in the replica group of a store."""
        return rank in self._groups[store.group]

    def numbers_on(self, rank: int, piece: Piece) -> list[int]:
        """Return the numbers of all the tensors in which a rank has a piece."""
        return [store.number for store in self._stores(piece) if self.holds(rank, store)]

    def _ranks(self, members: frozenset[int]) -> Ranks:
        if members not in self._by_members:
            self._by_members[members] = Ranks(members)
        return self._by_members[members]

    def _stores(self, piece: Piece) -> Iterator[Held]:
        """Yield a piece's own store, and every store that has a copy of the piece."""
        stores = [piece.store]
        for store in stores:
            if isinstance(store, Held):
                yield store
                if copies := self._copies.get(store):
                    last = _last(piece)
                    stores += (s for low, high, s in copies if low <= piece.offset and last <= high)


def _last(piece: Piece) -> int:
    """Return the offset of a piece's last element in its store."""
    return piece.offset + sum((n - 1) * stride for n, stride in zip(piece.shape, piece.strides))
