"""What the planner is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import Spec
from unshard.arch.language.spec import HeadKind
from unshard.converters.catalogue import Catalogue
from unshard.converters.dtypes import DType
from unshard.converters.plan.config import Config
from unshard.converters.plan.lora_settings import LoraSettings
from unshard.converters.plan.plan import LoraMode


@dataclass(frozen=True)
class Weights:
    """A catalogue, and the settings of the run that made it."""

    catalogue: Catalogue
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: Spec | None
    """Without one, tensors keep their names and nothing proves that they are complete."""
    config: Config
    dtype: DType | None = None
    head: HeadKind | None = None
    lora: LoraMode = "merge"
    lora_settings: LoraSettings = field(default_factory=LoraSettings)
    base_name: str | None = None
    untie: bool = False
    """The head is known to differ from the embedding, whatever the config says."""
