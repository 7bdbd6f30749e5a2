"""Writing `unshard.json`, which says how an output was made, so that `verify` can repeat that."""

import json
from collections.abc import Mapping
from hashlib import sha256
from importlib.metadata import version
from typing import Any

from unshard.converters.configs.differences import BOOKKEEPING
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, flags_of
from unshard.converters.tensors.dtypes import target_dtype

RECORD_VERSION = 3
FREE_FIELDS = (
    *BOOKKEEPING,
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"),
    *("base_model_name_or_path", "inference_mode", "lora_dropout"),
)
"""The fields of a config that can be edited without making it another model's."""


def record(model: HfModel, options: ReadOptions) -> dict[str, Any]:
    """Return the record of a model. It has no path and no time, so equal runs give equal files."""
    origin, dtype = model.origin, target_dtype(options.dtype)
    given = {f.name: getattr(options, f.name) for f, flag in flags_of(ReadOptions) if flag.recorded}
    resolved = {
        "dtype": dtype.name if dtype else "keep",
        "quantize": options.quantize or "keep",
        "head": "auto" if model.value_head else model.head,
        "lora": (options.lora or "merge") if origin.adapted else None,
        "config": "derived" if origin.config_derived else "given" if options.hf_config else "found",
    }
    return {
        "format_version": RECORD_VERSION,
        "unshard": version("unshard"),
        "architecture": origin.architecture,
        "source_format": origin.format,
        "iteration": origin.iteration,
        **({"sources": [share._asdict() for share in origin.shares]} if origin.shares else {}),
        "options": given | resolved,
    }


def config_digest(config: Mapping[str, Any]) -> str:
    """Return a digest that lets `verify` notice an edit to a config that the checkpoint lacks."""
    fields = json.loads(json.dumps({k: v for k, v in config.items() if k not in FREE_FIELDS}))
    return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
