"""Join the tensor-parallel (TP) shards of one tensor, as the tensor's `Cut` declares.

With two TP ranks, and a weight that has the sections `g` and `u`:

    cut           rank 0      rank 1      joined
    replicated    [g0 g1]     [g0 g1]     [g0 g1]
    column        [g0]        [g1]        [g0 g1]
    in sections   [g0 u0]     [g1 u1]     [g0 g1 u0 u1]

A row-parallel weight is joined like a column-parallel one, but along its second axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from unshard.arch import Cut, Link, UnshardError
from unshard.arch.language.links import COLUMN, ROW
from unshard.arch.megatron.modules import is_sectioned
from unshard.arch.names.adapters import Factor
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.lazy import LazyTensor, concat, rows

Shards = Sequence[LazyTensor]
"""One tensor's shards, in the order of the TP ranks."""


def is_value_head(head_rows: int, embedding_rows: int, ranks: int = 1) -> bool:
    """Return whether the tensor in the language head's place is a critic's value head.

    Both counts are the rows on one of `ranks` TP ranks. A language head is cut like the embedding,
    although the embedding may have a few more rows. A value head has far fewer rows.
    """
    return head_rows < embedding_rows and 2 * head_rows < embedding_rows * ranks


def needs_a_cut(link: Link, several: bool) -> bool:
    """Return whether the link's Megatron tensor visibly holds the rows of more than one module.

    `several` says that other links take rows from the same tensor.
    """
    return several or len(link.take) > 1 or is_sectioned(link.megatron)


def without_interleaving(shard: LazyTensor, block: int) -> LazyTensor:
    """Put a shard's gate rows before its up rows, where the two alternate in blocks of rows.

    [g0 g1 u0 u1 g2 g3 u2 u3], in blocks of 2, becomes [g0 g1 g2 g3 u0 u1 u2 u3].
    """
    length = shard.shape[0] if shard.shape else 0
    if type(block) is not int or block < 1 or not length or length % (2 * block):
        raise UnshardError(
            f"the run interleaves gate and up rows in blocks of {block}, but a rank has {length} "
            "rows. Check that the run's settings are this model's."
        )
    starts = *range(0, length, 2 * block), *range(block, length, 2 * block)
    return rows(shard, (range(start, start + block) for start in starts))


@dataclass
class Joiner:
    """Joins shards, and keeps a list of the shards that only repeat another."""

    replicas: list[Replica]
    """Each repeated shard is added to this list, so that a later check can compare the values."""

    def join_weight(self, name: str, shards: Shards, link: Link | None) -> LazyTensor:
        """Return the whole weight. `link` is one of its links, or `None` if the spec has none."""
        if len(shards) == 1:
            return shards[0]
        if link is None or not link.megatron_shape:
            return self.keep_first(name, shards, inferred=link is None)
        cut = link.cut
        # Whole-sized shards are copies. The exception is a padded vocabulary, where a rank's share
        # may happen to be as long as the true vocabulary.
        if shards[0].shape == link.megatron_shape and not link.role:
            return self.keep_first(name, shards, inferred=cut is None or cut.axis is not None)
        # A norm is usually replicated, but some producers cut the norms that span all heads.
        if cut is None or (cut.axis is None and link.norm_offset is not None):
            cut = _cut_by_shape(shards, link)
        return self.join_by_cut(cut, name, shards)

    def join_factor(
        self, name: str, shards: Shards, factor: Factor, base: Link | None, lora_rank: int
    ) -> LazyTensor:
        """Return a whole LoRA factor. `base` is a link of the weight that the factor adapts.

        Releases differ in which factors they cut, so the shards' shapes decide.
        """
        if len(shards) == 1:
            return shards[0]
        shape, axes = shards[0].shape, 1 if factor.side == "magnitude" else 2
        if not base or len(base.megatron_shape) != 2 or len(shape) != axes:
            return self.keep_first(name, shards, inferred=True)
        outputs, inputs = base.megatron_shape
        if factor.side == "A":
            if shape[1] < inputs:
                return self.join_by_cut(ROW, name, shards)
            is_whole = shape[0] == lora_rank
        else:
            is_whole = not factor.part and shape[0] == outputs
        if is_whole:
            return self.keep_first(name, shards)
        # The B of a whole fused weight has the same sections as the weight.
        if factor.side == "B" and not factor.part and base.cut and base.cut.sections:
            return self.join_by_cut(base.cut, name, shards)
        return self.join_by_cut(COLUMN, name, shards)

    def join_by_cut(self, cut: Cut, name: str, shards: Shards) -> LazyTensor:
        """Return the tensor that `cut` made these shards from."""
        if cut.axis is None:
            return self.keep_first(name, shards)
        if not cut.sections:
            return concat(shards, cut.axis)
        shares = [max(size // len(shards), cut.grain) for size in cut.sections]
        if any(shard.shape[:1] != (sum(shares),) for shard in shards):
            if cut.grain == 1:
                return concat(shards)  # The result has a wrong shape, which `to_hf` will report.
            raise UnshardError(
                f"a rank's shard is {list(shards[0].shape)}, but the config's heads over "
                f"{len(shards)} ranks make {sum(shares)} rows. Check the config, and that no rank "
                "folder is missing."
            )
        parts = []
        for size, share, end in zip(cut.sections, shares, accumulate(shares)):
            of_section = [shard.take(0, range(end - share, end)) for shard in shards]
            # With more ranks than heads, neighbouring ranks hold the same head.
            repeats = share * len(shards) // size or 1
            for first in range(0, len(shards), repeats):
                parts.append(
                    self.keep_first(name, of_section[first : first + repeats], inferred=True)
                )
        return concat(parts)

    def keep_first(self, name: str, shards: Shards, inferred: bool = False) -> LazyTensor:
        """Return the first shard, and list the others as its replicas.

        `inferred` says that only the shapes, and no rule, show the shards to be copies.
        """
        self.replicas += (Replica(name, shards[0], copy, inferred) for copy in shards[1:])
        return shards[0]


def _cut_by_shape(shards: Shards, link: Link) -> Cut:
    """Return the cut that the shards' shapes prove.

    Shapes show the axis. They cannot show whether each rank's rows are one run of the whole
    tensor, or a share of several sections such as gate and up. So a cut of the rows is refused
    unless the tensor is a norm.
    """
    sides = enumerate(zip(shards[0].shape, link.megatron_shape))
    axis = next((axis for axis, (own, whole) in sides if own * len(shards) == whole), None)
    if axis == 0 and link.norm_offset is None:
        raise UnshardError(
            f"{len(shards)} TP ranks each hold some of its rows, and the spec's rule declares no "
            "cut that says which rows. Give the rule `cut: column` if the ranks' rows simply "
            "follow each other, use the `fused` rule if each rank holds a share of several "
            "sections, or convert a checkpoint with TP=1."
        )
    return Cut(axis)
