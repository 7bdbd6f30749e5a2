"""Compare tensors that lie on different ranks by their checksums, so that no weight travels."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from unshard.converters.live.local import Local
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.live.torch_tensors import as_bytes, view
from unshard.converters.tensors.lazy import Held, LazyTensor, Piece, blocks, slices

_BLOCK = 1 << 24
_WIDTH = 509
"""A prime, so that the rows of the grid do not line up with the rows of a matrix."""


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Return a 64-bit checksum of a tensor's bits, on the tensor's device. Zeros give zero.

    The bits are laid out as a grid of integers, and the sums of its rows and of its columns are
    weighted by position. So values that changed places show too, and nothing large is allocated.
    """
    totals = []
    for box in blocks(tuple(tensor.shape), _BLOCK):
        data = as_bytes(tensor[slices(box)])
        if data.storage_offset() % 8 or len(data) % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        sums = data.view(torch.int64)
        if whole := len(sums) - len(sums) % _WIDTH:
            grid = sums[:whole].view(-1, _WIDTH)
            sums = torch.cat([grid.sum(0), grid.sum(1), sums[whole:]])
        totals.append(_weighted(sums))
    if not totals:
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    return totals[0] if len(totals) == 1 else _weighted(torch.stack(totals))


def _weighted(numbers: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, 2 * len(numbers), 2, device=numbers.device)
    # Without the shift, changes to the highest bits of two numbers would cancel out.
    return ((numbers ^ (numbers >> 32)) * weights).sum()


@dataclass
class Comparisons:
    """Sets of pieces that should be equal, each with a label that says what it stands for.

    Every rank adds the same sets in the same order, and keeps only the pieces that it holds.
    """

    replica_groups: ReplicaGroups
    rank: int
    labels: list[Hashable] = field(default_factory=list)
    _own: dict[Held | Piece, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The sets that each of this rank's whole tensors and pieces belongs to."""
    _sets: dict[Hashable, int] = field(default_factory=dict)

    def add_copies(self, label: Hashable, store: Held) -> None:
        """Compare the copies that the ranks of a replica group hold of one tensor."""
        self._join(self._set(label, store), store)

    def add_pair(self, label: Hashable, a: LazyTensor, b: LazyTensor) -> None:
        """Compare two tensors of one shape, however each of them is sharded."""
        for first, second in _alike_pieces(a, b):
            number = self._set(label, first)
            self._join(number, first)
            self._join(number, second)

    def _set(self, label: Hashable, first: Hashable) -> int:
        number = self._sets.setdefault((label, first), len(self.labels))
        if number == len(self.labels):
            self.labels.append(label)
        return number

    def _join(self, number: int, member: Held | Piece) -> None:
        store = member.store if isinstance(member, Piece) else member
        held = not isinstance(store, Held) or self.replica_groups.holds(self.rank, store)
        if held and self._own[member][-1:] != [number]:
            self._own[member].append(number)

    def unequal(self, group: TorchGroup, local: Local) -> list[Hashable]:
        """Return the labels of the sets whose pieces are not all equal. All ranks must call it."""
        if not self.labels:
            return []
        # The greatest complement shows the least checksum, so one reduction finds both ends.
        table = np.full((2, len(self.labels)), np.iinfo(np.int64).min)
        with group.sync_errors():
            for member, value in self._checksums(local, group.device).items():
                sets = self._own[member]
                table[:, sets] = np.maximum(table[:, sets], [[value], [~value]])
        greatest, complements = group.maxima(table)
        return list(dict.fromkeys(self.labels[n] for n in np.flatnonzero(greatest > ~complements)))

    def _checksums(self, local: Local, device: torch.device) -> dict[Held | Piece, int]:
        values: dict[Held | Piece, int] = {}
        pending: dict[Held | Piece, torch.Tensor] = {}
        for member in self._own:
            store = member.store if isinstance(member, Piece) else member
            if not isinstance(store, Held):
                values[member] = 0
            elif store.number not in local.unneeded:
                tensor = local[store.number]
                tensor = view(tensor, member) if isinstance(member, Piece) else tensor
                pending[member] = checksum(tensor).to(local.device or device)
        if pending:
            values.update(zip(pending, torch.stack(list(pending.values())).tolist()))
        return values


def _alike_pieces(a: LazyTensor, b: LazyTensor) -> Iterator[tuple[Piece, Piece]]:
    """Cut two tensors of one shape into pairs of pieces that fill the same box."""
    if [piece.box for piece in a.pieces] == [piece.box for piece in b.pieces]:
        yield from zip(a.pieces, b.pieces)
        return
    for piece in a.pieces:
        own = LazyTensor.view(piece.store, piece.shape, a.dtype, piece.offset, piece.strides)
        for other in b.crop(piece.box).pieces:
            yield own.crop(other.box).pieces[0], other
