"""The user's options, resolved against the registry and the files around a checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unshard.arch import Spec
from unshard.arch.language.spec import HeadKind
from unshard.arch.names.trainer_names import TrainerNames
from unshard.converters.configs.hf_config import Config
from unshard.converters.lora import LoraSettings
from unshard.converters.options import LoraMode, Quantize, Rounding
from unshard.converters.runs.roles import Role
from unshard.converters.runs.save import Save
from unshard.converters.storage.hf_files import SideFile
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Tensors

if TYPE_CHECKING:
    from unshard.converters.quant.scheme import Scheme


@dataclass(frozen=True, kw_only=True)
class Request:
    """Which model to build from a checkpoint or from a running job."""

    spec: Spec | None
    """The family. Without a spec, nothing proves that the tensors are complete."""
    config: Config
    config_folder: StoragePath | None = None
    config_derived: bool = False
    """Whether the config was worked out from the run's settings."""
    names_beside_config: Collection[str] = ()
    """The tensors of the repository that the config is from, which show that repository's form."""
    side_files: Mapping[str, SideFile] = field(default_factory=dict)
    base: Save | None = None
    producer: str | None = None
    dtype: DType | None = None
    quantize: Quantize = "keep"
    schemes: "tuple[type[Scheme], ...]" = ()
    """The quantisation schemes that plugins provide."""
    example: Tensors = field(default_factory=dict)
    """For `quantize="config"`: the tensors of the model that the config belongs to, if at hand."""
    head: HeadKind | None = None
    any_head: bool = False
    """Whether the config describes a model to be filled, whose head need not be the source's."""
    syncs_weights: bool = False
    """Whether the other side has a whole model already, so a spec's `unsaved` need not be there."""
    role: Role | None = None
    """What the run trained the model to be, should the model have a value head."""
    trainers_pad: int | None = None
    """The id that the trainer will have padded a classifier's texts with, if no file has one."""
    lora: LoraMode = "merge"
    lora_settings: LoraSettings = field(default_factory=LoraSettings)
    qlora: Rounding | None = None
    """How to round the base before merging."""
    run_qlora: str | None = None
    """How the run's arguments say that it rounded the base."""
    tokens: int | None = None
    """How many ids the tokenizer has."""
    added_tokens: bool = False
    """Whether the tokenizer has more ids than both the config and the config's own tokenizer."""
    vocab_known: bool = True
    """False if the config was derived from a run that records only its padded vocabulary."""
    trainers: Sequence[TrainerNames] = ()
    """The trainers whose own names for a model's tensors are known."""
    hub_names: bool = True
    """False to repeat a conversion whose record has version 1, which kept the stored names."""
    for_servers: bool | None = None
    """Whether to quantise experts that only servers can load. By default, `allow_mismatch` says."""
