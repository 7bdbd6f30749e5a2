"""The rule for a numbered list of layers."""

from collections.abc import Iterable, Iterator

from unshard.arch.language.expr import MOST_LAYERS, Expr
from unshard.arch.language.links import Layer, Link
from unshard.arch.language.rules import Rule, Rules, apply, check_count
from unshard.arch.language.scope import Scope, was_asked


class Stack(Rule):
    """Map the layers `<megatron>.<n>`, whose rules see the number `n` as `layer`.

    >>> from unshard.arch import Norm
    >>> rules = (Norm(megatron="patch_norm", hf="norm"),)
    >>> stack = Stack(megatron="mergers", hf="merger_list", count=2, rules=rules)
    >>> [link.hf for link in stack.links(Scope({"hidden_size": 8}, {}))]
    ['merger_list.0.norm.weight', 'merger_list.1.norm.weight']
    """

    kind: str = "stack"
    hf: str
    """The Hugging Face layers are `<hf>.<n>`, unless this name has an `{expression}` for their
    number."""
    count: Expr
    """The number of layers."""
    rules: Rules
    """The rules of one layer."""
    stacked: bool | None = None
    """Whether `torch_dist` has one key for all layers. By default it does if they are alike."""

    def links(self, scope: Scope) -> Iterator[Link]:
        layers = each_layer(self.rules, scope, scope.size(self.count, MOST_LAYERS))
        for number, (here, links) in enumerate(layers):
            hf = layer_name(self.hf, number, here)
            layer = Layer(self.megatron, number, self.stacked)
            yield from (link.under(layer.prefix, hf, layer) for link in links)


def each_layer(
    rules: Iterable[Rule], scope: Scope, count: int
) -> Iterator[tuple[Scope, list[Link]]]:
    """Yield the scope and the links of each of `count` layers.

    If the rules never look up `layer`, all layers are alike and the first layer's links are reused.
    """
    links: list[Link] = []
    varies = True
    for number in range(count):
        here = scope.at(layer=number)
        if varies:
            links = list(apply(rules, here))
            varies = was_asked(here, "layer")
            if not varies:
                check_count(len(links) * count)
        scope.count_stacked(1 + sum(link.expert is None for link in links))
        yield here, links


def layer_name(prefix: str, number: int, scope: Scope) -> str:
    """Return the prefix of the HF names in one layer."""
    return f"{scope.text(prefix)}." if "{" in prefix else f"{prefix}.{number}."
