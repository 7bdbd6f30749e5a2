"""The config and tokenizer objects of training code, as plain data and files."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import read_config
from unshard.converters.storage.paths import place
from unshard.converters.storage.protocol import StoragePath


def config_dict(config: Any) -> dict[str, Any]:
    """From a transformers config, a mapping or a folder."""
    if isinstance(config, str | PathLike):
        return read_config(place(config))[1]
    if hasattr(config, "to_json_string"):
        text = config.to_json_string()
    elif isinstance(config, Mapping) or hasattr(config, "__dict__"):
        fields = dict(config) if isinstance(config, Mapping) else vars(config)
        text = json.dumps(fields, default=lambda value: str(value).removeprefix("torch."))
    else:
        raise UnshardError("the config must be a transformers config, a dict or a folder.")
    return dict(json.loads(text))


def config_folder(config: Any) -> StoragePath | None:
    """The folder that the config came from, where its tokenizer and remote code are."""
    if isinstance(config, str | PathLike):
        return read_config(place(config))[0]
    origin = getattr(config, "_name_or_path", None)
    return Path(origin) if origin and (Path(origin) / "config.json").is_file() else None


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if not hasattr(tokenizer, "save_pretrained"):
        raise UnshardError("the tokenizer must be a transformers tokenizer or processor.")
    tokenizer.save_pretrained(str(folder))
