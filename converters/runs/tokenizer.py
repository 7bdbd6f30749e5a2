"""The little that a conversion needs to know of a tokenizer, read from its files as data."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import read_json
from unshard.converters.storage.protocol import StoragePath


@dataclass
class Tokenizer:
    files: Mapping[str, StoragePath]

    def _json(self, name: str) -> dict[str, Any]:
        # The files are copied whatever they hold, and nothing depends on reading them.
        with suppress(UnshardError):
            return read_json(self.files[name]) if name in self.files else {}
        return {}

    @cached_property
    def _ids(self) -> dict[str, int]:
        whole, settings = self._json("tokenizer.json"), self._json("tokenizer_config.json")
        ids: dict[Any, Any] = {}
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            vocab = whole.get("model", {}).get("vocab") or self._json("vocab.json")
            ids |= (
                vocab if isinstance(vocab, dict) else {pair[0]: n for n, pair in enumerate(vocab)}
            )
            ids |= {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
            ids |= self._json("added_tokens.json")
            added = settings.get("added_tokens_decoder", {})
            ids |= {token["content"]: int(number) for number, token in added.items()}
        return {token: number for token, number in ids.items() if type(number) is int}

    @property
    def size(self) -> int | None:
        """Its highest id, plus one."""
        return max(self._ids.values(), default=-1) + 1 or None

    def special_ids(self) -> dict[str, int]:
        """Under a model config's names."""
        named = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        tokens = {role: named.get(f"{role}_token") for role in ("bos", "eos", "pad")}
        texts = {role: t.get("content") if isinstance(t, dict) else t for role, t in tokens.items()}
        known = ((role, text) for role, text in texts.items() if isinstance(text, str))
        return {f"{role}_token_id": self._ids[text] for role, text in known if text in self._ids}
