"""What the planner is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unshard.arch import Spec
from unshard.arch.language.spec import HeadKind
from unshard.converters.configs.hf_config import Config
from unshard.converters.lora import LoraMode, LoraSettings
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import LazyTensor

Equal = Callable[[LazyTensor, LazyTensor], bool | None]
"""Whether two tensors hold the same bits; `None` if their values are not to be read."""
Quantize = Literal["keep", "none", "fp8", "mxfp4", "int4", "config"]


def unread(a: LazyTensor, b: LazyTensor) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Request:
    spec: Spec | None
    """Without one, nothing proves that the tensors are complete."""
    config: Config
    producer: str | None = None
    dtype: DType | None = None
    quantize: Quantize = "keep"
    stored_as: tuple[Mapping[str, Any], Mapping[str, Any]] = {}, {}
    """The `quantization_config` that the checkpoint came with, and that of its base."""
    example: Mapping[str, LazyTensor] = field(default_factory=dict)
    """For `quantize="config"`: the tensors of the model whose config it is, if they are at hand."""
    head: HeadKind | None = None
    any_head: bool = False
    """The config is of a model that is to be filled, whose head need not be the source's."""
    lora: LoraMode = "merge"
    lora_settings: LoraSettings = field(default_factory=LoraSettings)
    tokens: int | None = None
    """How many ids the tokenizer has."""
    vocab_known: bool = True
    hub_names: bool = True
    """False to check an output of a release that kept an unregistered model's names."""
