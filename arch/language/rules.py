"""The rule kinds of dense models."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from unshard.arch.language.errors import UnshardError
from unshard.arch.language.expr import Expr
from unshard.arch.language.links import Link, Shape
from unshard.arch.language.scope import Scope

MOST_HEADS = 1 << 12


class Rule(BaseModel):
    """How one Megatron module or tensor appears in an HF model. Subclass it for a new kind."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    kind: str
    megatron: str
    when: Expr = True

    @abstractmethod
    def links(self, scope: Scope) -> Iterator[Link]:
        """The rule's links, named relative to the layer if the rule belongs to one."""


def parameters(columns: int, bias: bool) -> list[tuple[str, Shape]]:
    """A linear layer's tensors, each with its shape after the rows."""
    return [("weight", (columns,)), ("bias", ())] if bias else [("weight", (columns,))]


class Direct(Rule):
    """One tensor under two names."""

    kind: str = "direct"
    hf: str
    shape: tuple[Expr, ...] = Field(min_length=1)
    keep_dtype: bool = False

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = tuple(map(scope.size, self.shape))
        yield Link.whole(self.megatron, self.hf, shape, keep_dtype=self.keep_dtype)


class Linear(Rule):
    """A linear module under two names: its weight, and its bias if it has one."""

    kind: str = "linear"
    hf: str
    shape: tuple[Expr, Expr]
    bias: Expr = False

    def links(self, scope: Scope) -> Iterator[Link]:
        rows, columns = map(scope.size, self.shape)
        for name, rest in parameters(columns, scope.value(self.bias)):
            yield Link.whole(f"{self.megatron}.{name}", f"{self.hf}.{name}", (rows, *rest))


class Norm(Rule):
    """A norm's scale. `per_head` norms act on Q or K, so they follow the rotary order."""

    kind: str = "norm"
    hf: str
    width: Expr = "hidden_size"
    per_head: bool = False
    zero_centered: bool = False
    """HF stores the scale minus one."""

    def links(self, scope: Scope) -> Iterator[Link]:
        yield Link.whole(
            f"{self.megatron}.weight",
            f"{self.hf}.weight",
            (scope.size(self.width),),
            norm_offset=int(self.zero_centered),
            rotary=(scope.size("head_dim"), scope.size("rotary_dim")) if self.per_head else None,
        )


class FusedQKV(Rule):
    """Megatron's QKV matrix: for each KV head, its query heads, then its K, then its V.

    Give `q`, `k` and `v` one name if HF holds all Q, all K and all V in one matrix.
    """

    kind: str = "fused_qkv"
    q: str
    k: str
    v: str
    bias: Expr = False

    def links(self, scope: Scope) -> Iterator[Link]:
        heads = scope.size("num_attention_heads", MOST_HEADS)
        groups = scope.size("num_key_value_heads", MOST_HEADS)
        if heads % groups:
            raise UnshardError(
                f"the config's num_attention_heads ({heads}) is not a multiple of its "
                f"num_key_value_heads ({groups}). Correct the config."
            )
        d = scope.size("head_dim")
        q = heads // groups * d
        group = q + 2 * d
        rotary = d, scope.size("rotary_dim")
        fused = self.q == self.k == self.v
        parts: tuple[tuple[Literal["q", "k", "v"], str, int, int], ...]
        parts = ("q", self.q, 0, q), ("k", self.k, q, d), ("v", self.v, q + d, d)
        for name, rest in parameters(scope.size("hidden_size"), scope.value(self.bias)):
            for part, module, start, size in parts:
                first = start * groups if fused else 0
                yield Link(
                    megatron=f"{self.megatron}.{name}",
                    megatron_shape=(groups * group, *rest),
                    take=tuple(range(at, at + size) for at in range(start, groups * group, group)),
                    hf=f"{module}.{name}",
                    hf_shape=(groups * (group if fused else size), *rest),
                    put=range(first, first + groups * size),
                    part=part,
                    rotary=None if part == "v" else rotary,
                )


class GateUp(Rule):
    """A gated MLP's first matrix: all gate rows, then all up rows.

    Give `gate` and `up` one name if HF keeps them in one matrix too.
    """

    kind: str = "gate_up"
    gate: str
    up: str
    width: Expr = "intermediate_size"
    bias: Expr = False

    def links(self, scope: Scope) -> Iterator[Link]:
        width = scope.size(self.width)
        fused = self.gate == self.up
        for name, rest in parameters(scope.size("hidden_size"), scope.value(self.bias)):
            for half, module in enumerate((self.gate, self.up)):
                rows = range(half * width, (half + 1) * width)
                yield Link(
                    megatron=f"{self.megatron}.{name}",
                    megatron_shape=(2 * width, *rest),
                    take=(rows,),
                    hf=f"{module}.{name}",
                    hf_shape=(2 * width if fused else width, *rest),
                    put=rows if fused else range(width),
                    part="up" if half else "gate",
                )


class Embedding(Rule):
    """The token embedding. Megatron pads its vocabulary; HF does not."""

    kind: str = "embedding"
    hf: str

    def links(self, scope: Scope) -> Iterator[Link]:
        shape = scope.size("vocab_size"), scope.size("hidden_size")
        yield Link.whole(f"{self.megatron}.weight", f"{self.hf}.weight", shape, role="embedding")


class Head(Rule):
    """The output layer: a padded, perhaps tied, language head, or a value or reward head."""

    kind: str = "head"
    hf: str
    score: str = "score"

    def links(self, scope: Scope) -> Iterator[Link]:
        weight, hidden = f"{self.megatron}.weight", scope.size("hidden_size")
        if scope["head"] == "lm":
            shape = scope.size("vocab_size"), hidden
            yield Link.whole(weight, f"{self.hf}.weight", shape, role="lm_head")
            return
        labels = scope.size("num_labels")
        yield Link.whole(weight, f"{self.score}.weight", (labels, hidden), role="score")
        if scope["head"] == "token":
            bias = f"{self.megatron}.bias"
            yield Link.whole(bias, f"{self.score}.bias", (labels,), role="score_bias")
