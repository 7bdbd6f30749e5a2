"""Models made of models, and one model under several producers' names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from unshard.arch.language.data import EMPTY, Data, Table
from unshard.arch.language.expr import Expr
from unshard.arch.language.rules import Rules

if TYPE_CHECKING:
    from unshard.arch.language.spec import Spec

Producer = Literal["bridge", "megatron-lm", "mbridge", "swift", "slime"]
"""The code that builds a Megatron model, and so decides its names and the order of its rows."""


class Part(Data):
    """A model inside a model, such as a vision tower."""

    name: str = Field(min_length=1)
    spec: "Spec | None" = None
    """Without one, it is an HF module kept whole, with whatever tensors it has."""
    whole: bool = False
    """Megatron holds the HF module itself: under HF's names, and a copy on each TP rank."""
    varies: bool = False
    """For a language model: its config's `model_type` may name another registered family."""
    config: str = ""
    """The dotted path of its own config. A flat config, which lacks that, serves as it is."""
    megatron: str = ""
    """The module that it is under in Megatron's model."""
    hf: str = ""
    """And in HF's."""
    moved: Table[str] = EMPTY
    """Starts of its HF names that change: as its spec has one -> as this model does."""
    depth: Table[Expr] = EMPTY
    """For a part with no spec: a list of like layers in it -> their number."""
    when: Expr = True

    def config_in(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        for step in filter(None, self.config.split(".")):
            config = config[step] if isinstance(config.get(step), dict) else config
        return config

    def hf_name(self, name: str) -> str:
        for start, moved in self.moved.items():
            if name.startswith(start):
                return moved + name.removeprefix(start)
        return f"{self.hf}.{name}" if self.hf else name


class Naming(Data):
    """What some producers do differently. Its fields change a spec as those of `derive` do."""

    producers: tuple[Producer, ...] = ()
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
