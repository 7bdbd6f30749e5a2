"""From the paths and names that a user gives to a prepared job."""

from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters import hub
from unshard.converters.dtypes import target_dtype
from unshard.converters.job import Job
from unshard.converters.plan.config import Config, class_of, read_config
from unshard.converters.plan.heads import head_of_class
from unshard.converters.plan.lora_settings import LoraSettings, alpha_disagreement
from unshard.converters.plan.plan import LoraMode
from unshard.converters.plan.request import Request
from unshard.converters.plan.run import derive_config
from unshard.converters.sources.locate import locate
from unshard.converters.sources.source import Source
from unshard.converters.writers import hf_files
from unshard.registry.lookup import find_spec, find_spec_for, get_spec, spec_for
from unshard.registry.plugins import registry

Location = str | PathLike[str]
HeadChoice = Literal["auto", "lm", "token", "sequence"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What to make of a checkpoint; see `convert`."""

    arch: str | Spec | None = None
    hf_config: Location | None = None
    dtype: object = "keep"
    head: HeadChoice = "auto"
    base: Location | None = None
    lora: LoraMode | None = None
    lora_alpha: float | None = None
    allow_mismatch: bool = False
    spare_config: Path | Config | None = None
    """A config, or a folder that may have one, for a checkpoint that has none."""


@dataclass
class Opened:
    job: Job
    config_folder: Path | None
    copies: dict[str, Path] = field(default_factory=dict)


def open_source(path: Location) -> Source:
    return locate(Path(path), registry().formats)


def open_job(source: Source, options: Options) -> Opened:
    """Plans from metadata. Only what prevents planning at all is raised here."""
    base = None
    if options.base is not None:
        base = open_source(hub.local_path(options.base, "--base", weights=True))
    folder, config = _find_config(source, base, options)
    spec = _find_spec(
        config, options, source.checkpoint.needs_spec or bool(base and base.checkpoint.needs_spec)
    )
    derived = config is None
    if config is None:
        assert spec is not None
        config = derive_config(spec, {**(base.settings if base else {}), **source.settings})
    if other_family := _other_family(spec, config):
        # If the user goes on, the class has to be the one whose tensors are written.
        config = config | {"model_type": None, "architectures": None}
    request = Request(
        spec=spec,
        config=config,
        dtype=target_dtype(options.dtype),
        head=head_asked(options.head, options.arch),
        lora=one_of("lora", options.lora or "merge", get_args(LoraMode)),
        lora_settings=LoraSettings.of(source.lora_records, options.lora_alpha),
        base_name=fspath(options.base) if options.base and hub.is_hub_id(options.base) else None,
    )
    job = Job(
        source=source,
        base=base,
        request=request,
        allow_mismatch=options.allow_mismatch,
        derived=derived,
    )
    other_alpha = alpha_disagreement(source.lora_records, options.lora_alpha)
    for text in filter(None, (other_family, other_alpha)):
        job.mismatch(text)
    job.prepare()
    _check_lora_options(job, options)
    if derived:
        job.notes.append(
            "The config is derived from the run's arguments, which hold no token ids: set "
            "eos_token_id before generating. Its max_position_embeddings is the run's "
            f"{config.get('max_position_embeddings')}."
        )
        if source.settings.get("tokenizer_type") == "NullTokenizer":
            job.notes.append(
                "NullTokenizer may have used the row after vocab_size to end documents; that row "
                "is trimmed. To keep it, give a config with --hf-config."
            )
    if spec is None:
        job.notes.append(
            f"{class_of(config) or config.get('model_type')} is not a registered architecture: its "
            "tensors keep their names, and nothing proves that all are there."
        )
    return Opened(job, folder, _copies(folder, source, base))


def one_of(name: str, value: T, choices: tuple[Any, ...]) -> T:
    if value not in choices:
        raise UnshardError(f"{name} is {value!r}; it must be one of {', '.join(choices)}.")
    return value


def head_asked(head: HeadChoice, arch: str | Spec | None) -> HeadKind | None:
    """A classification class as the architecture asks for its head; a causal one says nothing."""
    if one_of("head", head, get_args(HeadChoice)) != "auto":
        assert head != "auto"
        return head
    named = head_of_class(arch) if isinstance(arch, str) else None
    return None if named == "lm" else named


def _other_family(spec: Spec | None, config: Config) -> str | None:
    stated = find_spec(config.get("model_type")) if spec else None
    if spec and stated and stated.classes != spec.classes:
        return f"the architecture is {spec.name}, but the config's model_type is {stated.name}"
    return None


def _find_config(
    source: Source, base: Source | None, options: Options
) -> tuple[Path | None, Config | None]:
    if options.hf_config is not None:
        return read_config(hub.local_path(options.hf_config, "--hf-config", weights=False))
    if folder := source.config_folder or (base and base.config_folder):
        return read_config(folder)
    if isinstance(spare := options.spare_config, dict):
        return None, spare
    if spare and (spare / hf_files.CONFIG).is_file():
        return read_config(spare)
    if options.arch is None:
        other = (
            ", or derive it from the run's arguments with --arch"
            if source.settings
            else " (for a LoRA adapter, --base also has it)"
        )
        raise UnshardError(
            f"{source.checkpoint.path} has no config.json with it. Give the model's config with "
            f"--hf-config{other}."
        )
    return None, None


def _find_spec(config: Config | None, options: Options, needed: bool) -> Spec | None:
    if options.arch is not None:
        return get_spec(options.arch)
    assert config is not None
    if needed:
        return spec_for(config)
    # Under HF's own names any class converts, so a spec applies only to the classes it describes.
    spec, stated = find_spec_for(config), class_of(config)
    return spec if spec and stated in ("", *map(spec.hf_class, CLASS_ENDINGS)) else None


def _check_lora_options(job: Job, options: Options) -> None:
    given = {"--base": options.base, "--lora-alpha": options.lora_alpha}
    given["--lora"] = options.lora if options.lora in ("merge", "adapter") else None
    flags = [flag for flag, value in given.items() if value is not None]
    if flags and job.plan and not job.plan.adapters:
        job.problems.append(
            f"{' and '.join(flags)} is for LoRA, but {job.source.checkpoint.path} holds no "
            "adapters. Leave it out, or give the checkpoint that has them."
        )


def _copies(folder: Path | None, source: Source, base: Source | None) -> dict[str, Path]:
    """The config folder's side files, with a tokenizer from nearby if it has none."""
    copies = hf_files.side_files(folder)
    own = source.checkpoint.path if source.checkpoint.exported else None
    from_base = base.config_folder if base else None
    for other in (own, source.config_folder, source.tokenizer_folder, from_base):
        found = hf_files.side_files(other)
        if any(map(hf_files.is_tokenizer, found)) and not any(map(hf_files.is_tokenizer, copies)):
            copies = found | copies
    return copies
