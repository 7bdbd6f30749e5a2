"""A spec: all that unshard knows about one family, as frozen data."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from unshard.arch.errors import UnshardError
from unshard.arch.language import linking
from unshard.arch.language.data import Table
from unshard.arch.language.expr import MOST_LAYERS, Expr
from unshard.arch.language.links import Link
from unshard.arch.language.parts import Naming, Part, Producer
from unshard.arch.language.rules import Rules
from unshard.arch.language.scope import Scope

FORMAT_VERSION = 2
HeadKind = Literal["lm", "token", "sequence"]
CLASS_ENDINGS: dict[HeadKind, str] = {
    "lm": "ForCausalLM",
    "token": "ForTokenClassification",
    "sequence": "ForSequenceClassification",
}
_TABLES = (
    *("defaults", "synonyms", "values", "loaded_names", "mtp_copies"),
    *("settings", "expects", "from_run", "needs", "renames", "dist_keys"),
)
_RULES = "model", "layer", "mtp"


class Spec(BaseModel):
    """One family's names, rules and config fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    name: str = Field(min_length=1)
    """The short name, which is also HF's `model_type` unless that is given."""
    model_type: str = ""
    classes: str
    """What HF's class names start with: `Llama` for `LlamaForCausalLM`."""
    class_names: Table[str] = {}
    """Kind of head -> its whole class name, where that has another form."""
    shares_classes: bool = False
    """Its classes and `model_type` are another spec's, so it answers to its name alone."""
    overrides: bool = False
    """This spec takes its names from any other spec that claims them."""

    defaults: Table[Any] = {}
    """What an absent config field means."""
    synonyms: Table[str] = {}
    """Config fields that go by a second name."""
    values: Table[Expr] = {}
    """Names for expressions. Inside its own definition, a name means the config's field."""

    model: Rules = ()
    """Rules that apply once."""
    layer: Rules = ()
    """Rules for each of `num_hidden_layers`."""
    layer_prefix: str = "model.layers"
    """What HF's layers are under."""
    zero_centered: bool = False
    """HF stores the scale of every `Norm` minus one."""
    rotary_interleaved: bool = False
    """HF's model rotates adjacent channels, not the two halves of a head."""
    loaded_names: Table[str] = {}
    """A layer's tensors that transformers renames on loading: name on disk -> name in memory."""
    hf_only: tuple[str, ...] = ()
    """Globs of HF names that have no place in the Megatron model."""
    hf_only_switch: str = ""
    """The config field that makes HF's model build those. Without them, it is set to false."""

    mtp: Rules = ()
    """What a multi-token-prediction layer holds besides an ordinary layer."""
    mtp_count: str = "num_nextn_predict_layers"
    """The config field that counts such layers."""
    mtp_prefix: str | None = None
    """The HF module that `mtp` is under; by default, a further layer after the last."""
    mtp_layer_prefix: str | None = None
    """That of its ordinary layer; by default the same, and with "" it has none."""
    mtp_copies: Table[Literal["embedding", "lm_head"]] = {}
    """Tensors that HF repeats inside each such layer."""

    text: Part | None = None
    """The language model of a multimodal family, which then has the layers and the settings."""
    parts: tuple[Part, ...] = ()
    """Its towers and projectors."""

    namings: tuple[Naming, ...] = ()
    """What other producers do differently."""
    producers: tuple[Producer, ...] = ()
    """Those that need no naming; by default, all that none names."""
    renames: Table[str] = {}
    """Pieces of the rules' Megatron names -> what the model calls them."""
    sublayers: tuple[tuple[str, ...], ...] = ()
    """Megatron makes several layers of each, with these modules in turn."""
    stacked: Expr | None = None
    """Whether `torch_dist` has one key for all layers; by default, if they are alike."""
    dist_keys: Table[str] = {}
    """A layer's module -> its key in `torch_dist`, where that is not the usual one."""

    settings: Table[str] = {}
    """Config field -> the Megatron setting that it equals."""
    expects: Table[Expr] = {}
    """Megatron setting -> the value that this config stands for. `run` is the recorded one."""
    exhaustive: bool = False
    """Those two name all its features, so a run with any other is refused, not only reported."""
    from_run: Table[Expr] = {}
    """Config field -> an expression over Megatron's settings, for a run that has no config."""
    derivable: bool = True
    """Whether `settings` and `from_run` give every field that affects the logits."""
    needs: Table[str] = {}
    """A condition on the config, without which no Megatron model matches it -> why."""

    @model_validator(mode="before")
    @classmethod
    def _read_version(cls, data: Any) -> Any:
        """Version 2 only added fields, so version 1, which may be unmarked, needs no change."""
        if not isinstance(data, Mapping) or "format_version" not in data:
            return data
        check_version(data["format_version"])
        return {key: value for key, value in data.items() if key != "format_version"}

    @model_serializer(mode="wrap")
    def _write_version(self, fields: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **fields(self)}

    def derive(self, name: str, *, without: tuple[str, ...] = (), **changes: Any) -> "Spec":
        """A family, as its difference from this one.

        Tables are merged. A rule replaces those with the same `megatron` name, or is added, and a
        part likewise by its `name`. `without` names inherited rules, parts and entries to drop.
        """
        fields: dict[str, Any] = dict(self) | {
            "name": name,
            "overrides": False,
            "exhaustive": False,
        }
        # With no classes of its own it is, to transformers, still its parent.
        if "classes" in changes:
            fields |= {"model_type": "", "class_names": {}, "shares_classes": False}
        else:
            shares = not changes.get("overrides")
            fields |= {"model_type": self.hf_model_type, "shares_classes": shares}
        known = {rule.megatron for group in _RULES for rule in fields[group]}
        known = known.union((part.name for part in self.parts), *(fields[t] for t in _TABLES))
        if unknown := set(without) - known:
            raise ValueError(f"{self.name} has no rule or entry {', '.join(sorted(unknown))}")
        own = Spec.model_validate({"name": name, "classes": self.classes, **changes})
        fields |= {field: getattr(own, field) for field in changes}
        for table in _TABLES:
            kept = {key: item for key, item in getattr(self, table).items() if key not in without}
            fields[table] = kept | getattr(own, table)
        for group, key in *((group, "megatron") for group in _RULES), ("parts", "name"):
            gone = {*without, *(getattr(item, key) for item in getattr(own, group))}
            inherited = (item for item in getattr(self, group) if getattr(item, key) not in gone)
            fields[group] = (*inherited, *getattr(own, group))
        return Spec.model_validate(fields)

    @property
    def hf_model_type(self) -> str:
        return self.model_type or self.name

    def hf_class(self, head: HeadKind = "lm") -> str:
        return self.class_names.get(head) or self.classes + CLASS_ENDINGS[head]

    @property
    def language(self) -> "Spec":
        """The spec of its language model: its own, unless it is multimodal."""
        return self.text.spec.language if self.text and self.text.spec else self

    def language_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.text and self.text.spec:
            return self.text.spec.language_config(self.text.config_in(config))
        return config

    def scope(self, config: Mapping[str, Any]) -> Scope:
        """Of its language model."""
        return self.language.own_scope(self.language_config(config))

    def own_scope(self, config: Mapping[str, Any]) -> Scope:
        fields = dict(config)
        for name, other in self.synonyms.items():
            if fields.get(name) is None and fields.get(other) is not None:
                fields[name] = fields[other]
            elif fields.get(other) not in (None, fields.get(name)):
                raise UnshardError(f"the config's {name} and {other} differ. Remove the wrong one.")
        return Scope({self.mtp_count: 0, **self.defaults, **fields}, self.values)

    def links(self, config: Mapping[str, Any], head: HeadKind = "lm") -> list[Link]:
        """Every link of the model that `config` describes, but for parts that have no spec."""
        return linking.links(self, config, {"head": head})

    def role_names(self, config: Mapping[str, Any]) -> dict[str, str]:
        """The HF names of the embedding and of every kind of head."""
        found = (linking.roles(self, config, head) for head in CLASS_ENDINGS)
        return {role: link.hf for roles in found for role, link in roles.items()}

    def unmet_needs(self, config: Mapping[str, Any]) -> list[str]:
        scope = self.scope(config)
        return [
            f"a {self.name} config needs `{need}` to match a Megatron model: {why}."
            for need, why in self.language.needs.items()
            if not scope.value(need)
        ]

    def mtp_layers(self, config: Mapping[str, Any]) -> int:
        scope, field = self.scope(config), self.language.mtp_count
        return scope.size(field, MOST_LAYERS) if self.language.mtp and scope[field] else 0


def check_version(version: object) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise UnshardError(
            f"its format_version is {version!r}, and this unshard reads the numbers up to "
            f"{FORMAT_VERSION}. Upgrade unshard, or correct the file."
        )


Part.model_rebuild()
Naming.model_rebuild()
