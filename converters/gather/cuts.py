"""Joining the tensor-parallel shards of one tensor, as its link declares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from unshard.arch import Cut, Link, UnshardError
from unshard.arch.language.links import COLUMN, ROW
from unshard.arch.megatron.modules import is_sectioned
from unshard.arch.names.adapters import Factor
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.lazy import LazyTensor, Shape, concat

Shards = Sequence[LazyTensor]


def is_value_head(rows: int, embedding_rows: int, ranks: int = 1) -> bool:
    """Critics keep it in the language head's place. The rows are those on one of `ranks` TP ranks.

    A language head is cut like the embedding, though that may have a few rows more in all.
    """
    return rows < embedding_rows and 2 * rows < embedding_rows * ranks


def needs_a_cut(link: Link, several: bool) -> bool:
    """Whether its rows are more than one plain module's. `several` links share its tensor."""
    return several or len(link.take) > 1 or is_sectioned(link.megatron)


@dataclass
class Joiner:
    replicas: list[Replica]
    """Shards that only repeat the first are added here."""
    assumed: list[str] = field(default_factory=list)
    """The tensors whose rows were joined in rank order, though no rule says so."""

    def weight(self, name: str, shards: Shards, link: Link | None, several: bool) -> LazyTensor:
        if len(shards) == 1:
            return shards[0]
        if link is None or not link.megatron_shape:
            return self.copies(name, shards, inferred=link is None)
        cut, whole = link.cut, link.megatron_shape
        # A padded vocabulary's share may happen to be as long as the true one.
        if shards[0].shape == whole and not link.role:
            return self.copies(name, shards, inferred=cut is None or cut.axis is not None)
        # Norms over all heads are cut by some producers.
        if cut is None or (cut.axis is None and link.norm_offset is not None):
            cut = self._proven(name, shards, link, several)
        return self.by(cut, name, shards)

    def factor(
        self, name: str, shards: Shards, factor: Factor, base: Link | None, rank: int
    ) -> LazyTensor:
        """Adapters are cut by shape, where releases differ. `rank` is the columns of their B."""
        if len(shards) == 1:
            return shards[0]
        whole: Shape = base.megatron_shape if base else ()
        shape, cut = shards[0].shape, base.cut if base else None
        if len(whole) != 2 or len(shape) != 1 + (factor.side != "magnitude"):
            return self.copies(name, shards, inferred=True)
        if factor.side == "A" and shape[1] < whole[1]:
            return self.by(ROW, name, shards)
        if shape[0] == (rank if factor.side == "A" else -1 if factor.part else whole[0]):
            return self.copies(name, shards)
        fused = factor.side == "B" and not factor.part and cut and cut.sections
        return self.by(cut if cut and fused else COLUMN, name, shards)

    def by(self, cut: Cut, name: str, shards: Shards) -> LazyTensor:
        if cut.axis is None:
            return self.copies(name, shards)
        if not cut.sections:
            return concat(shards, cut.axis)
        shares = [max(size // len(shards), cut.grain) for size in cut.sections]
        if any(shard.shape[:1] != (sum(shares),) for shard in shards):
            if cut.grain == 1:
                return concat(shards)  # Its shape is wrong, which the planner will say.
            raise UnshardError(
                f"a rank's shard is {list(shards[0].shape)}, but the config's heads over "
                f"{len(shards)} ranks make {sum(shares)} rows. Check the config, and that no rank "
                "folder is missing."
            )
        parts = []
        for size, share, end in zip(cut.sections, shares, accumulate(shares)):
            own = [shard.take(0, range(end - share, end)) for shard in shards]
            repeats = share * len(shards) // size or 1
            for first in range(0, len(own), repeats):
                parts.append(self.copies(name, own[first : first + repeats], inferred=True))
        return concat(parts)

    def copies(self, name: str, shards: Shards, inferred: bool = False) -> LazyTensor:
        self.replicas += (Replica(name, shards[0], copy, inferred) for copy in shards[1:])
        return shards[0]

    def _proven(self, name: str, shards: Shards, link: Link, several: bool) -> Cut:
        """Shapes show the axis, but never whether its sections were cut apart."""
        sides = enumerate(zip(shards[0].shape, link.megatron_shape))
        axis = next((n for n, (own, whole) in sides if own * len(shards) == whole), None)
        if axis == 0 and needs_a_cut(link, several):
            raise UnshardError(
                f"{len(shards)} TP ranks each hold some of its rows, and the spec's rule declares "
                "no cut that says which. Give the rule's links a `cut`, use the `fused` rule, or "
                "convert a checkpoint with TP=1."
            )
        if axis == 0 and link.cut is None:
            self.assumed.append(name)
        return Cut(axis)
