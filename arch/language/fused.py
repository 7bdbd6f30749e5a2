"""Rules for Megatron tensors that hold several projections in one matrix."""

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
    """One Hugging Face module of a `Fused` rule, and the sections that make up its rows.

    With `sections=("q", "gate")` and `groups=2`, the module's rows are `[q0 gate0 | q1 gate1]`.

    >>> module = Module(hf="self_attn.q_proj", sections=("q", "gate"), groups="num_attention_heads")
    """

    hf: str
    """The module's name."""
    sections: tuple[str, ...] = Field(min_length=1)
    """The sections that the module holds, in order."""
    groups: Expr = 1
    """The rows form this many groups, each with its share of every section in turn."""
    when: Expr = True
    """The module exists only where this condition is true."""
    repeated: Expr = 1
    """Megatron holds each of the module's rows this many times in a row: `[g0 g0 g1 g1]`."""


class Fused(Rule):
    """Map a column-parallel module whose rows are several sections, such as Q, K and V.

    With sections `a` and `b`, each in an HF module of its own, and two TP ranks:

        groups=0   Megatron  [a0 a1 a2 a3 b0 b1]    ranks  [a0 a1 b0] [a2 a3 b1]
        groups=2   Megatron  [a0 a1 b0 | a2 a3 b1]  ranks  [a0 a1 b0] [a2 a3 b1]
                   HF        a_proj [a0 a1 a2 a3]   b_proj [b0 b1]

    >>> modules = Module(hf="a_proj", sections=("a",)), Module(hf="b_proj", sections=("b",))
    >>> rule = Fused(megatron="in_proj", sections={"a": 4, "b": 2}, groups=2, modules=modules)
    >>> [link.take for link in rule.links(Scope({"hidden_size": 8}, {}))]
    [(range(0, 2), range(3, 5)), (range(2, 3), range(5, 6))]
    """

    kind: str = "fused"
    sections: Table[Expr]
    """Each section's number of rows, in Megatron's order. LoRA adapters can target the sections
    named `q`, `k`, `v`, `gate` and `up`."""
    modules: tuple[Module, ...]
    """The Hugging Face modules that hold the sections."""
    groups: Expr = 0
    """Megatron's rows form this many groups, each with its share of every section, and TP cuts
    straight across the groups. With 0 the sections follow each other, and TP cuts each section
    separately."""
    keyed: bool = False
    """`torch_dist` stores each ungrouped section under its own key, `weight.<section>`."""
    grain: Expr = 1
    """The fewest rows of a section that one rank holds. With more ranks, the rows are repeated."""
    columns: tuple[Expr, ...] = ("hidden_size",)
    """The weight's shape after the first axis."""
    bias: Expr = False
    """Whether the module has a bias."""
    rotary: Table[Expr] = EMPTY
    """The sections that get rotary embeddings, each with the number of rows in one head."""
    spare: Table[str] = EMPTY
    """Sections that Hugging Face may lack, each with the section that it repeats, or "" if Megatron
    never reads it."""
    transposed: bool = False
    """Hugging Face stores the weights as `[in, out]`."""
    replicated: bool = False
    """Every TP rank holds the whole module."""
    keep_dtype: bool = False
    """The module's tensors are never cast."""

    def links(self, scope: Scope) -> Iterator[Link]:
        sizes = {name: scope.size(rows) for name, rows in self.sections.items()}
        groups = scope.size(self.groups, MOST_HEADS) if scope.value(self.groups) else 0
        stored, cut = _placed(sizes, groups or 1), self._cut(sizes, groups, scope)
        columns = tuple(map(scope.size, self.columns))
        for name, rest in parameters(columns, scope.value(self.bias)):
            shape = sum(sizes.values()), *rest
            whole = Link.whole(
                f"{self.megatron}.{name}", "", shape, cut=cut, keep_dtype=self.keep_dtype
            )
            made: dict[str, list[Link]] = {section: [] for section in sizes}
            for module in (module for module in self.modules if scope.value(module.when)):
                for section, link in self._of_module(module, name, whole, stored, scope):
                    made[section].append(link)
                    yield from _repeats(link, scope.size(module.repeated, MOST_HEADS))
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
        """Yield the links that fill one HF tensor, each with the name of its section."""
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
    """Return the rows of each section, as one range for each group."""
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
    """Return `length` rows of equally long ranges, starting at the `start`th of their rows."""
    size = len(runs[0])
    touched = range(start // size, -(-(start + length) // size))
    return tuple(runs[n][max(start - n * size, 0) : start + length - n * size] for n in touched)


def _repeats(link: Link, times: int) -> Iterator[Link]:
    """Yield a link for each copy of rows that Megatron holds `times` times and HF holds once."""
    if times == 1:
        yield link
        return
    link = link._replace(trained_apart=True)
    rows, *rest = link.hf_shape
    put = range(link.put.start // times, link.put.stop // times)
    for copy in range(times):
        take = tuple(run[copy::times] for run in link.take)
        yield link._replace(take=take, hf_shape=(rows // times, *rest), put=put, repeats=copy > 0)


def _spare(whole: Link, rows: list[range], originals: list[Link]) -> Iterator[Link]:
    """Yield the links of a section that HF lacks: repeats of `originals`, or else filler."""
    if not originals:
        yield whole._replace(take=tuple(rows), filler=0.0)
    for group, link in enumerate(originals):
        take = _stretch(rows, group * len(link.put), len(link.put))
        yield link._replace(take=take, repeats=True, part="")


def _modules(names: Mapping[str, str]) -> tuple[Module, ...]:
    """Group sections into modules. Sections with the same HF name share one module."""
    return tuple(
        Module.model_construct(hf=hf, sections=tuple(s for s in names if names[s] == hf))
        for hf in dict.fromkeys(names.values())
    )


class FusedQKV(Rule):
    """Split Megatron's fused QKV matrix into Hugging Face's three.

    With 4 query heads and 2 KV heads:

        Megatron  [q0 q1 k0 v0 | q2 q3 k1 v1]
        HF        q_proj [q0 q1 q2 q3]   k_proj [k0 k1]   v_proj [v0 v1]

    Give `q`, `k` and `v` the same name if HF has one matrix, `[q0 q1 q2 q3 k0 k1 v0 v1]`.

    >>> rule = FusedQKV(megatron="self_attention.linear_qkv", q="q_proj", k="k_proj", v="v_proj")
    """

    kind: str = "fused_qkv"
    q: str
    """The Hugging Face module of the queries. `k` and `v` may name the same module."""
    k: str
    v: str
    bias: Expr = False
    """Whether the modules have biases."""
    query_dim: Expr = "head_dim"
    """The number of rows in one query head."""
    value_dim: Expr = "head_dim"
    """The number of rows in one value head."""
    transposed: bool = False
    """Hugging Face stores the weights as `[in, out]`."""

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
    """Split the first matrix of a gated MLP into its gate and up projections.

    With two TP ranks:

        ranks     [g0 g1 u0 u1] [g2 g3 u2 u3]
        Megatron  [g0 g1 g2 g3 u0 u1 u2 u3]
        HF        gate_proj [g0 g1 g2 g3]   up_proj [u0 u1 u2 u3]

    >>> rule = GateUp(megatron="mlp.linear_fc1", gate="mlp.gate_proj", up="mlp.up_proj")
    """

    kind: str = "gate_up"
    gate: str
    """The Hugging Face module of the gate. `up` may name the same module."""
    up: str
    width: Expr = "intermediate_size"
    """The number of gate rows."""
    bias: Expr = False
    """Whether the modules have biases."""

    def links(self, scope: Scope) -> Iterator[Link]:
        return Fused.model_construct(
            megatron=self.megatron,
            sections={"gate": self.width, "up": self.width},
            modules=_modules({"gate": self.gate, "up": self.up}),
            bias=self.bias,
        ).links(scope)
