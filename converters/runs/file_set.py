"""A set of side files, whose JSON files are parsed once and rewritten only if they change."""

import json
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.findings import about
from unshard.converters.storage.hf_files import TOKENIZER_CONFIG, SideFile, contents_of, matches
from unshard.converters.storage.inputs import (
    MOST_JSON_ITEMS,
    MOST_SETTINGS_ITEMS,
    parse_json,
    read_bytes,
)
from unshard.converters.storage.protocol import StoragePath

Fields = dict[str, Any]
_MOST_INDENTED = 1 << 20
"""Indenting is slow, and can make a deeply nested file a hundred times as large."""


@dataclass
class FileSet:
    """Side files, by their names in a model's folder."""

    files: dict[str, SideFile] = field(default_factory=dict)
    folders: dict[str, StoragePath] = field(default_factory=dict)
    """The folder that each file came from, even if the file has been rewritten since."""
    _parsed: dict[str, Any] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def matching(self, *patterns: str) -> list[str]:
        """Return the names of the files that match any of the glob patterns."""
        return [name for name in self.files if matches(name, *patterns)]

    def add(self, name: str, folder: StoragePath) -> None:
        """Add the file of this name in a folder."""
        self.files[name], self.folders[name] = folder / name, folder

    def take(self, other: "FileSet", *names: str) -> None:
        """Add those of the named files that the other set has and this set lacks."""
        for name in names:
            if name in other and name not in self:
                self.add(name, other.folders[name])

    def text(self, name: str) -> str:
        """Return a file's text, for searching and comparing."""
        return contents_of(self.files[name]).decode(errors="replace")

    def fields(self, name: str) -> Fields:
        """Return the object in a JSON file, or an empty one if there is no such file.

        A file that does not parse is refused. The result must not be changed in place.
        """
        found = self.value(name) if name in self.files else {}
        if not isinstance(found, dict):
            raise UnshardError(f"{name} is not a JSON object. Repair or replace it.")
        return found

    def value(self, name: str) -> Any:
        """Return whatever a JSON file holds, which may be a list."""
        if name not in self._parsed:
            file = self.files[name]
            data = file if isinstance(file, bytes) else read_bytes(file)
            with about(name if isinstance(file, bytes) else file):
                is_list = data.lstrip().startswith(b"[")
                most = MOST_SETTINGS_ITEMS if _is_settings(name) else MOST_JSON_ITEMS
                self._parsed[name] = (
                    parse_json(b'{"":%b}' % data, most)[""] if is_list else parse_json(data, most)
                )
        return self._parsed[name]

    def set_fields(self, name: str, fields: Fields) -> None:
        """Give a JSON file new contents. A file that has them already keeps its bytes."""
        if fields != self.fields(name):
            text = json.dumps(fields, ensure_ascii=False)
            if len(text) < _MOST_INDENTED:
                text = json.dumps(fields, indent=2, ensure_ascii=False)
            self.files[name] = f"{text}\n".encode(errors="backslashreplace")
            self._parsed[name] = fields

    def update(self, name: str, **changes: Any) -> None:
        """Set some fields of a JSON file."""
        self.set_fields(name, self.fields(name) | changes)

    def remove_fields(self, name: str, *keys: str) -> None:
        """Remove some fields of a JSON file, if the file has them."""
        self.set_fields(name, {k: v for k, v in self.fields(name).items() if k not in keys})


def _is_settings(name: str) -> bool:
    """Return whether a file is a config. A tokenizer's may list very many added tokens."""
    return name.endswith("config.json") and not name.endswith(TOKENIZER_CONFIG)
