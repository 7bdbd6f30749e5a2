"""Opening a checkpoint as a model: from the paths and names that a user gives to an `HfModel`."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters.checks.copies import check_copies, equal
from unshard.converters.checks.duplicates import check_duplicates
from unshard.converters.configs.compare_with_run import following_the_run
from unshard.converters.configs.derive import derive_config
from unshard.converters.configs.hf_config import Config, class_of, head_of_class, read_config
from unshard.converters.findings import Findings
from unshard.converters.gather.hf_forms import form_of
from unshard.converters.gather.producers import producer_named
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.settings import LoraSettings, alpha_disagreement
from unshard.converters.options import HeadChoice, LoraMode, Quantize, ReadOptions
from unshard.converters.read_model import read_model
from unshard.converters.request import Request
from unshard.converters.runs.locate import locate
from unshard.converters.runs.save import Save
from unshard.converters.runs.side_files import side_files
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.sources import HfFolder
from unshard.converters.sources.catalogue import Hints
from unshard.converters.storage import hf_files, hub
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Location, place, text_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import target_dtype
from unshard.converters.tensors.lazy import Tensors
from unshard.registry.detect_family import suggestion
from unshard.registry.lookup import find_spec, find_spec_for, get_spec, spec_for
from unshard.registry.plugins import registry

T = TypeVar("T")
Fallback = StoragePath | Config | None
"""A config, or a folder that may hold one, to use if neither the user nor the save gives any."""
log = logging.getLogger(__name__)


def open_save(path: Location) -> Save:
    """Find the save that a user means by a run's folder, a save's folder or a file."""
    return locate(place(path), registry().formats)


def as_list(given: Location | Sequence[Location]) -> list[Location]:
    """Return an argument that may be one path or several as a list."""
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def open_model(save: Save, options: ReadOptions, **context: Any) -> HfModel:
    """Return a save's model, once every check that comes before copying has passed.

    Every command starts here. The keywords are those of `plan_model`.
    """
    model = plan_model(save, options, **context)
    check_values(model, options.workers)
    return model


def plan_model(
    save: Save,
    options: ReadOptions,
    *,
    fallback_config: Fallback = None,
    any_head: bool = False,
    use_spec: bool = True,
    hub_names: bool = True,
) -> HfModel:
    """Return a save's model, with only those checks done that need no more than metadata.

    `hub_names` is a field of `Request`, and the other keywords are those of `resolve`.
    """
    findings = findings_for(options)
    save, options = with_inner_adapter(save, options)
    request = resolve(
        save,
        options,
        findings,
        fallback_config=fallback_config,
        any_head=any_head,
        use_spec=use_spec,
    )
    request = replace(request, hub_names=hub_names)
    model = read_model(save, request, partial(equal, workers=options.workers), findings)
    check_lora_options(model, options)
    findings.refuse()
    return model


def check_values(model: HfModel, workers: int | None) -> None:
    """Refuse shards that are equal to each other, and copies that are not."""
    check_duplicates(model)
    check_copies(model.replicas, workers, model.findings)
    model.findings.refuse()


def findings_for(options: ReadOptions) -> Findings:
    """Return empty findings that let pass what the options allow."""
    return Findings(allow_mismatch=options.allow_mismatch, allow_lossy=options.allow_lossy)


def with_inner_adapter(save: Save, options: ReadOptions) -> tuple[Save, ReadOptions]:
    """Read verl's form of a LoRA run, base weights around `lora_adapter/`, as adapter and base."""
    folder = save.checkpoint.path
    whole_export = save.checkpoint.exported and not save.checkpoint.adapter
    if whole_export and (folder / hf_files.ADAPTER_FOLDER).is_dir():
        adapter = open_save(folder / hf_files.ADAPTER_FOLDER)
        return adapter, replace(options, base=options.base or folder)
    return save, options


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
    base = _open_base(save, options)
    folder, config = _find_config(save, base, options, fallback_config)
    needed = any(each.checkpoint.needs_spec for each in (save, base) if each)
    spec = _find_spec(config, options.arch, needed, use_spec)
    given = options.hf_config is not None and folder != (base and base.config_folder)
    files = side_files(folder, given, save, base, findings)
    tokenizer, derived = Tokenizer(files), config is None
    run = {**(base.settings if base else {}), **save.settings}
    if config is None:
        assert spec is not None
        config = derive_config(spec, run, findings) | tokenizer.special_ids()
        _report_derived(config, save, findings)
    elif spec:
        config = following_the_run(spec, config, run, findings)
    log.debug("The config is from %s.", "the run's settings" if derived else folder)
    log.debug("The architecture is %s.", spec.name if spec else "not a registered one")
    log.debug("The side files are %s.", {name: str(path) for name, path in files.items()})
    if text := alpha_disagreement(save.lora_records, options.lora_alpha):
        findings.mismatch(text)
    base_name = text_of(options.base) if options.base and hub.is_hub_id(options.base) else None
    return Request(
        spec=spec,
        trainers=registry().trainers,
        config=_as_this_family(config, spec, findings),
        config_folder=folder,
        config_derived=derived,
        names_beside_config=_tensor_names_in(folder) if spec and needed and form_of(spec) else (),
        side_files=files,
        base=base,
        producer=producer_named(options.producer),
        dtype=target_dtype(options.dtype),
        quantize=quantize_asked(options.quantize),
        example=example_in(folder) if options.quantize == "config" else {},
        head=head_asked(options.head, options.arch),
        any_head=any_head and folder is None,
        is_critic=save.is_critic,
        lora=one_of("lora", options.lora or "merge", get_args(LoraMode)),
        lora_settings=LoraSettings.of(
            save.lora_records, options.lora_alpha, base_name or save.base_model
        ),
        tokens=tokenizer.size,
        vocab_known=not derived or bool(run.get("vocab_size")),
    )


def _open_base(save: Save, options: ReadOptions) -> Save | None:
    if options.base is None:
        return None
    revision = save.revision_of(text_of(options.base))
    return open_save(hub.local_path(options.base, "--base", weights=True, revision=revision))


def one_of(name: str, value: T, choices: tuple[Any, ...]) -> T:
    """Return an option's value, and refuse one that is not among its choices."""
    if value not in choices:
        raise UnshardError(
            f"{name} is {value!r}; it must be one of {', '.join(filter(None, choices))}."
        )
    return value


def quantize_asked(quantize: Quantize | None) -> Quantize:
    """Return the checked value of the `quantize` option."""
    return one_of("quantize", quantize or "keep", get_args(Quantize))


def example_in(folder: StoragePath | None) -> Tensors:
    """Return the tensors in a config's folder, if the folder holds a whole model."""
    if folder and HfFolder.detect(folder, names_in(folder)):
        return HfFolder(folder).read(Hints(None, {})).tensors
    return {}


def _tensor_names_in(folder: StoragePath | None) -> Collection[str]:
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
            f"The run names {source.base_model} as its base; `--hf-config {source.base_model}` "
            "would use that model's config and tokenizer."
        )
    if source.settings.get("tokenizer_type") == "NullTokenizer":
        findings.notes.append(
            "An older NullTokenizer used the row after vocab_size to end documents; that row "
            "is trimmed. To keep it, give a config with --hf-config."
        )


def _as_this_family(config: Config, spec: Spec | None, findings: Findings) -> Config:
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
    source: Save, base: Save | None, options: ReadOptions, fallback: Fallback
) -> tuple[StoragePath | None, Config | None]:
    if options.hf_config is not None:
        return read_config(hub.local_path(options.hf_config, "--hf-config", weights=False))
    if folder := source.config_folder or (base and base.config_folder):
        return read_config(folder)
    if isinstance(fallback, dict):
        return None, fallback
    if fallback and (fallback / hf_files.CONFIG).is_file():
        return read_config(fallback)
    if options.arch is None:
        raise UnshardError(
            f"{source.checkpoint.path} has no config.json with it. {suggestion(source)}"
        )
    return None, None


def _find_spec(
    config: Config | None, arch: str | Spec | None, needed: bool, use_spec: bool
) -> Spec | None:
    if arch is not None:
        return get_spec(arch) if config is None else spec_for(config, arch)
    assert config is not None
    if needed:
        return spec_for(config)
    # Under HF's own names any class converts, so a spec applies only to the classes it describes.
    spec, stated = find_spec_for(config) if use_spec else None, class_of(config)
    return spec if spec and stated in ("", *map(spec.hf_class, CLASS_ENDINGS)) else None


def check_lora_options(model: HfModel, options: ReadOptions) -> None:
    """Record a problem if an option for LoRA was given and the checkpoint has no adapters."""
    flags = ["--lora-alpha"] if options.lora_alpha is not None else []
    flags += ["--lora"] if options.lora == "merge" else []
    if flags and not model.origin.adapted:
        model.findings.problems.append(
            f"{' and '.join(flags)} is for LoRA, but {model.origin.path} holds no adapters. "
            "Leave it out, or give the checkpoint that has them."
        )
