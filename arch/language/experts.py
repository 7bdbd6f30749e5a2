"""The rule kinds of routed experts. Megatron's side is `<megatron>.<expert>.linear_fc{1,2}`."""

from collections.abc import Iterator

from unshard.arch.language.expr import Expr
from unshard.arch.language.links import Link
from unshard.arch.language.rules import Rule, parameters
from unshard.arch.language.scope import Scope

MOST_EXPERTS = 1 << 13


class Experts(Rule):
    """Gated MLPs that HF stores one by one, as `<hf>.<expert>.<gate|up|down>.weight`."""

    kind: str = "experts"
    hf: str
    width: Expr
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    loaded_as: str = "mlp.experts"
    """The module in which transformers 5 fuses them, which is what FSDP saves."""

    def links(self, scope: Scope) -> Iterator[Link]:
        width, hidden = scope.size(self.width), scope.size("hidden_size")
        for expert in range(scope.size("num_experts", MOST_EXPERTS)):
            for half, module in enumerate((self.gate, self.up)):
                yield Link(
                    megatron=f"{self.megatron}.{expert}.linear_fc1.weight",
                    megatron_shape=(2 * width, hidden),
                    take=(range(half * width, (half + 1) * width),),
                    hf=f"{self.hf}.{expert}.{module}.weight",
                    hf_shape=(width, hidden),
                    put=range(width),
                    part="up" if half else "gate",
                    expert=expert,
                    loaded_as=(f"{self.loaded_as}.gate_up_proj", half, 2),
                )
            yield Link.whole(
                f"{self.megatron}.{expert}.linear_fc2.weight",
                f"{self.hf}.{expert}.{self.down}.weight",
                (hidden, width),
                expert=expert,
                loaded_as=(f"{self.loaded_as}.down_proj", 0, 1),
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
        experts, bias = scope.size("num_experts", MOST_EXPERTS), scope.value(self.bias)
        layers = ("fc1", self.gate_up, 2, width, hidden), ("fc2", self.down, 1, hidden, width)
        for linear, hf, shares, rows, columns in layers:
            for name, rest in parameters(columns, bias):
                for expert in range(experts):
                    for share in range(shares):
                        yield Link(
                            megatron=f"{self.megatron}.{expert}.linear_{linear}.{name}",
                            megatron_shape=(shares * rows, *rest),
                            take=(range(share * rows, (share + 1) * rows),),
                            hf=hf if name == "weight" else f"{hf}_bias",
                            hf_shape=(experts, *rest, shares * rows),
                            put=range(share, shares * rows, shares),
                            transposed=name == "weight",
                            slot=expert,
                            part="" if shares == 1 else "up" if share else "gate",
                            expert=expert,
                        )
