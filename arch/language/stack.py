"""A run of layers."""

from collections.abc import Iterator

from unshard.arch.language.expr import MOST_LAYERS, Expr
from unshard.arch.language.links import Layer, Link
from unshard.arch.language.rules import Rule, Rules, apply
from unshard.arch.language.scope import Scope


class Stack(Rule):
    """Layers `<megatron>.<n>`, whose rules see their number as `layer`."""

    kind: str = "stack"
    hf: str
    """HF's layers are `<hf>.<n>`, unless this holds an `{expression}` for their number."""
    count: Expr
    rules: Rules
    stacked: bool | None = None
    """Whether `torch_dist` has one key for all layers; by default, if they are alike."""

    def links(self, scope: Scope) -> Iterator[Link]:
        for number in range(scope.size(self.count, MOST_LAYERS)):
            here, layer = scope.at(layer=number), Layer(self.megatron, number, self.stacked)
            hf = layer_name(self.hf, here)
            yield from (link.under(layer.prefix, hf, layer) for link in apply(self.rules, here))


def layer_name(prefix: str, scope: Scope) -> str:
    """What the HF names in the scope's layer start with."""
    return f"{scope.text(prefix)}." if "{" in prefix else f"{prefix}.{scope['layer']}."
