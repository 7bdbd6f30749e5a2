"""What the files in an HF folder are, by their names."""

from fnmatch import fnmatchcase
from pathlib import Path

from unshard.converters.files.disk import names_in

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
RECORD = "unshard.json"
ADAPTER_FOLDER = "lora_adapter"

_TOKENIZER = "tokenizer*", "vocab.*", "*.model", "*.model.v*", "*.tiktoken", "tekken.json"
_TOKENIZER_FILES = (
    *_TOKENIZER,
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "*.spm", "*.codes"),
    *("chat_template*", "*.jinja", "additional_chat_templates/*"),
)
SIDE_FILES = (
    *_TOKENIZER_FILES,
    *("generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)
"""Copied from the config's folder: tokenizer, templates, generation settings and remote code."""
_WEIGHTS = "*.safetensors", "pytorch_model*.bin", "adapter_model*.bin"
_DESCRIPTIONS = (
    *(CONFIG, "adapter_config.json", RECORD, "*.index.json", "*.orig", "README.md"),
    *(".gitattributes", ".DS_Store", "additional_chat_templates", "__pycache__"),
)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_weights(name: str) -> bool:
    return _matches(name, _WEIGHTS) or name == ADAPTER_FOLDER


def is_tokenizer(name: str) -> bool:
    return _matches(name, _TOKENIZER)


def without_tokenizer(files: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not _matches(name, _TOKENIZER_FILES)}


def belongs_to_model(path: Path) -> bool:
    if path.name == ADAPTER_FOLDER or (path.name == "huggingface" and path.is_dir()):
        return all(belongs_to_model(path / name) for name in names_in(path))
    if path.is_dir():
        return path.name in _DESCRIPTIONS
    return is_weights(path.name) or _matches(path.name, (*SIDE_FILES, *_DESCRIPTIONS))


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
