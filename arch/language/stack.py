"""A run of layers."""

from collections.abc import Iterable, Iterator

from unshard.arch.language.expr import MOST_LAYERS, Expr
from unshard.arch.language.links import Layer, Link
from unshard.arch.language.rules import Rule, Rules, apply, check_count
from unshard.arch.language.scope import Scope, was_asked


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
        layers = each_layer(self.rules, scope, scope.size(self.count, MOST_LAYERS))
        for number, (here, links) in enumerate(layers):
            hf = layer_name(self.hf, number, here)
            layer = Layer(self.megatron, number, self.stacked)
            yield from (link.under(layer.prefix, hf, layer) for link in links)


def each_layer(
    rules: Iterable[Rule], scope: Scope, count: int
) -> Iterator[tuple[Scope, list[Link]]]:
    """Rules that never ask which layer they are in are worked out only for the first."""
    links: list[Link] = []
    varies = True
    for number in range(count):
        here = scope.at(layer=number)
        if varies:
            links = list(apply(rules, here))
            varies = was_asked(here, "layer")
            if not varies:
                check_count(len(links) * count)
        yield here, links


def layer_name(prefix: str, number: int, scope: Scope) -> str:
    """What the HF names in the scope's layer start with."""
    return f"{scope.text(prefix)}." if "{" in prefix else f"{prefix}.{number}."
