"""What the files in an HF folder are, by their names."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from unshard.converters.files.disk import names_in

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
RECORD = "unshard.json"
ADAPTER_FOLDER = "lora_adapter"

_TOKENIZER = "tokenizer*", "vocab.*", "*.model", "*.model.v*", "*.tiktoken", "tekken.json"
_TOKENIZER_FILES = (
    *_TOKENIZER,
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "*.spm", "*.codes"),
    *("chat_template*", "*.jinja", "additional_chat_templates/*"),
)
_SETTINGS = "generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*"
SIDE_FILES = *_TOKENIZER_FILES, *_SETTINGS, "*.py"
"""Copied from the config's folder: tokenizer, templates, generation settings and remote code."""
_WEIGHTS = "*.safetensors", "pytorch_model*.bin", "adapter_model*.bin"
_USUAL_WEIGHTS = "model*", "pytorch_model*", "adapter_model*", ADAPTER_FOLDER
_DESCRIPTIONS = CONFIG, ADAPTER_CONFIG, RECORD, "*.index.json"
# Any other script may be someone's work.
_CODE = "model*ing*.py", "configuration*.py", "tokenization*.py", "*processing_*.py"
_PARTS = (
    *(*_WEIGHTS, *_TOKENIZER_FILES, *_SETTINGS, *_DESCRIPTIONS, *_CODE),
    *("*.json*.orig", "README.md", ".gitattributes", ".DS_Store"),
)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_weights(name: str) -> bool:
    return _matches(name, _WEIGHTS) or name == ADAPTER_FOLDER


def is_model(names: list[str]) -> bool:
    """Whether a folder's weights are a model's. Data sets come as safetensors too."""
    weights = [name for name in names if is_weights(name)]
    described = any(_matches(name, _DESCRIPTIONS) for name in names)
    return bool(weights) and (described or all(_matches(n, _USUAL_WEIGHTS) for n in weights))


def goes_with_weights(name: str) -> bool:
    return is_weights(name) or (name != CONFIG and _matches(name, _DESCRIPTIONS))


def is_tokenizer(name: str) -> bool:
    return _matches(name, _TOKENIZER)


def without_tokenizer(files: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not _matches(name, _TOKENIZER_FILES)}


def belongs_to_model(path: Path, copies: Collection[str] = ()) -> bool:
    """`copies` names side files that are known to be the model's, whatever they are called."""
    if not path.is_dir():
        return path.name in copies or _matches(path.name, _PARTS)
    if path.name in (ADAPTER_FOLDER, "huggingface", "additional_chat_templates"):
        return all(belongs_to_model(path / name, copies) for name in names_in(path))
    return path.name == "__pycache__"


def side_files(folder: Path | None) -> dict[str, Path]:
    if folder is None:
        return {}
    templates = "additional_chat_templates"
    names = [*names_in(folder), *(f"{templates}/{n}" for n in names_in(folder / templates))]
    return {
        name: folder / name
        for name in names
        if _matches(name, SIDE_FILES) and not is_weights(name) and not (folder / name).is_dir()
    }
