"""From the paths and names that a user gives to a job."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_args

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters.configs.derive import derive_config
from unshard.converters.configs.hf_config import Config, class_of, head_of_class, read_config
from unshard.converters.findings import Findings, Mismatch, Strictness
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.gather.producers import producer_named
from unshard.converters.job import Job
from unshard.converters.lora.settings import LoraMode, LoraSettings, alpha_disagreement
from unshard.converters.quant.dequantise import Stated, quantization_of
from unshard.converters.request import Equal, Quantize, Request
from unshard.converters.runs.locate import locate
from unshard.converters.runs.save import Save
from unshard.converters.runs.side_files import side_files
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.sources import HfFolder
from unshard.converters.sources.catalogue import Hints
from unshard.converters.storage import hf_files, hub
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Location, place, text_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import target_dtype
from unshard.converters.tensors.lazy import LazyTensor
from unshard.registry.detect_family import suggestion
from unshard.registry.lookup import find_spec, find_spec_for, get_spec, spec_for
from unshard.registry.plugins import registry

HeadChoice = Literal["auto", "lm", "token", "sequence"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What to make of a checkpoint; see `convert`."""

    arch: str | Spec | None = None
    hf_config: Location | None = None
    producer: str | None = None
    dtype: object = "keep"
    quantize: Quantize | None = None
    head: HeadChoice = "auto"
    base: Location | None = None
    lora: LoraMode | None = None
    lora_alpha: float | None = None
    strictness: Strictness = "strict"
    fallback_config: StoragePath | Config | None = None
    """A config, or a folder that may have one, for a checkpoint that has none."""
    any_head: bool = False
    use_spec: bool = True
    hub_names: bool = True
    """Those two repeat a conversion that was made before its family or naming was known."""


def strictness(allow_mismatch: bool) -> Strictness:
    return "allowing" if allow_mismatch else "strict"


def open_save(path: Location) -> Save:
    return locate(place(path), registry().formats)


def open_job(source: Save, options: Options, equal: Equal) -> Job:
    """Plans the conversion. Only what prevents planning at all is raised here."""
    model, findings = source.checkpoint.path, Findings()
    if type(source.checkpoint) is HfFolder and (model / hf_files.ADAPTER_FOLDER).is_dir():
        # What `merge` leaves after a LoRA run: the base weights, with the adapter among them.
        source = open_save(model / hf_files.ADAPTER_FOLDER)
        options = replace(options, base=options.base or model)
    base = None
    if options.base is not None:
        revision = source.revision_of(text_of(options.base))
        base = open_save(hub.local_path(options.base, "--base", weights=True, revision=revision))
    folder, config = _find_config(source, base, options)
    spec = _find_spec(config, options, any(s.checkpoint.needs_spec for s in (source, base) if s))
    given = options.hf_config is not None and folder != (base and base.config_folder)
    files = side_files(folder, given, source, base, findings)
    tokenizer, derived = Tokenizer(files), config is None
    run = {**(base.settings if base else {}), **source.settings}
    if config is None:
        assert spec is not None
        config = derive_config(spec, run, findings) | tokenizer.special_ids()
        _report_derived(config, source, findings)
    config = _as_this_family(config, spec, findings)
    if text := alpha_disagreement(source.lora_records, options.lora_alpha):
        findings.mismatches.append(Mismatch(text))
    base_name = text_of(options.base) if options.base and hub.is_hub_id(options.base) else None
    request = Request(
        spec=spec,
        config=config,
        producer=producer_named(options.producer),
        dtype=target_dtype(options.dtype),
        quantize=quantize_asked(options.quantize),
        stored_as=(_stored_as(source, config), _stored_as(base, config)),
        example=example_in(folder) if options.quantize == "config" else {},
        head=head_asked(options.head, options.arch),
        any_head=options.any_head and folder is None,
        lora=one_of("lora", options.lora or "merge", get_args(LoraMode)),
        lora_settings=LoraSettings.of(
            source.lora_records, options.lora_alpha, base_name or source.base_model
        ),
        tokens=tokenizer.size,
        vocab_known=not derived or bool(run.get("vocab_size")),
        hub_names=options.hub_names,
    )
    job = Job(
        source=source,
        base=base,
        request=request,
        strictness=options.strictness,
        derived=derived,
        config_folder=folder,
        side_files=files,
        findings=findings,
    )
    job.prepare(equal)
    _check_lora_options(job, options)
    job.side_files |= _quantisers_files(job)
    return job


def _quantisers_files(job: Job) -> dict[str, StoragePath]:
    """They describe the output only if it has the source's codes."""
    folder, model = job.source.config_folder, job.plan and job.plan.model
    if not (
        folder and model and job.request.quantize == "keep" and is_quantised({**model.tensors})
    ):
        return {}
    return {name: folder / name for name in names_in(folder) if name in hf_files.QUANTISERS}


def one_of(name: str, value: T, choices: tuple[Any, ...]) -> T:
    if value not in choices:
        raise UnshardError(
            f"{name} is {value!r}; it must be one of {', '.join(filter(None, choices))}."
        )
    return value


def quantize_asked(quantize: Quantize | None) -> Quantize:
    return one_of("quantize", quantize or "keep", get_args(Quantize))


def example_in(folder: StoragePath | None) -> dict[str, LazyTensor]:
    """The tensors beside a config, if it is a whole model's."""
    if folder and HfFolder.detect(folder, names_in(folder)):
        return HfFolder(folder).read(Hints(None, {})).tensors
    return {}


def _stored_as(source: Save | None, config: Config) -> Stated:
    """Only its own config can say how a source is quantised, unless it has none."""
    folder = source and source.config_folder
    return quantization_of(read_config(folder)[1] if folder else config)


def head_asked(head: HeadChoice, arch: str | Spec | None) -> HeadKind | None:
    """A classification class as the architecture asks for its head; a causal one says nothing."""
    if one_of("head", head, get_args(HeadChoice)) != "auto":
        assert head != "auto"
        return head
    named = head_of_class(arch) if isinstance(arch, str) else None
    return None if named == "lm" else named


def _report_derived(config: Config, source: Save, findings: Findings) -> None:
    ids = ", and its token ids from the run's tokenizer."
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
    stated = find_spec(config.get("model_type")) if spec else None
    if not (spec and stated and stated.hf_class() != spec.hf_class()):
        return config
    text = f"the architecture is {spec.name}, but the config's model_type is {stated.name}"
    findings.mismatches.append(Mismatch(text))
    # If the user goes on, the class has to be the one whose tensors are written.
    return {
        name: value for name, value in config.items() if name not in ("model_type", "architectures")
    }


def _find_config(
    source: Save, base: Save | None, options: Options
) -> tuple[StoragePath | None, Config | None]:
    if options.hf_config is not None:
        return read_config(hub.local_path(options.hf_config, "--hf-config", weights=False))
    if folder := source.config_folder or (base and base.config_folder):
        return read_config(folder)
    if isinstance(fallback := options.fallback_config, dict):
        return None, fallback
    if fallback and (fallback / hf_files.CONFIG).is_file():
        return read_config(fallback)
    if options.arch is None:
        raise UnshardError(
            f"{source.checkpoint.path} has no config.json with it. {suggestion(source)}"
        )
    return None, None


def _find_spec(config: Config | None, options: Options, needed: bool) -> Spec | None:
    if options.arch is not None:
        return get_spec(options.arch) if config is None else spec_for(config, options.arch)
    assert config is not None
    if needed:
        return spec_for(config)
    # Under HF's own names any class converts, so a spec applies only to the classes it describes.
    spec, stated = find_spec_for(config) if options.use_spec else None, class_of(config)
    return spec if spec and stated in ("", *map(spec.hf_class, CLASS_ENDINGS)) else None


def _check_lora_options(job: Job, options: Options) -> None:
    if not job.plan or job.plan.adapters:
        return
    given = {
        "--lora-alpha": options.lora_alpha,
        "--lora": options.lora in ("merge", "adapter") or None,
    }
    if flags := [flag for flag, value in given.items() if value is not None]:
        job.findings.problems.append(
            f"{' and '.join(flags)} is for LoRA, but {job.source.checkpoint.path} holds no "
            "adapters. Leave it out, or give the checkpoint that has them."
        )
    model = job.plan.source
    if job.base and not any(model.tensors.get(n) is t for n, t in (model.from_base or {}).items()):
        job.findings.notes.append(
            "The checkpoint holds no adapters and is whole, so it takes no weights from --base."
        )
