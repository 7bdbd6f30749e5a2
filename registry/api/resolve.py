"""Resolve the user's options against a save: find its base, config, spec and side files."""

import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, get_args

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters.build_model import gather_sources
from unshard.converters.configs.compare_with_run import following_the_run
from unshard.converters.configs.derive import derive_config
from unshard.converters.configs.hf_config import Config, class_of, head_of_class, read_config
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.gather.hf_forms import form_of
from unshard.converters.gather.producers import producer_named
from unshard.converters.lora.settings import LoraSettings, alpha_disagreement
from unshard.converters.options import (
    ExpertOrder,
    HeadChoice,
    LoraMode,
    Quantize,
    ReadOptions,
    Rounding,
)
from unshard.converters.passes.inner_model import in_whole_config
from unshard.converters.quant.dequantise import quantization_of
from unshard.converters.request import Request
from unshard.converters.runs.describe import Description, Sources, describe
from unshard.converters.runs.locate import locate
from unshard.converters.runs.named_base import (
    find_named,
    is_another_base,
    models_named,
    public_name,
)
from unshard.converters.runs.save import Save
from unshard.converters.sources import HfFolder
from unshard.converters.sources.catalogue import Hints
from unshard.converters.storage import hf_files, hub
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import real, text_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import target_dtype
from unshard.converters.tensors.lazy import Tensors
from unshard.registry.detect_family import suggestion
from unshard.registry.lookup import find_spec, find_spec_for, get_spec, spec_for
from unshard.registry.plugins import registry
from unshard.registry.record import is_merge_of

T = TypeVar("T")
Fallback = StoragePath | Config | None
"""A config, or a folder that may hold one, to use if neither the user nor the save gives any."""
log = logging.getLogger(__name__)


class _Purpose(NamedTuple):
    """The keywords of `resolve`, which say what the caller wants the save for."""

    fallback_config: Fallback
    any_head: bool
    use_spec: bool


def resolve(
    save: Save,
    options: ReadOptions,
    findings: Findings,
    *,
    fallback_config: Fallback = None,
    any_head: bool = False,
    use_spec: bool = True,
) -> Request:
    """Find the base, config, spec and side files for a save, and check the options' values.

    `any_head` says that the fallback config describes a model whose head need not be the save's.
    `use_spec` is false to repeat a conversion that was made before its family was registered.
    """
    purpose = _Purpose(fallback_config, any_head, use_spec)
    if options.base is not None:
        revision = save.revision_of(text_of(options.base))
        path = hub.local_path(options.base, "--base", weights=True, revision=revision)
        return _request(save, locate(path, registry().formats), options, findings, purpose)
    base = _named_base(save, options, purpose)
    return _request(save, base, options, findings, purpose)


def _named_base(save: Save, options: ReadOptions, purpose: _Purpose) -> Save | None:
    """Open the base that the run names, if the save needs its weights and they are at hand."""
    may_need_one = save.lora_records or not save.checkpoint.needs_spec
    if options.lora == "adapter" or not may_need_one:
        return None
    with suppress(UnshardError):  # Without a base, the refusal will say which flag to give.
        if folder := find_named(save.frozen_weights_names, save):
            base = locate(folder, registry().formats)
            if save.checkpoint.adapter:
                return base
            request = _request(save, base, options, Findings(), purpose)
            return base if _lacks_weights(save, request) else None
    return None


def _lacks_weights(save: Save, request: Request) -> bool:
    """Return whether a save holds only adapters, or says that it left out frozen weights."""
    catalogue = save.read(Hints(request.spec, request.config))
    if catalogue.frozen or catalogue.excludes_frozen:
        return True
    return (
        bool(save.lora_records) and gather_sources(catalogue, None, request, Findings()).lacks_base
    )


def _report_base(save: Save, base: Save, options: ReadOptions, findings: Findings) -> None:
    """Say how the base relates to the run's, and refuse one that has the adapter merged in."""
    if options.base is None:
        findings.notes.append(
            f"The base is {base.given}, which the run names; --base gives another."
        )
    elif options.lora != "adapter" and is_merge_of(base.checkpoint.path, save):
        findings.mismatch(
            f"--base {base.given} is not the base that the run names, and has an adapter of the "
            "same step merged in already, so the adapter may be merged twice"
        )
    elif save.lora_records and is_another_base(text_of(options.base), base.given, save):
        findings.notes.append(
            f"The run names '{save.base_model}' as its base, but --base is "
            f"{text_of(options.base)}. Check that both are the same model."
        )


def _request(
    save: Save, base: Save | None, options: ReadOptions, findings: Findings, purpose: _Purpose
) -> Request:
    """Build the request for a save whose base has been settled."""
    fallback, any_head, use_spec = purpose
    if base:
        _report_base(save, base, options, findings)
    named = None if base else find_named([*save.base_names, *save.tokenizer_names], save)
    folder, config = _find_config(save, base, named, options, fallback)
    needed = any(each.checkpoint.needs_spec for each in (save, base) if each)
    spec = spec_of(config, options.arch, needed, use_spec)
    derived, run = config is None, {**(base.settings if base else {}), **save.settings}
    if config is None:
        assert spec is not None
        config = derive_config(spec, run, findings)
    elif spec:
        config = following_the_run(spec, config, run, findings)
    log.debug("The config is from %s.", "the run's settings" if derived else folder)
    log.debug("The architecture is %s.", spec.name if spec else "not a registered one")

    prepared = None if isinstance(fallback, dict) else fallback
    sources = Sources(save, base, folder, options.hf_config is not None, named, prepared)
    described = Description(config)
    with findings.problems.collecting():
        described = describe(sources, config, spec, findings)
    if derived:
        _report_derived(described.config, save, findings)
    if text := alpha_disagreement(save.lora_records, options.lora_alpha):
        findings.mismatch(text)
    base_names = [text_of(options.base)] if options.base else []
    return Request(
        spec=spec,
        trainers=registry().trainers,
        config=as_this_family(described.config, spec, findings),
        config_folder=folder,
        config_derived=derived,
        names_beside_config=tensor_names_in(folder) if spec and needed and form_of(spec) else (),
        side_files=described.files,
        base=base,
        producer=producer_named(options.producer),
        dtype=target_dtype(options.dtype),
        quantize=quantize_asked(options.quantize),
        schemes=registry().schemes,
        example=_published(folder, base) if options.quantize == "config" else {},
        head=head_asked(options.head, options.arch),
        any_head=any_head and folder is None,
        role=save.role,
        trainers_pad=described.trainers_pad,
        lora=one_of("lora", options.lora or "merge", get_args(LoraMode)),
        lora_settings=LoraSettings.of(
            save.lora_records,
            options.lora_alpha,
            public_name(base_names + save.base_names, save),
            one_of("lora_experts", options.lora_experts, (None, *get_args(ExpertOrder))),
        ),
        qlora=one_of("qlora", options.qlora, (None, *get_args(Rounding))),
        run_qlora=save.swift.qlora,
        tokens=described.tokens,
        added_tokens=described.added_tokens,
        vocab_known=not derived or bool(run.get("vocab_size")),
    )


def one_of(name: str, value: T, choices: tuple[Any, ...]) -> T:
    """Return an option's value, and refuse one that is not among its choices."""
    if value not in choices:
        raise UnshardError(
            f"{name} is {value!r}; it must be one of {', '.join(filter(None, choices))}."
        )
    return value


def quantize_asked(quantize: Quantize | None) -> Quantize:
    """Return the checked value of the `quantize` option."""
    if quantize in (None, "keep", "none", "config"):
        return quantize or "keep"
    from unshard.converters.quant.known import presets  # Most conversions need no scheme.

    names = (name for name, _ in presets(registry().schemes))
    return one_of("quantize", str(quantize), (*names, "config", "none"))


def _published(folder: StoragePath | None, base: Save | None) -> Tensors:
    """Return the tensors that `--quantize config` imitates: the config's, or else the base's."""
    found = example_in(folder)
    if folder and base and base.config_folder and not is_quantised(found):
        own, of_base = (quantization_of(read_config(f)[1], f) for f in (folder, base.config_folder))
        if own.get("quant_method") == of_base.get("quant_method"):
            return example_in(base.config_folder)
    return found


def example_in(folder: StoragePath | None) -> Tensors:
    """Return the tensors in a config's folder, if the folder holds a whole model."""
    if folder and HfFolder.detect(folder, names_in(folder)):
        return HfFolder(folder).read(Hints(None, {})).tensors
    return {}


def tensor_names_in(folder: StoragePath | None) -> Collection[str]:
    """Return the names of the tensors in a config's folder. An index alone is enough."""
    with suppress(UnshardError):  # Nothing else needs those files, so they may be damaged.
        if folder and (folder / hf_files.INDEX).is_file():
            names = read_json(folder / hf_files.INDEX).get("weight_map")
            return names if isinstance(names, dict) else ()
        return example_in(folder)
    return ()


def head_asked(head: HeadChoice, arch: str | Spec | None) -> HeadKind | None:
    """Return the head that the user asked for, with `head` or by naming a classifier as `arch`."""
    if one_of("head", head, get_args(HeadChoice)) != "auto":
        assert head != "auto"
        return head
    named = head_of_class(arch) if isinstance(arch, str) else None
    return None if named == "lm" else named


def _report_derived(config: Config, source: Save, findings: Findings) -> None:
    ids = ", and so are its token ids."
    if config.get("eos_token_id") is None:
        ids = ", which hold no token ids: set eos_token_id before generating."
    length = config.get("max_position_embeddings") or config.get("n_positions")
    findings.notes.append(
        f"The config is derived from the run's arguments{ids} Its max_position_embeddings is the "
        f"run's {length}."
    )
    if source.base_model:
        findings.notes.append(
            f"The run names '{source.base_model}' as its base; `--hf-config {source.base_model}` "
            "would use that model's config and tokenizer."
        )
    if source.settings.get("tokenizer_type") == "NullTokenizer":
        findings.notes.append(
            "An older NullTokenizer used the row after vocab_size to end documents; that row "
            "is trimmed. To keep it, give a config with --hf-config."
        )


def as_this_family(config: Config, spec: Spec | None, findings: Findings) -> Config:
    """Record a mismatch if the config names another family than the one that was asked for."""
    stated = find_spec(config.get("model_type")) if spec else None
    if not (spec and stated and stated.hf_class() != spec.hf_class()):
        return config
    text = f"the architecture is {spec.name}, but the config's model_type is {stated.name}"
    findings.mismatch(text)
    # If the user goes on, the class has to be the one whose tensors are written.
    return {
        name: value for name, value in config.items() if name not in ("model_type", "architectures")
    }


def _find_config(
    save: Save,
    base: Save | None,
    named: StoragePath | None,
    options: ReadOptions,
    fallback: Fallback,
) -> tuple[StoragePath | None, Config | None]:
    """Return the config and its folder. With neither, the config has to be derived."""
    if options.hf_config is not None:
        return read_config(hub.local_path(options.hf_config, "--hf-config", weights=False))
    if save.config_folder and base and base.config_folder:
        own, config = _found_config(save.config_folder)
        return own, in_whole_config(config, read_config(base.config_folder)[1])
    if folder := save.config_folder or (base and base.config_folder):
        return _found_config(folder)
    if isinstance(fallback, dict):
        return None, fallback
    if fallback and (fallback / hf_files.CONFIG).is_file():
        return read_config(fallback)
    if options.arch is None and named and (named / hf_files.CONFIG).is_file():
        return _found_config(named)
    if options.arch is None:
        raise UnshardError(f"{save.checkpoint.path} has no config.json with it. {_way_out(save)}")
    return None, None


def _way_out(save: Save) -> str:
    """Tell the user how to give a config for a save that has none."""
    name = save.base_model
    if name and len(places := models_named(name, save)) > 1:
        return (
            f"The run names '{name}' as its base, which may be any of {listing(places)}. Give the "
            "right one with --base."
        )
    return suggestion(save)


def _found_config(folder: StoragePath) -> tuple[StoragePath, Config]:
    """Read a config that the user did not name. A link could make any JSON file pass for one."""
    file = folder / hf_files.CONFIG
    _, config = read_config(folder)
    if real(file) != real(folder.parent) / folder.name / file.name and "model_type" not in config:
        raise UnshardError(
            f"{file} is a link to a file that has no model_type, so it is not taken for the "
            "model's config. Give the config with --hf-config."
        )
    return folder, config


def spec_of(
    config: Config | None, arch: str | Spec | None, needed: bool, use_spec: bool
) -> Spec | None:
    """Return the family's spec. `needed` says that the format cannot be read without one."""
    if arch is not None:
        return get_spec(arch) if config is None else spec_for(config, arch)
    assert config is not None
    if needed:
        return spec_for(config)
    # Under HF's own names any class converts, so a spec applies only to the classes it describes.
    spec, stated = find_spec_for(config) if use_spec else None, class_of(config)
    return spec if spec and stated in ("", *map(spec.hf_class, CLASS_ENDINGS)) else None
