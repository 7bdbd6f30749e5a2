"""Rules for a tensor that one side stores whole and the other side stores in pieces."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from unshard.arch.language.expr import MOST_LAYERS, Expr
from unshard.arch.language.links import Link
from unshard.arch.language.rules import Parallel, Rule, cut_for
from unshard.arch.language.scope import Scope


class Joined(Rule):
    """Join several Megatron tensors of one shape into one Hugging Face tensor.

    With the `[2, 3]` matrices `a` and `b`:

        along="rows"     HF is [4, 3]      the rows of a, then the rows of b
        along="columns"  HF is [2, 6]      the columns of a, then the columns of b
        along="stack"    HF is [2, 2, 3]   a is index 0, and b is index 1

    >>> rule = Joined(megatron="a", followed_by=("b",), hf="ab", shape=(2, 3), along="columns")
    >>> {link.hf_shape for link in rule.links(Scope({}, {}))}
    {(2, 6)}
    """

    kind: str = "joined"
    followed_by: tuple[str, ...] = Field(min_length=1)
    """The other Megatron tensors, in order."""
    hf: str
    """The Hugging Face tensor."""
    shape: tuple[Expr, ...] = Field(min_length=1, max_length=2)
    """The shape of each Megatron tensor."""
    along: Literal["rows", "columns", "stack"] = "rows"
    """How the tensors are joined."""
    keep_dtype: bool = False
    """The tensor is never cast."""
    cut: Parallel = "replicated"
    """How TP ranks share each Megatron tensor."""

    def links(self, scope: Scope) -> Iterator[Link]:
        shape, names = tuple(map(scope.size, self.shape)), (self.megatron, *self.followed_by)
        rows, columns, count = shape[0], shape[-1], len(names)
        for index, name in enumerate(names):
            link = Link.whole(
                name, self.hf, shape, cut=cut_for(self.cut, shape), keep_dtype=self.keep_dtype
            )
            if self.along == "stack":
                yield link._replace(hf_shape=(count, *shape), slot=index)
            elif self.along == "columns":
                place = range(index * columns, (index + 1) * columns)
                yield link._replace(hf_shape=(rows, count * columns), put_columns=place)
            else:
                place = range(index * rows, (index + 1) * rows)
                yield link._replace(hf_shape=(count * rows, *shape[1:]), put=place)


class Blocks(Rule):
    """Split one Megatron matrix into blocks of rows, each of which is a Hugging Face tensor.

    The blocks are equally long, except that the last may be shorter:

        Megatron  [r0 r1 r2 r3 r4]
        HF        block 0 [r0 r1]   block 1 [r2 r3]   block 2 [r4]

    >>> rule = Blocks(megatron="table", hf="table.shard_{block}", shape=(5, 8), count=3)
    >>> [link.hf_shape for link in rule.links(Scope({}, {}))]
    [(2, 8), (2, 8), (1, 8)]
    """

    kind: str = "blocks"
    hf: str
    """The name of a block, with `{block}` for its number."""
    shape: tuple[Expr, Expr]
    """The shape of the Megatron matrix."""
    count: Expr
    """The number of blocks."""
    loaded_as: str = ""
    """The tensor into which transformers joins the blocks in memory, as FSDP saves them."""
    cut: Parallel = "replicated"
    """How TP ranks share the Megatron matrix."""

    def links(self, scope: Scope) -> Iterator[Link]:
        rows, columns = shape = tuple(map(scope.size, self.shape))
        length = -(-rows // scope.size(self.count, MOST_LAYERS))
        starts = range(0, rows, length)
        for block, start in enumerate(starts):
            take = range(start, min(start + length, rows))
            yield Link(
                megatron=self.megatron,
                megatron_shape=shape,
                take=(take,),
                hf=scope.at(block=block).text(self.hf),
                hf_shape=(len(take), columns),
                put=range(len(take)),
                loaded_as=(self.loaded_as, block, len(starts)) if self.loaded_as else None,
                cut=cut_for(self.cut, shape),
            )
