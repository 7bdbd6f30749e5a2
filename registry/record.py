"""The options that a model was converted with, from its record or else from its files."""

from dataclasses import replace
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.checks.folders import BESIDE, Tensors
from unshard.converters.configs.hf_config import class_of, head_of_class, read_config
from unshard.converters.lora import LoraMode
from unshard.converters.sources.hf_folder import PeftFolder
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.folder import RECORD_VERSION
from unshard.registry.api.open import Options
from unshard.registry.lookup import find_spec


def read_record(model: StoragePath) -> dict[str, Any]:
    record = read_json(model / hf_files.RECORD) if (model / hf_files.RECORD).exists() else {}
    options, version = record.get("options"), record.get("format_version")
    if type(version) is int and version > RECORD_VERSION:
        raise UnshardError(
            f"{model / hf_files.RECORD} has format_version {version}, and this unshard reads up "
            f"to {RECORD_VERSION}. Upgrade unshard."
        )
    return {
        **{name: record.get(name) for name in ("format_version", "architecture", "config_sha256")},
        **(options if isinstance(options, dict) else {}),
    }


def as_made(model: StoragePath, stored: Tensors, made: dict[str, Any], given: Options) -> Options:
    config = read_config(model)[1] if (model / hf_files.CONFIG).exists() else {}
    lora: LoraMode | None = None
    if PeftFolder.detect(model, names_in(model)):
        lora = "adapter"
    elif any(name.startswith(BESIDE) for name in stored):
        lora = "beside"
    alpha = made.get("lora_alpha") if isinstance(made.get("lora_alpha"), int | float) else None
    own_config = config and made.get("config") in ("given", "derived")
    unregistered = bool(made["format_version"]) and made["architecture"] is None and not given.arch
    return replace(
        given,
        arch=given.arch or find_spec(made["architecture"]),
        hf_config=given.hf_config or (model if own_config else None),
        producer=given.producer or made.get("producer"),
        dtype=made.get("dtype", "keep"),
        quantize=made.get("quantize"),
        head=made.get("head") or head_of_class(class_of(config)) or "auto",
        lora=lora,
        lora_alpha=given.lora_alpha or alpha,
        strictness="allowing",
        fallback_config=model,
        use_spec=not unregistered,
        hub_names=not (unregistered and made["format_version"] == 1),
    )
