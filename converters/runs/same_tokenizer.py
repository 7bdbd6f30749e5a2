"""Telling whether two saves have the same tokenizer and chat template."""

import json
from collections.abc import Mapping
from typing import Any

from unshard.converters.runs.file_set import FileSet
from unshard.converters.runs.model_files import strings_in
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import SideFile

_SETTINGS = "tokenizer_config.json"
_DECISIVE = {
    "tokenizer.json": ("normalizer", "pre_tokenizer", "added_tokens", "model"),
    _SETTINGS: ("bos_token", "eos_token"),
}
"""The fields that decide the ids. The others hold state, such as the last batch's padding."""


def tokenizer_difference(
    first: Mapping[str, SideFile], second: Mapping[str, SideFile]
) -> str | None:
    """Name something in which the tokenizers among two sets of side files differ, if anything."""
    both = sorted(name for name in first.keys() & second.keys() if is_vocabulary(name))
    if not both and any(map(is_vocabulary, first)) and any(map(is_vocabulary, second)):
        return "the kinds of file that they have"
    for name in [*both, *({_SETTINGS} & first.keys() & second.keys())]:
        if not same_meaning(name, first[name], second[name]):
            return name
    a, b = Tokenizer(FileSet(dict(first))), Tokenizer(FileSet(dict(second)))
    if any(a.adds(role) != b.adds(role) for role in ("bos", "eos")):
        return "the tokens that they put around a text"
    if _tokens_without_ids(a) != _tokens_without_ids(b):
        return "their special tokens"
    return "their chat templates" if a.templates != b.templates else None


def same_meaning(name: str, first: SideFile, second: SideFile) -> bool:
    """Tell whether two versions of a tokenizer's file give the same ids."""
    a, b = hf_files.contents_of(first), hf_files.contents_of(second)
    try:
        return a == b or bool(_meaning(name, a) == _meaning(name, b))
    except (AttributeError, ValueError):  # One of them is no JSON object.
        return False


def is_vocabulary(name: str) -> bool:
    """Tell whether a side file lists a tokenizer's tokens or merges."""
    is_list = name in ("merges.txt", "added_tokens.json")
    return is_list or (hf_files.is_tokenizer(name) and name != _SETTINGS)


def _meaning(name: str, contents: bytes) -> Any:
    if not name.endswith(".json"):
        return contents
    fields = json.loads(contents)
    if name not in _DECISIVE:
        return fields
    # Older tokenizers store a special token as an object that has its text under `content`.
    values = (fields.get(key) for key in _DECISIVE[name])
    return [value.get("content", value) if isinstance(value, dict) else value for value in values]


def _tokens_without_ids(tokenizer: Tokenizer) -> set[str]:
    """Return the special tokens that only the settings list. transformers adds them on loading."""
    fields = (tokenizer.settings.get(f"{kind}_special_tokens") for kind in ("additional", "extra"))
    return {token for token in strings_in(list(fields)) if tokenizer.id_of(token) is None}
