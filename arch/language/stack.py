"""A run of layers."""

from collections.abc import Iterable, Iterator

from unshard.arch.language.expr import MOST_LAYERS, Expr
from unshard.arch.language.links import Layer, Link
from unshard.arch.language.rules import MOST_LINKS, Rule, Rules, apply, check_count
from unshard.arch.language.scope import SAMPLE, Scope, was_asked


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
    varies, counted = True, False
    for number in range(count):
        here = scope.at(layer=number)
        if varies:
            links = list(apply(rules, here))
            varies = was_asked(here, "layer")
            if not varies:
                check_count(len(links) * count)
            elif not counted and len(links) * count > MOST_LINKS:
                _count_ahead(rules, scope, count)
                counted = True
        yield here, links


def _count_ahead(rules: Iterable[Rule], scope: Scope, count: int) -> None:
    """Making links up to the limit takes half a minute, so one expert stands for a layer's."""
    total = 0
    for number in range(count):
        here = scope.at(layer=number)
        experts = [link.expert for link in apply(rules, here.at(**{SAMPLE: True}))]
        total += len(experts)
        if set(experts) - {None} == {0} and "num_experts" in here:
            total += experts.count(0) * (len(here.experts()) - 1)
        check_count(total)


def layer_name(prefix: str, number: int, scope: Scope) -> str:
    """What the HF names in the scope's layer start with."""
    return f"{scope.text(prefix)}." if "{" in prefix else f"{prefix}.{number}."
