"""The names of the files in a Hugging Face folder, by what each file is for."""

from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import names_in, read_bytes, read_json
from unshard.converters.storage.protocol import StoragePath

SideFile = StoragePath | bytes
"""A file that goes beside the weights: a path to copy, or contents that were computed."""

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
RECORD = "unshard.json"
ADAPTER_FOLDER = "lora_adapter"
VALUE_HEAD = "value_head.safetensors"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
PROCESSOR_CONFIG = "processor_config.json"
MODULES = "modules.json"
"""sentence-transformers lists a model's pooling and other modules in this file."""
GENERATION_CODE = "custom_generate"

VOCABULARIES = (
    *(TOKENIZER, "tokenizer.model", "tokenizer.model.v*", "vocab.json", "vocab.txt", "tekken.json"),
    *("spiece.model", "sentencepiece*.model", "spm*.model", "tiktoken.model", "*.tiktoken"),
    *("source.spm", "vocab-src.json", "prophetnet.tokenizer"),
)
"""Each of these files holds a tokenizer's vocabulary."""
OTHER_VOCABULARY = "*.model"
"""A tokenizer that has its own code may give its vocabulary any such name."""
VOCABULARY_PARTS = (
    *("merges.txt", "bpe.codes", "dict.txt", "target.spm", "target_vocab.json", "vocab-tgt.json"),
    *("entity_vocab.json", "normalizer.json", "emoji.json", "byte_maps.json", "word_shape.json"),
    "word_pronunciation.json",
)
"""transformers' tokenizers read these files together with a vocabulary."""
TEMPLATES = "*chat_template*.jinja", PROCESSOR_TEMPLATE, f"{NAMED_TEMPLATES}/*.jinja"
LICENCES = "LICENSE*", "NOTICE*"
SETTINGS = (
    *(TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, GENERATION_CONFIG, "*processor_config.json"),
    *("audio_tokenizer_config.json", "spk_dict.pt", "speaker_embeddings_path.json", MODULES),
    *("config_sentence_transformers.json", "sentence_*_config.json", "router_config.json"),
)
"""The other files that loaders look for by name. Any further file is named by one of these."""
SUBMODELS = "*_tokenizer", "[0-9]_*", "[0-9][0-9]_*"
"""The usual folders of a processor's further tokenizers, and of sentence-transformers' modules."""
QUANTISERS = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
"""Where some quantisers describe their weights, in place of the config."""

_FOLDERS = *SUBMODELS, NAMED_TEMPLATES, GENERATION_CODE
_BY_NAME = *VOCABULARIES, OTHER_VOCABULARY, *VOCABULARY_PARTS, *TEMPLATES, *LICENCES, *SETTINGS
SIDE_FILES = *_BY_NAME, "*.py", *(f"{folder}/*" for folder in _FOLDERS)
"""The files to download with a config, since a model may need them."""

_WEIGHTS = "*.safetensors", "pytorch_model*.bin", "adapter_model*.bin"
_USUAL_WEIGHTS = "model*", "pytorch_model*", "adapter_model*", ADAPTER_FOLDER
_DESCRIPTIONS = CONFIG, ADAPTER_CONFIG, RECORD, "*.index.json"
# Any other script may be someone's work.
_CODE = "model*ing*.py", "configuration*.py", "tokenization*.py", "*processing_*.py"
_PARTS = (
    *(*_WEIGHTS, *_BY_NAME, *_DESCRIPTIONS, *_CODE, *QUANTISERS),
    *("*.json*.orig", "*.jinja.orig", "README.md", ".gitattributes"),
)
_LITTER = (
    *("lost+found", ".DS_Store", "._*", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"),
    *(".directory", ".nfs*", ".snapshot", ".Trash*", ".fseventsd", ".Spotlight-V100", ".gitkeep"),
)


def contents_of(file: SideFile) -> bytes:
    """Return the bytes of a side file."""
    return file if isinstance(file, bytes) else read_bytes(file, most=1 << 32)


def recorded_side_files(folder: StoragePath) -> list[str]:
    """Return the side files that unshard wrote into a folder, as far as its record can be read."""
    with suppress(UnshardError):
        if RECORD in names_in(folder):
            names = read_json(folder / RECORD).get("side_files")
            return list(map(str, names)) if isinstance(names, list) else []
    return []


def matches(name: str, *patterns: str) -> bool:
    """Return whether a file's name matches any of the glob patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_litter(name: str) -> bool:
    """Return whether a system or a file browser left the file, in a folder that looks empty."""
    return matches(name, *_LITTER)


def is_weights(name: str) -> bool:
    """Return whether a file or folder holds weights."""
    return matches(name, *_WEIGHTS) or name == ADAPTER_FOLDER


def is_model(names: list[str]) -> bool:
    """Return whether a folder's weights are a model's. Data sets come as safetensors too."""
    weights = [name for name in names if is_weights(name)]
    described = any(matches(name, *_DESCRIPTIONS) for name in names)
    return bool(weights) and (described or all(matches(n, *_USUAL_WEIGHTS) for n in weights))


def goes_with_weights(name: str) -> bool:
    """Return whether a file holds weights, or is out of date once the weights are replaced."""
    return is_weights(name) or (name != CONFIG and matches(name, *_DESCRIPTIONS))


def is_model_file(name: str) -> bool:
    """Return whether a file, named by its path in a model's folder, is a part of that model."""
    folder, inside, rest = name.partition("/")
    if inside:
        is_part = matches(rest, *_PARTS, "*.jinja", "generate.py", "requirements.txt")
        return is_part and matches(folder, ADAPTER_FOLDER, *_FOLDERS)
    return matches(name, *_PARTS)


def is_tokenizer(name: str) -> bool:
    """Return whether a file shows that its folder has a tokenizer."""
    return matches(name, *VOCABULARIES, OTHER_VOCABULARY, TOKENIZER_CONFIG)


def belongs_to_model(path: StoragePath, copies: Collection[str] = ()) -> bool:
    """Return whether a file or folder is a part of a model, and so may be replaced with the model.

    `copies` has the names, of files and of folders, that are known to be the model's.
    """
    name = path.name
    if not path.is_dir():
        is_inner = is_model_file(f"{path.parent.name}/{name}")
        return name in copies or is_litter(name) or matches(name, *_PARTS) or is_inner
    if name in copies or matches(name, ADAPTER_FOLDER, "huggingface", *_FOLDERS):
        return all(belongs_to_model(path / inner, copies) for inner in names_in(path))
    return name == "__pycache__"
