"""Tensors that are several projections in one: the general rule, and its two usual forms."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from pydantic import Field

from unshard.arch.errors import UnshardError
from unshard.arch.language.data import EMPTY, Data, FrozenDict, Table
from unshard.arch.language.expr import Expr
from unshard.arch.language.links import COLUMN, REPLICATED, Cut, Link, Shape
from unshard.arch.language.rules import Rule, parameters
from unshard.arch.language.scope import Scope

MOST_HEADS = 1 << 12
_PARTS = "q", "k", "v", "gate", "up"


class Module(Data):
    """An HF module, and the sections that its rows are."""

    hf: str
    sections: tuple[str, ...] = Field(min_length=1)
    groups: Expr = 1
    """Its rows are this many groups, each with a share of every section in turn."""
    when: Expr = True


class Fused(Rule):
    """A column-parallel module whose rows are sections, such as Q, K and V."""

    kind: str = "fused"
    sections: Table[Expr]
    """Each one's rows, in Megatron's order. Adapters know `q`, `k`, `v`, `gate` and `up`."""
    modules: tuple[Module, ...]
    groups: Expr = 0
    """Megatron's rows are this many groups, each with a share of every section, and TP cuts
    straight across them. With 0 the sections follow each other, and TP cuts each one apart."""
    keyed: bool = False
    """`torch_dist` stores ungrouped sections under keys of their own: `weight.<section>`."""
    grain: Expr = 1
    """The fewest rows of a section that a rank holds; more ranks repeat them."""
    columns: tuple[Expr, ...] = ("hidden_size",)
    """The weight's shape after its rows."""
    bias: Expr = False
    rotary: Table[Expr] = EMPTY
    """The sections that are rotated, each with the rows of one of its heads."""
    spare: Table[str] = EMPTY
    """Sections that may be in no HF module: the section that each repeats, or "" if unused."""
    transposed: bool = False
    replicated: bool = False
    """TP does not cut it after all."""

    def links(self, scope: Scope) -> Iterator[Link]:
        sizes = {name: scope.size(rows) for name, rows in self.sections.items()}
        groups = scope.size(self.groups, MOST_HEADS) if scope.value(self.groups) else 0
        stored, cut = _placed(sizes, groups or 1), self._cut(sizes, groups, scope)
        columns = tuple(map(scope.size, self.columns))
        for name, rest in parameters(columns, scope.value(self.bias)):
            shape = sum(sizes.values()), *rest
            whole = Link.whole(f"{self.megatron}.{name}", "", shape, cut=cut)
            made: dict[str, list[Link]] = {section: [] for section in sizes}
            for module in (module for module in self.modules if scope.value(module.when)):
                for section, link in self._of_module(module, name, whole, stored, scope):
                    made[section].append(link)
                    yield link
            for section, original in self.spare.items():
                if not made[section]:
                    yield from _spare(whole, stored[section], made.get(original, []))

    def _cut(self, sizes: Mapping[str, int], groups: int, scope: Scope) -> Cut:
        if groups or self.replicated:
            return REPLICATED if self.replicated else COLUMN
        if list(sizes) == ["gate", "up"] and not self.keyed:
            return Cut.gated(sizes["gate"])
        keys = tuple(f".{name}" for name in sizes) if self.keyed else ()
        return Cut(0, tuple(sizes.values()), keys, grain=scope.size(self.grain))

    def _of_module(
        self, module: Module, name: str, whole: Link, stored: dict[str, list[range]], scope: Scope
    ) -> Iterator[tuple[str, Link]]:
        if unknown := [section for section in module.sections if section not in stored]:
            raise UnshardError(f"the spec's {self.megatron} has no section {unknown[0]}.")
        sizes = {section: sum(map(len, stored[section])) for section in module.sections}
        shape: Shape = sum(sizes.values()), *whole.megatron_shape[1:]
        transposed = self.transposed and len(shape) > 1
        for section, places in _placed(sizes, scope.size(module.groups, MOST_HEADS)).items():
            traits: dict[str, Any] = {"part": section if section in _PARTS else ""}
            if section in self.rotary:
                traits["rotary"] = scope.size(self.rotary[section]), scope.size("rotary_dim")
            for group, put in enumerate(places):
                link = whole._replace(
                    take=_stretch(stored[section], group * len(put), len(put)),
                    hf=f"{module.hf}.{name}",
                    hf_shape=shape[::-1] if transposed else shape,
                    put=put,
                    transposed=transposed,
                    **traits,
                )
                yield section, link


def _placed(sizes: Mapping[str, int], groups: int) -> dict[str, list[range]]:
    """The rows of each section, in each group."""
    if uneven := [name for name, size in sizes.items() if size % groups]:
        raise UnshardError(
            f"the config gives {uneven[0]} {sizes[uneven[0]]} rows, which do not divide into "
            f"{groups} groups. Correct the config."
        )
    total = sum(sizes.values())
    starts = accumulate((size // groups for size in sizes.values()), initial=0)
    return {
        name: [range(at, at + size // groups) for at in range(start, total, total // groups)]
        for (name, size), start in zip(sizes.items(), starts)
    }


def _stretch(runs: list[range], start: int, length: int) -> tuple[range, ...]:
    """`length` rows of runs that are equally long, counted from row `start`."""
    size = len(runs[0])
    touched = range(start // size, -(-(start + length) // size))
    return tuple(runs[n][max(start - n * size, 0) : start + length - n * size] for n in touched)


def _spare(whole: Link, rows: list[range], originals: list[Link]) -> Iterator[Link]:
    if not originals:
        yield whole._replace(take=tuple(rows), filler=0.0)
    for group, link in enumerate(originals):
        take = _stretch(rows, group * len(link.put), len(link.put))
        yield link._replace(take=take, repeats=True, part="")


def _modules(names: Mapping[str, str]) -> tuple[Module, ...]:
    """Sections that are given one HF name share that module."""
    return tuple(
        Module.model_construct(hf=hf, sections=tuple(s for s in names if names[s] == hf))
        for hf in dict.fromkeys(names.values())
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
    query_dim: Expr = "head_dim"
    value_dim: Expr = "head_dim"
    transposed: bool = False

    def links(self, scope: Scope) -> Iterator[Link]:
        heads = scope.size("num_attention_heads", MOST_HEADS)
        groups = scope.size("num_key_value_heads", MOST_HEADS)
        if heads % groups:
            raise UnshardError(
                f"the config's num_attention_heads ({heads}) is not a multiple of its "
                f"num_key_value_heads ({groups}). Correct the config."
            )
        q, k, v = map(scope.size, (self.query_dim, "head_dim", self.value_dim))
        return Fused.model_construct(
            megatron=self.megatron,
            sections={"q": heads * q, "k": groups * k, "v": groups * v},
            groups=groups,
            modules=_modules({"q": self.q, "k": self.k, "v": self.v}),
            bias=self.bias,
            rotary=FrozenDict({"q": q, "k": k} if scope["rotary_dim"] else {}),
            transposed=self.transposed,
        ).links(scope)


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
        return Fused.model_construct(
            megatron=self.megatron,
            sections={"gate": self.width, "up": self.width},
            modules=_modules({"gate": self.gate, "up": self.up}),
            bias=self.bias,
        ).links(scope)
