"""Turn a spec and a config into links: number the layers, place the parts, apply renames."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from unshard.arch.language.expr import MOST_LAYERS
from unshard.arch.language.links import REPLICATED, Layer, Link
from unshard.arch.language.parts import Part
from unshard.arch.language.rules import apply, within_limit
from unshard.arch.language.scope import Scope
from unshard.arch.language.stack import each_layer, layer_name
from unshard.arch.megatron.modules import DECODER, MTP, MTP_LAYER

if TYPE_CHECKING:
    from unshard.arch.language.spec import Spec

Config = Mapping[str, Any]


def links(
    spec: "Spec", config: Config, given: Config, one_expert: bool = False, layers: bool = True
) -> list[Link]:
    """Return the links of a model and of its parts that have a spec.

    Args:
        spec: The family.
        config: The model's Hugging Face config.
        given: Names that every part sees besides its own config, such as `head`.
        one_expert: Leave out every expert but the first.
        layers: Whether to include the layers, and not only the rules in `spec.model`.
    """
    given = {**{name: config[name] for name in ("num_labels",) if name in config}, **given}
    scope = spec.own_scope(config).at(**given)
    scope.one_expert = one_expert
    found = within_limit(_own_links(spec, config, scope) if layers else apply(spec.model, scope))
    for part in filter(None, (spec.text, *spec.parts)):
        if part.spec and scope.value(part.when):
            around = {name: value for name, value in config.items() if isinstance(value, dict)}
            own = part.config_in(config)
            # A part sees the other sub-configs, but no outer field that could pass for its own.
            around = {name: value for name, value in around.items() if name.endswith("_config")}
            inner = links(part.spec, {**around, **own}, given, one_expert, layers)
            moved = {start: scope.text(name) for start, name in part.moved.items()}
            found += _placed(part.model_copy(update={"moved": moved}), inner, part is spec.text)
    return list(_renamed(found, spec.renames)) if spec.renames else found


def sample(spec: "Spec", config: Config) -> list[Link]:
    """Return the links of a model with only its first expert, which show all names and cuts."""
    return links(spec, config, {"head": "lm"}, one_expert=True)


def roles(spec: "Spec", config: Config, head: str) -> dict[str, Link]:
    """Return the links of the embedding and the head, by their role."""
    found = links(spec, config, {"head": head, "num_labels": 1}, one_expert=True, layers=False)
    return {link.role: link for link in found if link.role}


def whole_parts(spec: "Spec", config: Config) -> list[Part]:
    """Return the parts that have no spec. Their links follow from the stored tensors."""
    scope = spec.own_scope(config)
    return [part for part in spec.parts if not part.spec and scope.value(part.when)]


def mtp_copies(spec: "Spec", config: Config) -> dict[str, str]:
    """Return the tensors that HF repeats inside MTP layers, each with its original's role."""
    language, found = spec.language, {}
    for scope in _mtp_scopes(language, spec.language_config(config), spec.scope(config)):
        for name, role in language.mtp_copies.items():
            name = _mtp_name(language.mtp_prefix, language, scope) + name
            found[spec.text.hf_name(name) if spec.text else name] = str(role)
    return found


def _own_links(spec: "Spec", config: Config, scope: Scope) -> Iterator[Link]:
    yield from apply(spec.model, scope)
    if not spec.layer:
        return
    for here, own in each_layer(spec.layer, scope, scope.size("num_hidden_layers", MOST_LAYERS)):
        hf, layers = layer_name(spec.layer_prefix, here["layer"], here), _layers(spec, here)
        prefixes = [layer.prefix for layer in layers]
        for link in own:
            index = _sublayer(spec, link) if spec.sublayers else 0
            yield link.under(prefixes[index], hf, layers[index])
    for here in _mtp_scopes(spec, config, scope):
        layer = Layer(MTP, here["depth"], False, _keys(spec, here))
        hf = _mtp_name(spec.mtp_prefix, spec, here)
        for link in apply(spec.mtp, here):
            yield link.under(layer.prefix, hf, layer)
        if spec.mtp_layer_prefix != "":
            hf = _mtp_name(spec.mtp_layer_prefix or spec.mtp_prefix, spec, here)
            for link in apply(spec.layer, here):
                sublayer = f"layers.{_sublayer(spec, link)}." if spec.sublayers else ""
                yield link.under(f"{layer.prefix}{MTP_LAYER}.{sublayer}", hf, layer)


def _layers(spec: "Spec", scope: Scope) -> list[Layer]:
    count, number = len(spec.sublayers), scope["layer"]
    if not count:
        stacked = None if spec.stacked is None else bool(scope.value(spec.stacked))
        return [Layer(DECODER, number, stacked, _keys(spec, scope))]
    keys = _keys(spec, scope)
    return [Layer(DECODER, number * count + index, False, keys) for index in range(count)]


def _sublayer(spec: "Spec", link: Link) -> int:
    module = link.megatron.partition(".")[0]
    return next((index for index, held in enumerate(spec.sublayers) if module in held), 0)


def _mtp_scopes(spec: "Spec", config: Config, scope: Scope) -> Iterator[Scope]:
    for depth in range(spec.mtp_layers(config) if spec.mtp else 0):
        yield scope.at(layer=scope.size("num_hidden_layers") + depth, depth=depth)


def _mtp_name(prefix: str | None, spec: "Spec", scope: Scope) -> str:
    if prefix is None:
        return layer_name(spec.layer_prefix, scope["layer"], scope)
    return prefix and f"{scope.text(prefix)}."


def _keys(spec: "Spec", scope: Scope) -> tuple[tuple[str, str], ...]:
    keys = ((module, scope.text(key)) for module, key in spec.dist_keys.items())
    return tuple((module, key) for module, key in keys if key)


def _placed(part: Part, found: list[Link], is_text: bool) -> Iterator[Link]:
    """Yield a part's links under the names that they have in the whole model."""
    prefix = f"{part.megatron}." if part.megatron else ""

    @cache
    def placed(layer: Layer) -> Layer:
        return layer._replace(stack=prefix + layer.stack)

    if part.whole:
        shapes = {link.hf: link.hf_shape for link in found if link.hf}
        found = [Link.whole(name, name, shape, cut=REPLICATED) for name, shape in shapes.items()]
    for link in found:
        hf, loaded, layer = link.hf, link.loaded_as, link.layer
        if hf and link.role not in ("score", "score_bias"):
            hf, loaded = part.hf_name(hf), loaded and (part.hf_name(loaded[0]), *loaded[1:])
        link = link._replace(
            megatron=prefix + link.megatron, hf=hf, loaded_as=loaded, layer=layer and placed(layer)
        )
        if not is_text:
            # A run's rotary and norm settings describe only its language model.
            link = link._replace(rotary=None, norm_offset=None, role="")
        yield link


def _renamed(found: list[Link], renames: Mapping[str, str]) -> Iterator[Link]:
    pieces = "|".join(map(re.escape, sorted(renames, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])({pieces})(?![^.])")

    def renamed(name: str) -> str:
        return pattern.sub(lambda piece: renames[piece[0]], name)

    for link in found:
        layer = link.layer and link.layer._replace(stack=renamed(link.layer.stack))
        yield link._replace(megatron=renamed(link.megatron), layer=layer)
