"""The parts of a multimodal model, and the ways in which producers of one model differ."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from unshard.arch.language.data import EMPTY, Data, Table
from unshard.arch.language.expr import Expr
from unshard.arch.language.links import REPLICATED, Link, Shape
from unshard.arch.language.rules import Rules

if TYPE_CHECKING:
    from unshard.arch.language.spec import Spec

Producer = Annotated[str, Field(min_length=1)]
"""The library that builds a Megatron model, and so decides its names and its order of rows."""


class Part(Data):
    """A model inside a model, such as a vision tower.

    >>> tower = Part(name="vision tower", megatron="visual", hf="model.visual")
    """

    name: str = Field(min_length=1)
    """What messages call the part, and the key by which `derive` replaces it."""
    spec: "Spec | None" = None
    """The part's own spec. Without one, the part is an HF module whose tensors are all copied."""
    whole: bool = False
    """Megatron holds the HF module itself, under HF's names, with a copy on each TP rank."""
    varies: bool = False
    """For a language model: the `model_type` in its config may name another registered family."""
    config: str = ""
    """The dotted path of the part's config. A flat config without that path is used as it is."""
    megatron: str = ""
    """The module that holds the part in Megatron's model."""
    hf: str = ""
    """The module that holds the part in the Hugging Face model."""
    moved: Table[str] = EMPTY
    """Maps the start of an HF name in the part's spec to its start in this model, which may
    hold an `{expression}`."""
    depth: Table[Expr] = EMPTY
    """For a part with no spec: maps each of its lists of identical layers to the list's length."""
    keep_dtype: tuple[str, ...] = ()
    """For a part with no spec: the endings of the names of tensors that are never cast."""
    when: Expr = True
    """The part exists only where this condition is true."""

    def config_in(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the part's own config, given the whole model's config."""
        for step in filter(None, self.config.split(".")):
            config = config[step] if isinstance(config.get(step), dict) else config
        return config

    def link(self, megatron: str, hf: str, shape: Shape) -> Link:
        """Return the link of one tensor in a part that has no spec."""
        exact = hf.endswith(self.keep_dtype)
        return Link.whole(megatron, hf, shape, cut=REPLICATED, keep_dtype=exact)

    def hf_name(self, name: str) -> str:
        """Return the name that one of the part's tensors has in the whole HF model."""
        for start, moved in self.moved.items():
            if name.startswith(start):
                return moved + name.removeprefix(start)
        return f"{self.hf}.{name}" if self.hf else name


class Naming(Data):
    """What some producers build differently from the spec's own form.

    The fields change the spec as the arguments of `Spec.derive` do.

    >>> naming = Naming(producers=("swift",), renames={"q_layernorm": "q_norm"})
    """

    producers: tuple[Producer, ...] = ()
    """The producers that build this form. If empty, any producer may."""
    renames: Table[str] = EMPTY
    values: Table[Expr] = EMPTY
    dist_keys: Table[str] = EMPTY
    sublayers: tuple[tuple[str, ...], ...] = ()
    stacked: Expr | None = None
    model: Rules = ()
    layer: Rules = ()
    mtp: Rules = ()
    parts: tuple[Part, ...] = ()
    without: tuple[str, ...] = ()
