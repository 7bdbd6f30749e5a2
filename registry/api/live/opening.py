"""Open a running model from the arguments that all the functions for training code share."""

import json
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, get_args

from unshard.arch import Spec
from unshard.arch.megatron.settings import TIED
from unshard.converters.configs.hf_config import Config, normalised, with_tying
from unshard.converters.findings import Findings
from unshard.converters.gather.hf_forms import form_of
from unshard.converters.gather.producers import producer_named
from unshard.converters.live.hf_objects import (
    config_dict,
    config_disagreements,
    config_folder,
    with_own_pad_token,
)
from unshard.converters.lora import LoraSettings
from unshard.converters.options import HeadChoice, Quantize
from unshard.converters.request import Request
from unshard.converters.runs.local_paths import hub_id_of
from unshard.converters.tensors.dtypes import target_dtype
from unshard.registry.api.resolve import (
    as_this_family,
    example_in,
    head_asked,
    one_of,
    quantize_asked,
    spec_of,
    tensor_names_in,
)
from unshard.registry.plugins import registry

if TYPE_CHECKING:
    from unshard.converters.live.live_model import LiveModel, Use
    from unshard.converters.live.local import Local

LiveLora = Literal["merge", "base", "adapter"]
BUCKET_SIZE = 128 << 20


@dataclass(frozen=True, kw_only=True)
class LiveOptions:
    """Which model to make of a running one. `iter_hf_weights` describes the public fields."""

    arch: str | Spec | None = None
    producer: str | None = None
    dtype: Any = None
    quantize: Quantize | None = None
    head: HeadChoice = "auto"
    lora: LiveLora = "merge"
    allow_mismatch: bool = False
    allow_lossy: bool = False
    is_value_model: bool = False
    """verl's flag, which picks the value head of a model that has a language head too."""
    tie_word_embeddings: bool = False
    """verl's flag, which overrides the config."""


def open_live(
    models: Any, config: Any, options: LiveOptions, use: "Use", group: Any, optimizer: Any
) -> "LiveModel":
    """Return a running model that is ready for its use. Every rank of the group must call this."""
    from unshard.converters.live.live_model import Use, open_model
    from unshard.converters.live.torch_group import job_group

    def read() -> Config:
        one_of("lora", options.lora, get_args(LiveLora))
        return normalised(config_dict(config))

    ranks = job_group(group)
    fields = ranks.run_slow(read)
    origin = config if isinstance(config, str | PathLike) else getattr(config, "_name_or_path", "")
    syncs = use not in (Use.SAVE, Use.CHECK)
    return open_model(
        models,
        ranks,
        use,
        lora=options.lora,
        optimizer=optimizer,
        key=(options, syncs, json.dumps(fields, sort_keys=True), str(origin)),
        resolve=partial(_resolve, config, fields, options, use is Use.LOAD, syncs),
    )


def _resolve(
    config: Any, fields: Config, options: LiveOptions, loading: bool, syncs: bool, local: "Local"
) -> tuple[Request, Findings]:
    """Find the spec, check the options' values, and compare the config with the model's own."""
    findings = Findings(allow_mismatch=options.allow_mismatch, allow_lossy=options.allow_lossy)
    if not local.is_megatron and (classes := local.fields.get("architectures")):
        # A critic is often loaded from a language model's folder, and keeps that config.
        fields = fields | {"architectures": classes}
    spec = spec_of(fields, options.arch, local.is_megatron, True)
    if not local.is_megatron:
        findings.mismatches += config_disagreements(local.chunks[0], fields, spec)
        fields = with_own_pad_token(fields, local.fields)
    if options.tie_word_embeddings and local.fields.get(TIED) is not False:
        fields = with_tying(fields, spec, True)
    folder, has_forms = config_folder(config), spec and local.is_megatron and form_of(spec)
    base_name = hub_id_of(fields.get("_name_or_path") or getattr(config, "_name_or_path", None))
    request = Request(
        spec=spec,
        config=as_this_family(fields, spec, findings),
        names_beside_config=tensor_names_in(folder) if has_forms else (),
        producer=producer_named(options.producer),
        dtype=target_dtype(options.dtype),
        quantize="keep" if options.quantize == "none" else quantize_asked(options.quantize),
        example=example_in(folder) if options.quantize == "config" else {},
        head=None if loading else head_asked(options.head, options.arch),
        any_head=loading,
        syncs_weights=syncs,
        trainers=registry().trainers,
        schemes=registry().schemes,
        config_folder=folder,
        role="critic" if options.is_value_model else None,
        lora=options.lora,
        lora_settings=LoraSettings(fields=local.adapter_fields, base_name=base_name),
    )
    return request, findings
