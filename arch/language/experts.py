"""The rule kinds of routed experts. Megatron's side is `<megatron>.<expert>.linear_fc{1,2}`."""

from collections.abc import Iterator
from typing import Any

from unshard.arch.language.expr import Expr
from unshard.arch.language.links import COLUMN, REPLICATED, ROW, Cut, Link, Shape
from unshard.arch.language.rules import Rule, parameters
from unshard.arch.language.scope import MOST_EXPERTS, Scope


def _matrices(rule: Rule, expert: int, width: int, hidden: int, gated: bool) -> list[Link]:
    """An expert's gate, up and down rows, or its up and down, with HF's side still to be named."""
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
    """What an expert's share of a stacked tensor is called in files that hold them one by one."""
    return f"{link.hf.rpartition('.')[0]}.{link.expert}.{link.part or 'down'}_proj.weight"


class Experts(Rule):
    """MLPs that HF stores one by one, as `<hf>.<expert>.<gate|up|down>.weight`."""

    kind: str = "experts"
    hf: str
    width: Expr
    gate: str = "gate_proj"
    """Empty if they have no gate."""
    up: str = "up_proj"
    down: str = "down_proj"
    loaded_as: str = "mlp.experts"
    """The module in which transformers 5 fuses them, which is what FSDP saves."""
    hidden: Expr = "hidden_size"

    def links(self, scope: Scope) -> Iterator[Link]:
        width, hidden = scope.size(self.width), scope.size(self.hidden)
        places = [(self.gate, "gate_up_proj", 0, 2), (self.up, "gate_up_proj", 1, 2)]
        places = places if self.gate else [(self.up, "up_proj", 0, 1)]
        places.append((self.down, "down_proj", 0, 1))
        loaded = [
            (f"{self.loaded_as}.{fused}", share, shares) for _, fused, share, shares in places
        ]
        for expert in scope.experts():
            links = _matrices(self, expert, width, hidden, bool(self.gate))
            for link, (module, *_), place in zip(links, places, loaded):
                yield link._replace(hf=f"{self.hf}.{expert}.{module}.weight", loaded_as=place)


class StackedExperts(Rule):
    """Gated MLPs that HF stacks as `[experts, out, in]`.

    Give `gate` and `up` one name if one tensor holds each expert's gate rows, then its up rows.
    """

    kind: str = "stacked_experts"
    gate: str
    up: str
    down: str
    width: Expr
    transposed: bool = False
    """They are `[experts, in, out]`."""

    def links(self, scope: Scope) -> Iterator[Link]:
        width, hidden = scope.size(self.width), scope.size("hidden_size")
        count, fused = scope.size("num_experts", MOST_EXPERTS), self.gate == self.up
        for expert in scope.experts():
            links = _matrices(self, expert, width, hidden, gated=True)
            for link, name in zip(links, (self.gate, self.up, self.down)):
                shape = link.megatron_shape if fused else link.hf_shape
                yield link._replace(
                    hf=name,
                    hf_shape=(count, *(shape[::-1] if self.transposed else shape)),
                    put=link.take[0] if fused else link.put,
                    transposed=self.transposed,
                    slot=expert,
                )


class InterleavedExperts(Rule):
    """Gated MLPs that HF stacks as `[experts, in, out]`, with gate and up columns alternating."""

    kind: str = "interleaved_experts"
    gate_up: str
    down: str
    width: Expr
    bias: Expr = False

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
