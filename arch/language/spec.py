"""The spec: everything that unshard knows about one family, as immutable data."""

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

FORMAT_VERSION = 3
HeadKind = Literal["lm", "token", "sequence"]
CLASS_ENDINGS: dict[HeadKind, str] = {
    "lm": "ForCausalLM",
    "token": "ForTokenClassification",
    "sequence": "ForSequenceClassification",
}
_TABLES = (
    *("defaults", "synonyms", "values", "loaded_names", "mtp_copies", "hf_forms"),
    *("settings", "expects", "from_run", "needs", "renames", "dist_keys"),
)
_RULES = "model", "layer", "mtp"


class Spec(BaseModel):
    """One family's names, config fields and rules.

    Most families are written with `derive`, as a difference from a built-in family:

    >>> from unshard.arch.families.llama import LLAMA
    >>> heron = LLAMA.derive("heron", classes="Heron", values={"qk_norm": True})
    >>> heron.hf_class()
    'HeronForCausalLM'
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    # Identity

    name: str = Field(min_length=1)
    """The family's short name, which `--arch` takes."""
    model_type: str = ""
    """The `model_type` in its Hugging Face configs, if that differs from `name`."""
    classes: str
    """The start of its Hugging Face class names: `Llama` for `LlamaForCausalLM`."""
    class_names: Table[str] = {}
    """Maps a kind of head (`lm`, `token`, `sequence`) to a class name of another form."""
    shares_classes: bool = False
    """Another spec owns the classes and the `model_type`, so only `name` selects this spec."""
    overrides: bool = False
    """This spec wins over any other spec that claims the same names."""

    # Config

    defaults: Table[Any] = {}
    """The values of config fields that a config may leave out."""
    synonyms: Table[str] = {}
    """Maps a config field to a second name that configs use for it."""
    values: Table[Expr] = {}
    """Named expressions. Inside its own definition, a name means the config's field."""
    settings: Table[str] = {}
    """Maps a config field to the Megatron setting that must equal it."""
    expects: Table[Expr] = {}
    """Maps a Megatron setting to the value that the config implies. `run` is the run's value."""
    from_run: Table[Expr] = {}
    """Maps a config field to an expression over Megatron's settings, for runs with no config."""
    derivable: bool = True
    """Whether `settings` and `from_run` give every config field that affects the logits."""
    needs: Table[str] = {}
    """Maps a condition that a config must meet for Megatron to build the model to the reason."""

    # Tensors

    model: Rules = ()
    """The rules that apply once, outside the layers."""
    layer: Rules = ()
    """The rules that apply to each of the `num_hidden_layers` layers."""
    layer_prefix: str = "model.layers"
    """The Hugging Face module that holds the layers."""
    zero_centered: bool = False
    """Hugging Face stores the scale of every `Norm` minus one."""
    rotary_interleaved: bool = False
    """The Hugging Face model rotates adjacent channels, not the two halves of a head."""
    loaded_names: Table[str] = {}
    """Maps a layer's tensor on disk to its name in memory, if unshard does not know the class."""
    hf_only: tuple[str, ...] = ()
    """Globs of Hugging Face tensors that the Megatron model does not have."""
    hf_only_switch: str = ""
    """The config field that makes HF build the `hf_only` tensors. It is false without them."""
    unsaved: tuple[str, ...] = ()
    """Globs of Hugging Face tensors that a producer does not save, and that `--base` supplies."""
    hf_forms: Table[bool] = {}
    """Switches for what repositories store differently, each with its usual state. Rules read them
    like config fields, and a repository's tensor names set them. Each of `mtp_copies` is one."""
    text: Part | None = None
    """The language model of a multimodal family. That part has the layers and the settings."""
    parts: tuple[Part, ...] = ()
    """The towers and projectors of a multimodal family."""

    # Multi-token prediction

    mtp: Rules = ()
    """The rules for what a multi-token-prediction (MTP) layer adds to an ordinary layer."""
    mtp_count: str = "num_nextn_predict_layers"
    """The config field that counts the MTP layers."""
    mtp_prefix: str | None = None
    """The Hugging Face module of the `mtp` rules. By default it is a layer after the last."""
    mtp_layer_prefix: str | None = None
    """The module of the MTP layer's ordinary layer: `mtp_prefix` by default, "" if it has none."""
    mtp_lists: tuple[str, ...] = ()
    """The config's lists by layer that go on for the MTP layers, and shrink when those are gone."""
    mtp_copies: Table[Literal["embedding", "lm_head"]] = {}
    """The tensors that Hugging Face repeats inside each MTP layer, each with its original."""

    # Producers

    namings: tuple[Naming, ...] = ()
    """What other producers build differently."""
    producers: tuple[Producer, ...] = ()
    """The producers that build the spec's own form. By default, all that no naming lists."""
    renames: Table[str] = {}
    """Maps a piece of the rules' Megatron names to the name that the model uses."""
    sublayers: tuple[tuple[str, ...], ...] = ()
    """If Megatron makes several layers of each HF layer: the modules in each of them."""
    stacked: Expr | None = None
    """Whether `torch_dist` has one key for all layers. By default it does if they are alike."""
    dist_keys: Table[str] = {}
    """Maps a layer's module to its key in `torch_dist`, if that is not the usual key."""

    @model_validator(mode="before")
    @classmethod
    def _read_version(cls, data: Any) -> Any:
        """Check and remove `format_version`, and the `exhaustive` that versions 1 and 2 had."""
        if not isinstance(data, Mapping):
            return data
        check_version(data.get("format_version", 1))
        return {k: value for k, value in data.items() if k not in ("format_version", "exhaustive")}

    @model_serializer(mode="wrap")
    def _write_version(self, fields: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **fields(self)}

    def derive(self, name: str, *, without: tuple[str, ...] = (), **changes: Any) -> "Spec":
        """Return a new family that differs from this one by `changes`.

        Args:
            name: The new family's name.
            without: The inherited rules (by `megatron` name), parts and table entries to drop.
            changes: Fields of `Spec`. A table is merged with the inherited table. A rule replaces
                the inherited rules with the same `megatron` name, and a part replaces the part
                with the same `name`. Any other field replaces the inherited value.
        """
        fields: dict[str, Any] = dict(self) | {"name": name, "overrides": False}
        # To transformers, a family without classes of its own is still its parent.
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
        fields |= {field: getattr(own, field) for field in own.model_fields_set & changes.keys()}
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
        """Return the `model_type` of the family's Hugging Face configs."""
        return self.model_type or self.name

    def hf_class(self, head: HeadKind = "lm") -> str:
        """Return the name of the Hugging Face class that has this kind of head."""
        return self.class_names.get(head) or self.classes + CLASS_ENDINGS[head]

    @property
    def language(self) -> "Spec":
        """Return the spec of the language model, which is this spec unless it is multimodal."""
        return self.text.spec.language if self.text and self.text.spec else self

    def language_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the language model's config, given the whole model's config."""
        if self.text and self.text.spec:
            return self.text.spec.language_config(self.text.config_in(config))
        return config

    def scope(self, config: Mapping[str, Any]) -> Scope:
        """Return the scope of the language model, given the whole model's config."""
        return self.language.own_scope(self.language_config(config))

    def own_scope(self, config: Mapping[str, Any]) -> Scope:
        """Return the scope in which this spec's own expressions are evaluated."""
        fields = dict(config)
        for name, other in self.synonyms.items():
            if fields.get(name) is None and fields.get(other) is not None:
                fields[name] = fields[other]
            elif fields.get(other) not in (None, fields.get(name)):
                raise UnshardError(f"the config's {name} and {other} differ. Remove the wrong one.")
        fields = {self.mtp_count: 0, **self.defaults, **fields, **self.hf_forms}
        return Scope(fields, self.values, zero_centered=self.zero_centered)

    def links(self, config: Mapping[str, Any], head: HeadKind = "lm") -> list[Link]:
        """Return every link of the model that `config` describes, except in parts with no spec."""
        return linking.links(self, config, {"head": head})

    def role_names(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Return the Hugging Face names of the embedding and of every kind of head."""
        found = (linking.roles(self, config, head) for head in CLASS_ENDINGS)
        return {role: link.hf for roles in found for role, link in roles.items()}

    def unmet_needs(self, config: Mapping[str, Any]) -> list[str]:
        """Return a message for each of `needs` that the config does not meet."""
        scope = self.scope(config)
        return [
            f"a {self.name} config needs `{need}` to match a Megatron model: {why}."
            for need, why in self.language.needs.items()
            if not scope.value(need)
        ]

    def mtp_layers(self, config: Mapping[str, Any]) -> int:
        """Return the number of multi-token-prediction layers that the config describes."""
        scope, field = self.scope(config), self.language.mtp_count
        return scope.size(field, MOST_LAYERS) if self.language.mtp and scope[field] else 0


def check_version(version: object) -> None:
    """Refuse a spec file whose `format_version` this release cannot read."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise UnshardError(
            f"its format_version is {version!r}, and this unshard reads the numbers up to "
            f"{FORMAT_VERSION}. Upgrade unshard, or correct the file."
        )


Part.model_rebuild()
Naming.model_rebuild()
