"""What the files in an HF folder are, by their names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from unshard.converters.storage.inputs import names_in, read_bytes
from unshard.converters.storage.protocol import StoragePath

SideFile = StoragePath | bytes
"""A file that goes beside the weights: a path to copy, or contents that were computed."""

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
RECORD = "unshard.json"
ADAPTER_FOLDER = "lora_adapter"
VALUE_HEAD = "value_head.safetensors"

_TOKENIZER = "tokenizer*", "vocab.*", "*.model", "*.model.v*", "*.tiktoken", "tekken.json"
_TEMPLATES = "chat_template*", "*.jinja", "additional_chat_templates/*"
_TOKENIZER_FILES = (
    *(*_TOKENIZER, *_TEMPLATES, "*_tokenizer/*", "audio_tokenizer_config.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "*.spm", "*.codes"),
)
_SETTINGS = "generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*"
SIDE_FILES = *_TOKENIZER_FILES, *_SETTINGS, "*.py"
"""Copied from the config's folder: tokenizer, templates, generation settings and remote code."""
QUANTISERS = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
"""Where some quantisers describe their weights, in place of the config."""
_TRAINERS_SCRIPTS = ("zero_to_*.py",)
_WEIGHTS = "*.safetensors", "pytorch_model*.bin", "adapter_model*.bin"
_USUAL_WEIGHTS = "model*", "pytorch_model*", "adapter_model*", ADAPTER_FOLDER
_DESCRIPTIONS = CONFIG, ADAPTER_CONFIG, RECORD, "*.index.json"
# Any other script may be someone's work.
_CODE = "model*ing*.py", "configuration*.py", "tokenization*.py", "*processing_*.py"
_PARTS = (
    *(*_WEIGHTS, *_TOKENIZER_FILES, *_SETTINGS, *_DESCRIPTIONS, *_CODE, *QUANTISERS),
    *("*.json*.orig", "README.md", ".gitattributes"),
)
_LITTER = (
    *("lost+found", ".DS_Store", "._*", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"),
    *(".directory", ".nfs*", ".snapshot", ".Trash*", ".fseventsd", ".Spotlight-V100", ".gitkeep"),
)


def contents_of(file: SideFile) -> bytes:
    """Return the bytes of a side file."""
    return file if isinstance(file, bytes) else read_bytes(file, most=1 << 32)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_litter(name: str) -> bool:
    """What a system or a file browser leaves in a folder that its user sees as empty."""
    return _matches(name, _LITTER)


def is_weights(name: str) -> bool:
    return _matches(name, _WEIGHTS) or name == ADAPTER_FOLDER


def is_model(names: list[str]) -> bool:
    """Whether a folder's weights are a model's. Data sets come as safetensors too."""
    weights = [name for name in names if is_weights(name)]
    described = any(_matches(name, _DESCRIPTIONS) for name in names)
    return bool(weights) and (described or all(_matches(n, _USUAL_WEIGHTS) for n in weights))


def goes_with_weights(name: str) -> bool:
    return is_weights(name) or (name != CONFIG and _matches(name, _DESCRIPTIONS))


def is_model_file(name: str) -> bool:
    """Return whether a file, named by its path in a model's folder, is a part of that model."""
    folder, inside, _ = name.partition("/")
    if inside:
        return folder == ADAPTER_FOLDER or _holds_side_files(folder)
    return _matches(name, _PARTS)


def is_tokenizer(name: str) -> bool:
    return _matches(name, _TOKENIZER)


def is_template(name: str) -> bool:
    return _matches(name, _TEMPLATES)


def without_code(files: dict[str, StoragePath]) -> dict[str, StoragePath]:
    return {n: path for n, path in files.items() if _matches(n, _CODE) or not n.endswith(".py")}


def without_tokenizer(files: dict[str, StoragePath]) -> dict[str, StoragePath]:
    return {name: path for name, path in files.items() if not _matches(name, _TOKENIZER_FILES)}


def belongs_to_model(path: StoragePath, copies: Collection[str] = ()) -> bool:
    """`copies` names side files that are known to be the model's, whatever they are called."""
    if not path.is_dir():
        return path.name in copies or is_litter(path.name) or _matches(path.name, _PARTS)
    if path.name in (ADAPTER_FOLDER, "huggingface") or _holds_side_files(path.name):
        return all(belongs_to_model(path / name, copies) for name in names_in(path))
    return path.name == "__pycache__"


def _holds_side_files(folder: str) -> bool:
    return _matches(f"{folder}/", tuple(p for p in _TOKENIZER_FILES if p.endswith("/*")))


def side_files(folder: StoragePath | None) -> dict[str, StoragePath]:
    if folder is None:
        return {}
    names = names_in(folder)
    names += [
        f"{inner}/{n}"
        for inner in filter(_holds_side_files, names)
        for n in names_in(folder / inner)
    ]
    return {
        name: folder / name
        for name in names
        if _matches(name, SIDE_FILES)
        and not (is_weights(name) or is_litter(name) or _matches(name, _TRAINERS_SCRIPTS))
        and not (folder / name).is_dir()
    }
