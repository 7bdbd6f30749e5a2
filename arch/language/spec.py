"""A spec: all that unshard knows about one family, as frozen data."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
)

from unshard.arch.language.errors import UnshardError
from unshard.arch.language.expr import Expr
from unshard.arch.language.links import Link
from unshard.arch.language.rules import Rule
from unshard.arch.language.scope import Scope

HeadKind = Literal["lm", "token", "sequence"]
CLASS_ENDINGS: dict[HeadKind, str] = {
    "lm": "ForCausalLM",
    "token": "ForTokenClassification",
    "sequence": "ForSequenceClassification",
}
MOST_LAYERS = 1 << 11
MOST_LINKS = 2_000_000

V = TypeVar("V")


class _FrozenDict(dict[str, Any]):
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a spec is frozen; use derive() to make a changed one")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _FrozenDict, (dict(self),)


def _kinds(parent: Any) -> Iterator[type[Rule]]:
    for child in parent.__subclasses__():
        yield child
        yield from _kinds(child)


def _rule(data: Any) -> Any:
    """A rule given as plain data becomes the class that its `kind` names."""
    if not isinstance(data, Mapping):
        return data
    kinds: dict[str, type[Rule]] = {}
    for kind in _kinds(Rule):
        kinds.setdefault(str(kind.model_fields["kind"].default), kind)
    if (name := str(data.get("kind"))) not in kinds:
        raise ValueError(f"a rule's `kind` is one of {', '.join(sorted(kinds))}; got {name}")
    return kinds[name].model_validate(data)


Table = Annotated[dict[str, V], AfterValidator(_FrozenDict)]
Rules = tuple[Annotated[SerializeAsAny[Rule], BeforeValidator(_rule)], ...]
_TABLES = (
    *("defaults", "synonyms", "values", "loaded_names", "mtp_copies"),
    *("settings", "expects", "from_run", "needs"),
)


class Spec(BaseModel):
    """One family's names, rules and config fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    name: str = Field(min_length=1)
    """The short name, which is also HF's `model_type` unless that is given."""
    model_type: str = ""
    classes: str
    """What HF's class names start with: `Llama` for `LlamaForCausalLM`."""
    shares_classes: bool = False
    """Its classes and `model_type` are another spec's, so it answers to its name alone."""
    overrides: bool = False
    """This spec takes its names from any other spec that claims them."""

    defaults: Table[Any] = {}
    """What an absent config field means."""
    synonyms: Table[str] = {}
    """Config fields that go by a second name."""
    values: Table[Expr] = {}
    """Names for expressions over the config."""

    model: Rules = ()
    layer: Rules = ()
    layer_prefix: str = "model.layers"
    loaded_names: Table[str] = {}
    """A layer's tensors that transformers renames on loading: name on disk -> name in memory."""
    mtp: Rules = ()
    """What a multi-token-prediction layer holds besides an ordinary layer."""
    mtp_copies: Table[Literal["embedding", "lm_head"]] = {}
    """Tensors that HF repeats inside each such layer."""

    settings: Table[str] = {}
    """Config field -> the Megatron setting that it equals."""
    expects: Table[Expr] = {}
    """Megatron setting -> the value that this config stands for."""
    from_run: Table[Expr] = {}
    """Config field -> an expression over Megatron's settings, for a run that has no config."""
    derivable: bool = True
    """Whether `settings` and `from_run` give every field that affects the logits."""
    needs: Table[str] = {}
    """A condition on the config, without which no Megatron model matches it -> why."""

    def derive(self, name: str, *, without: tuple[str, ...] = (), **changes: Any) -> "Spec":
        """A family, as its difference from this one.

        Tables are merged. A rule replaces those with the same `megatron` name, or is added.
        `without` names inherited rules and table entries to drop.
        """
        fields: dict[str, Any] = dict(self) | {"name": name, "overrides": False}
        # With no classes of its own it is, to transformers, still its parent.
        fields["model_type"] = "" if "classes" in changes else self.hf_model_type
        fields["shares_classes"] = "classes" not in changes and not changes.get("overrides")
        known = {rule.megatron for rule in (*self.model, *self.layer, *self.mtp)}
        if unknown := set(without) - known.union(*(fields[table] for table in _TABLES)):
            raise ValueError(f"{self.name} has no rule or entry {', '.join(sorted(unknown))}")
        own = Spec.model_validate({"name": name, "classes": self.classes, **changes})
        fields |= {field: getattr(own, field) for field in changes}
        for table in _TABLES:
            kept = {key: item for key, item in getattr(self, table).items() if key not in without}
            fields[table] = kept | getattr(own, table)
        for group in ("model", "layer", "mtp"):
            gone = {*without, *(rule.megatron for rule in getattr(own, group))}
            inherited = (rule for rule in getattr(self, group) if rule.megatron not in gone)
            fields[group] = (*inherited, *getattr(own, group))
        return Spec.model_validate(fields)

    @property
    def hf_model_type(self) -> str:
        return self.model_type or self.name

    def hf_class(self, head: HeadKind = "lm") -> str:
        return self.classes + CLASS_ENDINGS[head]

    def scope(self, config: Mapping[str, Any]) -> Scope:
        fields = dict(config)
        for name, other in self.synonyms.items():
            if fields.get(name) is None and fields.get(other) is not None:
                fields[name] = fields[other]
            elif fields.get(other) not in (None, fields.get(name)):
                raise UnshardError(f"the config's {name} and {other} differ. Remove the wrong one.")
        return Scope({"num_nextn_predict_layers": 0, **self.defaults, **fields}, self.values)

    def links(self, config: Mapping[str, Any], head: HeadKind = "lm") -> list[Link]:
        """Every link of the model that `config` describes."""
        scope = self.scope(config).at(head=head)
        layers = scope.size("num_hidden_layers", MOST_LAYERS)
        links = list(_apply(self.model, scope))
        for layer in range(layers + self.mtp_layers(config)):
            here, hf = scope.at(layer=layer), f"{self.layer_prefix}.{layer}."
            megatron = f"decoder.layers.{layer}."
            if layer >= layers:
                megatron = f"mtp.layers.{layer - layers}."
                links += (link.under(megatron, hf) for link in _apply(self.mtp, here))
                megatron += "transformer_layer."
            links += (link.under(megatron, hf) for link in _apply(self.layer, here))
            if len(links) > MOST_LINKS:
                raise UnshardError(f"the config implies over {MOST_LINKS:,} tensors. Correct it.")
        return links

    def role_names(self, config: Mapping[str, Any]) -> dict[str, str]:
        """The HF names of the embedding and of every kind of head."""
        scopes = (self.scope(config).at(head=head, num_labels=1) for head in CLASS_ENDINGS)
        return {link.role: link.hf for at in scopes for link in _apply(self.model, at) if link.role}

    def unmet_needs(self, config: Mapping[str, Any]) -> list[str]:
        scope = self.scope(config)
        return [
            f"a {self.name} config needs `{need}` to match a Megatron model: {why}."
            for need, why in self.needs.items()
            if not scope.value(need)
        ]

    def mtp_layers(self, config: Mapping[str, Any]) -> int:
        scope = self.scope(config)
        promised = self.mtp and scope["num_nextn_predict_layers"]
        return scope.size("num_nextn_predict_layers", MOST_LAYERS) if promised else 0


def _apply(rules: tuple[Rule, ...], scope: Scope) -> Iterator[Link]:
    for rule in rules:
        if scope.value(rule.when):
            yield from rule.links(scope)
