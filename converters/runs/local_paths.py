"""Keep the trainer's paths and credentials out of the settings that go into an output."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from unshard.converters.findings import Findings
from unshard.converters.storage.hub import REPO_ID

_PATH = re.compile(r"(/[^/\s][^/\n]*/|~/|\.\.?/|[A-Za-z]:\\|file://).*")
_CACHED = re.compile(r".*/models--([\w.-]+)/snapshots/(\w+)/?")
_USERS_TEXT = re.compile(r".*(label2id|id2label|tokens?|tokens_decoder|template|prompts?|strings)")
_ORIGINS = re.compile(r"_?name_or_path|cache_dir|(tokenizer|vocab|merges|.*_map|.*_tokens)_file")
"""These fields say where the trainer found a file. A loader sets them itself."""
_CREDENTIALS = re.compile(r"token|(use_auth|auth|access|api|hub|hf)_(token|key)")
_LOGIN = re.compile(r"^(\w+://)[^/@\s]+:[^/@\s]+@")
_BASE = "base_model_name_or_path"


def hub_id_of(name: object) -> str | None:
    """Return the Hub id that a recorded name or a path in the Hub's cache stands for, if any.

    >>> hub_id_of("/cache/models--Qwen--Qwen3-8B/snapshots/b968826"), hub_id_of("/data/qwen")
    ('Qwen/Qwen3-8B', None)
    """
    if not isinstance(name, str):
        return None
    if cached := _CACHED.fullmatch(name):
        return cached[1].replace("--", "/")
    return name if REPO_ID.fullmatch(name) and not os.path.exists(name) else None


def revision_in(path: str) -> str | None:
    """Return the revision that a path in the Hub's cache names."""
    cached = _CACHED.fullmatch(path)
    return cached[2] if cached else None


def without_local_paths(
    fields: Mapping[str, Any], file: str, findings: Findings | None = None
) -> dict[str, Any]:
    """Return the fields of a JSON file with no local path and no access token among them.

    A path in the Hub's cache becomes its Hub id. Any other path that a loader may need is cut to
    its last name, with a note.
    """

    def cleaned(key: str, value: Any) -> Any:
        if _USERS_TEXT.fullmatch(key):
            return value
        if isinstance(value, dict):
            return {k: cleaned(k, v) for k, v in value.items() if not _is_dropped(k, v)}
        if isinstance(value, list):
            return [cleaned(key, item) for item in value]
        if key == _BASE:
            return hub_id_of(value)
        if not isinstance(value, str):
            return value
        if not _PATH.fullmatch(value):
            return _LOGIN.sub(r"\1", value)
        if hub_id_of(value):
            return hub_id_of(value)
        if key.startswith("Auto") and "--" in value:
            return value.rpartition("--")[2]  # The class's code is copied into the output.
        name = PurePosixPath(value.replace("\\", "/")).name
        if findings:
            findings.notes.append(
                f"{file} had a local path as its {key}, which is now {name!r}. If the model loads "
                "something from there, set that field to a Hub id."
            )
        return name

    return dict(cleaned("", dict(fields)))


def _is_dropped(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    is_origin = _ORIGINS.fullmatch(key) and "/" in value and hub_id_of(value) != value
    return bool(_CREDENTIALS.fullmatch(key) or is_origin)
