"""Read and edit a tokenizer's files as data, without the libraries that run a tokenizer."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unshard.arch.names.tokenizer_classes import (
    GENERIC,
    LOSES_SPECIAL_TOKENS,
    ONLY_IN_5,
    READS_LEGACY,
    REBUILDS_POST_PROCESSOR,
    WANTS_SENTENCEPIECE,
)
from unshard.converters.runs.file_set import Fields, FileSet
from unshard.converters.storage.hf_files import (
    ADDED_TOKENS,
    NAMED_TEMPLATES,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    is_tokenizer,
)

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA = "additional_special_tokens"


@dataclass
class Tokenizer:
    """The tokenizer among some side files. A field of an unexpected form counts as absent."""

    files: FileSet

    @property
    def exists(self) -> bool:
        """Whether there is a tokenizer at all."""
        return any(map(is_tokenizer, self.files.files))

    @property
    def settings(self) -> Fields:
        """The fields of `tokenizer_config.json`."""
        return self.files.fields(TOKENIZER_CONFIG)

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        """The id of each token, apart from added ones. A sentencepiece model is not read."""
        model = self.files.fields(TOKENIZER).get("model")
        listed = model.get("vocab") if isinstance(model, dict) else None
        vocabulary = listed or self.files.fields("vocab.json")
        with suppress(LookupError, TypeError):
            if isinstance(vocabulary, list):
                vocabulary = {pair[0]: number for number, pair in enumerate(vocabulary)}
        return _ids_in(vocabulary)

    @property
    def added(self) -> dict[str, int]:
        """The id of each added token."""
        ids: Fields = {}
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            listed = self.files.fields(TOKENIZER).get("added_tokens", ())
            ids |= {token["content"]: token["id"] for token in listed}
            ids |= self.files.fields(ADDED_TOKENS)
            decoder = self.settings.get("added_tokens_decoder", {})
            ids |= {token["content"]: int(number) for number, token in decoder.items()}
        return _ids_in(ids)

    @property
    def size(self) -> int | None:
        """The highest id plus one, if the files show any id."""
        return max([*self._vocabulary.values(), *self.added.values()], default=-1) + 1 or None

    def id_of(self, token: str) -> int | None:
        """Return the id of a text that is one token."""
        return self.added.get(token, self._vocabulary.get(token))

    def special_token(self, role: str) -> str | None:
        """Return the text of the `bos`, `eos` or `pad` token."""
        sources = [self.files.fields(SPECIAL_TOKENS), self.settings]
        if "added_tokens_decoder" in self.settings:
            sources.reverse()  # transformers then prefers the settings to the older file.
        key = f"{role}_token"
        token = next((fields[key] for fields in sources if key in fields), None)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def special_ids(self) -> dict[str, int]:
        """Return the known ids of the special tokens, under the names that a config has."""
        texts = {role: self.special_token(role) for role in ("bos", "eos", "pad")}
        return _ids_in(
            {f"{role}_token_id": text and self.id_of(text) for role, text in texts.items()}
        )

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. Their own files win over the settings, as in transformers."""
        named = self.files.matching(f"{NAMED_TEMPLATES}/*.jinja")
        found = {n.partition("/")[2].removesuffix(".jinja"): self.files.text(n) for n in named}
        if TEMPLATE in self.files:
            found["default"] = self.files.text(TEMPLATE)
        stated = self.settings.get("chat_template")
        if not found and isinstance(stated, str):
            found["default"] = stated
        elif not found and isinstance(stated, list):
            with suppress(KeyError, TypeError):
                found = {str(each["name"]): str(each["template"]) for each in stated}
        return {name: text for name, text in found.items() if text}

    def adds(self, role: str) -> bool:
        """Return whether the tokenizer puts its `bos` token before a text, or its `eos` after."""
        if TOKENIZER not in self.files:
            return bool(self.settings.get(f"add_{role}_token"))
        pieces = _template_of(self.files.fields(TOKENIZER).get("post_processor"))
        return "SpecialToken" in pieces[0 if role == "bos" else -1]

    def set_templates(self, templates: Mapping[str, str]) -> None:
        """Write chat templates to their own files, where processors find them too."""
        for name, text in templates.items():
            file = f"{NAMED_TEMPLATES}/{name.replace('/', '_')}.jinja"
            self.files.files[TEMPLATE if name == "default" else file] = text.encode()
        self.files.remove_fields(TOKENIZER_CONFIG, "chat_template")

    def add_special_tokens(self, tokens: Iterable[str]) -> None:
        """Add special tokens, with the ids that transformers' `add_special_tokens` gives them."""
        new = [token for token in dict.fromkeys(tokens) if token not in self.added]
        if not new:
            return
        for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS):
            listed = self.files.fields(name).get(_EXTRA) or []
            if isinstance(listed, list) and (name == TOKENIZER_CONFIG or listed):
                self.files.update(name, **{_EXTRA: [*listed, *(t for t in new if t not in listed)]})
        # With no ids to go by, that list is enough: transformers adds the tokens as it loads.
        if self._vocabulary:
            self._number(new)

    def _number(self, tokens: list[str]) -> None:
        """Give tokens the next free ids, in each file that lists added tokens."""
        entries: Fields = {}
        free = self.size or 0
        for token in tokens:
            number = self._vocabulary.get(token, free)
            free = max(free, number + 1)
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            entries[str(number)] = {"content": token, **flags, "special": True}
        if ADDED_TOKENS in self.files:
            ids = {entry["content"]: int(number) for number, entry in entries.items()}
            self.files.set_fields(ADDED_TOKENS, self.files.fields(ADDED_TOKENS) | ids)
        if isinstance(decoder := self.settings.get("added_tokens_decoder"), dict):
            entries = decoder | entries
            self.files.update(TOKENIZER_CONFIG, added_tokens_decoder=entries)
        if TOKENIZER in self.files:
            # The tokenizers library numbers added tokens in turn, so the list must have no gap.
            listed = self.files.fields(TOKENIZER).get("added_tokens") or []
            by_id = {int(n): {"id": int(n), **entry} for n, entry in entries.items()}
            by_id |= {entry["id"]: entry for entry in listed}
            self.files.update(TOKENIZER, added_tokens=[by_id[n] for n in sorted(by_id)])

    def suit_transformers_4(self) -> None:
        """Rewrite settings that transformers 5 saved, so that 4 and 5 load them with equal ids."""
        settings = dict(self.settings)
        if isinstance(settings.get("extra_special_tokens"), list):
            listed = settings.pop("extra_special_tokens")
            settings[_EXTRA] = listed or settings.get(_EXTRA) or []
        kind = str(settings.get("tokenizer_class"))
        by_5 = settings.get("backend") == "tokenizers" or kind in ONLY_IN_5
        # transformers 4 has an attribute such as `image_token` only if this field names it.
        named = settings.pop("model_specific_special_tokens", None) or {
            role: token
            for role, token in settings.items()
            if by_5 and role.endswith("_token") and role not in _ROLES and isinstance(token, str)
        }
        if named:
            settings.setdefault("extra_special_tokens", named)
        if by_5 and TOKENIZER in self.files and "auto_map" not in settings:
            settings |= self._as_the_file_says(kind.removesuffix("Fast"), settings)
        self.files.set_fields(TOKENIZER_CONFIG, settings)

    def _as_the_file_says(self, kind: str, settings: Fields) -> Fields:
        """Return the settings under which transformers leaves `tokenizer.json` as it is."""
        changes: Fields = {}
        if kind in WANTS_SENTENCEPIECE and settings.get("add_prefix_space") is not None:
            changes["padding_side"] = settings.get("padding_side", WANTS_SENTENCEPIECE[kind])
        loses_tokens = kind == LOSES_SPECIAL_TOKENS and (self.adds("bos") or self.adds("eos"))
        if changes or loses_tokens or kind in ONLY_IN_5:
            changes["tokenizer_class"] = GENERIC
            # Otherwise transformers 4 also returns token_type_ids, which `generate` refuses.
            inputs = settings.get("model_input_names", ["input_ids", "attention_mask"])
            changes["model_input_names"] = inputs
        elif kind.removesuffix("Tokenizer") in REBUILDS_POST_PROCESSOR:
            changes |= {f"add_{role}_token": self.adds(role) for role in ("bos", "eos")}
        splitter = self.files.fields(TOKENIZER).get("pre_tokenizer")
        if isinstance(splitter, dict) and splitter.get("add_prefix_space"):
            changes["add_prefix_space"] = True
        # transformers 5 does not save this setting, and builds the splitter anew from it.
        is_legacy = isinstance(splitter, dict) and splitter.get("prepend_scheme") == "always"
        if is_legacy and kind == READS_LEGACY:
            changes["legacy"] = True
        return changes


def _ids_in(found: object) -> dict[str, int]:
    pairs = found.items() if isinstance(found, dict) else ()
    return {token: number for token, number in pairs if type(number) is int}


def _template_of(processor: Any) -> list[Fields]:
    """Return the pieces that a post-processor makes of one text: the text, and special tokens."""
    with suppress(AttributeError, TypeError):
        for step in processor.get("processors") or [processor]:
            if pieces := [piece for piece in step.get("single") or () if isinstance(piece, dict)]:
                return pieces
    return [{}]
