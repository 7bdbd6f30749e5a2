"""Rules for routed experts.

On Megatron's side, an expert is always `<megatron>.<expert>.linear_fc1` and `linear_fc2`. The rules
differ in how Hugging Face stores the experts.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from unshard.arch.language.expr import Expr
from unshard.arch.language.links import COLUMN, REPLICATED, ROW, Cut, Link, Shape
from unshard.arch.language.rules import Rule, parameters
from unshard.arch.language.scope import MOST_EXPERTS, Scope


def _matrices(rule: Rule, expert: int, width: int, hidden: int, gated: bool) -> list[Link]:
    """Return the links of an expert's gate (if any), up and down rows, without HF names."""
    first, second = (f"{rule.megatron}.{expert}.linear_fc{n}.weight" for n in (1, 2))
    down = Link.whole(second, "", (hidden, width), expert=expert, cut=ROW)
    if not gated:
        return [Link.whole(first, "", (width, hidden), expert=expert, cut=COLUMN), down]
    gate = Link(
        megatron=first,
        megatron_shape=(2 * width, hidden),
        take=(range(width),),
        hf="",
        hf_shape=(width, hidden),
        put=range(width),
        part="gate",
        expert=expert,
        cut=Cut.gated(width),
    )
    return [gate, gate._replace(take=(range(width, 2 * width),), part="up"), down]


def name_apart(link: Link) -> str:
    """Return the name of an expert's slice of a stacked tensor, in files that do not stack."""
    return f"{link.hf.rpartition('.')[0]}.{link.expert}.{link.part or 'down'}_proj.weight"


class Experts(Rule):
    """Map experts that Hugging Face stores one by one, as `<hf>.<expert>.<module>.weight`.

    >>> rule = Experts(megatron="mlp.experts", hf="mlp.experts", width="moe_intermediate_size")
    """

    kind: str = "experts"
    hf: str
    """The Hugging Face module that holds the experts."""
    width: Expr
    """The intermediate size of one expert."""
    gate: str = "gate_proj"
    """The name of an expert's gate projection, or "" if the experts have no gate."""
    up: str = "up_proj"
    down: str = "down_proj"
    loaded_as: str = "mlp.experts"
    """The module in which transformers 5 stacks the experts in memory, as FSDP saves them."""
    hidden: Expr = "hidden_size"
    """The size of an expert's input and output."""
    first: Expr = 0
    """The number that Hugging Face gives the first expert, if the layer has several pools."""

    def links(self, scope: Scope) -> Iterator[Link]:
        sizes = scope.size(self.width), scope.size(self.hidden)
        return iter(_links_apart(self, *sizes, scope.experts(), scope.value(self.first)))


@lru_cache(maxsize=4)
def _links_apart(rule: Experts, width: int, hidden: int, experts: range, first: int) -> list[Link]:
    """Return the links of one layer's experts. They are cached, since all layers have the same."""
    places = [(rule.gate, "gate_up_proj", 0, 2), (rule.up, "gate_up_proj", 1, 2)]
    places = places if rule.gate else [(rule.up, "up_proj", 0, 1)]
    places.append((rule.down, "down_proj", 0, 1))
    loaded = [(f"{rule.loaded_as}.{fused}", share, shares) for _, fused, share, shares in places]
    found = []
    for number, expert in enumerate(experts, first):
        links = _matrices(rule, expert, width, hidden, bool(rule.gate))
        for link, (module, *_), place in zip(links, places, loaded):
            found.append(link._replace(hf=f"{rule.hf}.{number}.{module}.weight", loaded_as=place))
    return found


class StackedExperts(Rule):
    """Map gated experts that Hugging Face stacks as `[experts, out, in]`.

        Megatron  0.linear_fc1 [g0 u0]   1.linear_fc1 [g1 u1]
        HF        gate [[g0] [g1]]   up [[u0] [u1]],   or with one name  [[g0 u0] [g1 u1]]

    >>> names = {"gate": "experts.gate_up", "up": "experts.gate_up", "down": "experts.down"}
    >>> rule = StackedExperts(megatron="mlp.experts", width="moe_intermediate_size", **names)
    """

    kind: str = "stacked_experts"
    gate: str
    """The Hugging Face tensor of the gates. `up` may name the same tensor."""
    up: str
    down: str
    width: Expr
    """The intermediate size of one expert."""
    transposed: bool = False
    """The tensors are `[experts, in, out]`."""
    alternating: bool = False
    """In the one tensor of gate and up rows, the two kinds of row alternate."""
    hidden: Expr = "hidden_size"
    """The size of an expert's input and output."""

    def links(self, scope: Scope) -> Iterator[Link]:
        width, hidden = scope.size(self.width), scope.size(self.hidden)
        count, fused = scope.size("num_experts", MOST_EXPERTS), self.gate == self.up
        for expert in scope.experts():
            links = _matrices(self, expert, width, hidden, gated=True)
            for link, name in zip(links, (self.gate, self.up, self.down)):
                shape = link.megatron_shape if fused else link.hf_shape
                put = link.take[0] if fused else link.put
                if self.alternating and link.part:
                    put = range(("gate", "up").index(link.part), 2 * width, 2)
                yield link._replace(
                    hf=name,
                    hf_shape=(count, *(shape[::-1] if self.transposed else shape)),
                    put=put,
                    transposed=self.transposed,
                    slot=expert,
                )


class InterleavedExperts(Rule):
    """Map gated experts that Hugging Face stacks as `[experts, in, out]`, alternating gate and up.

    For one expert:

        Megatron  rows     [g0 g1 g2 u0 u1 u2]
        HF        columns  [g0 u0 g1 u1 g2 u2]

    >>> names = {"gate_up": "experts.gate_up_proj", "down": "experts.down_proj"}
    >>> rule = InterleavedExperts(megatron="mlp.experts", width="intermediate_size", **names)
    """

    kind: str = "interleaved_experts"
    gate_up: str
    down: str
    width: Expr
    """The intermediate size of one expert."""
    bias: Expr = False
    """Whether the experts have biases, which are named `<tensor>_bias`."""

    def links(self, scope: Scope) -> Iterator[Link]:
        width, hidden = scope.size(self.width), scope.size("hidden_size")
        count, bias = scope.size("num_experts", MOST_EXPERTS), scope.value(self.bias)
        for expert in scope.experts():
            for link in _matrices(self, expert, width, hidden, gated=True):
                rows, columns = link.megatron_shape
                stack = self.gate_up if link.part else self.down
                put = range(link.part == "up", rows, 2) if link.part else link.put
                for name, rest in parameters((columns,), bias):
                    shape: Shape = rows, *rest
                    traits: dict[str, Any] = {} if rest or link.part else {"cut": REPLICATED}
                    yield link._replace(
                        megatron=link.megatron.removesuffix("weight") + name,
                        megatron_shape=shape,
                        hf=stack if rest else f"{stack}_bias",
                        hf_shape=(count, *shape[::-1]),
                        put=put,
                        transposed=bool(rest),
                        slot=expert,
                        **traits,
                    )
