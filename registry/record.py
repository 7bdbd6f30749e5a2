"""Reading `unshard.json`, to open a checkpoint again as it was opened for an output."""

from dataclasses import dataclass, field
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import class_of, head_of_class, read_config
from unshard.converters.hf_model import HfModel
from unshard.converters.options import HeadChoice, LoraMode, ReadOptions, SourceOptions
from unshard.converters.runs.save import Save
from unshard.converters.sources.hf_folder import PeftFolder
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.record import RECORD_VERSION
from unshard.registry.api.open import open_model
from unshard.registry.lookup import find_spec


@dataclass(frozen=True)
class Record:
    """What an output's `unshard.json` says. For another tool's output, it is empty."""

    version: int | None = None
    architecture: str | None = None
    source_format: str | None = None
    iteration: int | None = None
    config_sha256: str | None = None
    plan_sha256: str | None = None
    """A digest of the plan and of its sources' versions. Only `convert --all` records one."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        """Whether unshard wrote the output."""
        return "dtype" in self.options


def read_record(folder: StoragePath) -> Record:
    """Read the record in an output's folder, if it has one."""
    path = folder / hf_files.RECORD
    fields = read_json(path) if path.exists() else {}
    options, version = fields.get("options"), fields.get("format_version")
    if type(version) is int and version > RECORD_VERSION:
        raise UnshardError(
            f"{path} has format_version {version}, and this unshard reads up to "
            f"{RECORD_VERSION}. Upgrade unshard."
        )
    return Record(
        version=version if type(version) is int else None,
        architecture=fields.get("architecture"),
        source_format=fields.get("source_format"),
        iteration=fields.get("iteration"),
        plan_sha256=fields.get("plan_sha256"),
        config_sha256=fields.get("config_sha256"),
        options=options if isinstance(options, dict) else {},
    )


def holds_more_than(folder: StoragePath, save: Save) -> bool:
    """Tell whether an output was made from shards of this save that have been deleted since.

    The output may then be the only copy of the weights, and what is left in the save, such as a
    16-bit export, must not replace it.
    """
    record, left = read_record(folder), save.checkpoint
    if record.source_format is None or record.iteration != save.iteration:
        return False
    if record.source_format == left.format:
        return left.is_pruned()
    return (left.exported or left.last_resort) and save.iteration is not None


def open_as_recorded(
    save: Save, folder: StoragePath, record: Record, given: SourceOptions
) -> HfModel:
    """Open a save with the options that the output in `folder` was made with.

    What the user gives now wins over the record. Mismatches and drops are let pass, and stay in
    the model's findings for the caller to judge.
    """
    made = record.options
    config = read_config(folder)[1] if (folder / hf_files.CONFIG).exists() else {}
    alpha = made.get("lora_alpha") if isinstance(made.get("lora_alpha"), int | float) else None
    has_own_config = config and made.get("config") in ("given", "derived")
    unregistered = bool(record.version) and record.architecture is None and not given.arch
    options = ReadOptions(
        arch=given.arch or find_spec(record.architecture),
        hf_config=given.hf_config or (folder if has_own_config else None),
        producer=given.producer or made.get("producer"),
        base=given.base,
        lora_alpha=given.lora_alpha or alpha,
        allow_mismatch=True,
        allow_lossy=True,
        workers=given.workers,
        dtype=made.get("dtype", "keep"),
        quantize=made.get("quantize"),
        head=made.get("head") or _head_of(folder, class_of(config)),
        lora=_lora_mode(folder),
    )
    return open_model(
        save,
        options,
        fallback_config=folder,
        use_spec=not unregistered,
        hub_names=not (unregistered and record.version == 1),
    )


def _head_of(folder: StoragePath, hf_class: str) -> HeadChoice:
    has_both = (folder / hf_files.VALUE_HEAD).exists()
    return "auto" if has_both else head_of_class(hf_class) or "auto"


def _lora_mode(folder: StoragePath) -> LoraMode | None:
    if PeftFolder.detect(folder, names_in(folder)):
        return "adapter"
    inner = folder / hf_files.ADAPTER_FOLDER
    return "beside" if PeftFolder.detect(inner, names_in(inner)) else None
