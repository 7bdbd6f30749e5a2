"""Give a tokenizer the chat format that an ms-swift run trained with.

ms-swift formats chats with templates of its own, and saves the base's Jinja template untouched.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unshard.converters.findings import Findings
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.storage.hf_files import PROCESSOR_TEMPLATE

_MOST_TEMPLATE = 100_000
_QUERY, _SYSTEM = "{{QUERY}}", "{{SYSTEM}}"
_PLACEHOLDERS = {_QUERY: "message['content']", _SYSTEM: "messages[0]['content']"}
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+")
"""A piece of a prompt that a Jinja template has to spell out, such as `<|im_end|>` or `model`."""
_NEWLINE = r"(?:\n|\\n)"
"""A Jinja template has a line break as it is, or escaped within a string."""

_PROSE = r'\w[^{}<>\[\]"+~]*?'
"""Plain text in a Jinja template, with no tag or expression in it."""


@dataclass(frozen=True)
class SwiftTemplate:
    """The template that the arguments of an ms-swift run record."""

    arguments: Mapping[str, Any]

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The template's fields, which are recorded as the `repr` of a dataclass."""
        text, fields = str(self.arguments.get("template_meta"))[:_MOST_TEMPLATE], {}
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            call = ast.parse(re.sub(r"=<class ('[\w.<>]+')>", r"=\1", text), mode="eval").body
            if isinstance(call, ast.Call):
                fields = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
        return fields

    def apply_to(self, tokenizer: Tokenizer, findings: Findings) -> None:
        """Replace a chat template that the run did not use, and set the run's system prompt."""
        templates, files = tokenizer.templates, tokenizer.files
        if self._is_used and (built := self._replacement(tokenizer, findings)):
            templates = {"default": built}
        templates = {name: self._with_system(text) for name, text in templates.items()}
        if templates != tokenizer.templates:
            tokenizer.set_templates(templates)
        if own := _processors_template(tokenizer):
            files.update(PROCESSOR_TEMPLATE, chat_template=self._with_system(own))

    @property
    def _is_used(self) -> bool:
        """Whether the run formatted chats with this template, and not with the tokenizer's."""
        is_named = bool(self.arguments.get("template"))
        return is_named and self.arguments.get("template_backend") != "jinja"

    @property
    def _is_plain(self) -> bool:
        """Whether the template has no code of its own, so that its fields say everything."""
        return str(self.fields.get("template_cls")).endswith(".base.Template")

    def _text(self, field: str) -> str:
        """Return the text of a field, which may be a list of texts and token ids."""
        value = self.fields.get(field)
        pieces = value if isinstance(value, list) else [value]
        return "".join(piece for piece in pieces if isinstance(piece, str))

    def _replacement(self, tokenizer: Tokenizer, findings: Findings) -> str | None:
        """Return the run's template in Jinja, unless the base's has the same format.

        The base's is kept where possible, because it also formats tool calls.
        """
        name, has_own = self.arguments["template"], bool(tokenizer.templates)
        own = "".join([*tokenizer.templates.values(), _processors_template(tokenizer)])
        # ms-swift lists a template for each model of the base's type.
        listed = set(re.findall(r"template='([^']+)'", str(self.arguments.get("model_meta"))))
        is_overridden = bool(listed and name not in listed) or self._keeps_default_system(own)
        if has_own and not is_overridden and self._has_markers(own, tokenizer):
            return None
        if built := self._as_jinja(tokenizer):
            findings.notes.append(f"The chat template is the run's, ms-swift's {name}.")
        elif not has_own:
            findings.notes.append(
                "The model has no chat template: the base has none, and ms-swift's template "
                f"{name} cannot be written in Jinja."
            )
        # A type with one template may format chats in its own code, and not with its tokenizer.
        elif is_overridden or listed != {name}:
            findings.mismatch(
                f"the run trained with ms-swift's template {name}, which cannot be written in "
                "Jinja, and the output would have the base's own chat template in its place"
            )
        return built

    def _has_markers(self, jinja: str, tokenizer: Tokenizer) -> bool:
        """Return whether a Jinja template spells out what the run put before an answer.

        What comes before a query is no evidence, since a template may build that from the role.
        """
        opening = self._text("prompt").rpartition(_QUERY)[2]
        if self._is_plain:
            starts = self._text("thinking_prefix"), self._text("non_thinking_prefix")
            opening = " ".join([opening, *starts, str(self.arguments.get("response_prefix") or "")])
        if "eos_token" in jinja:
            jinja += tokenizer.special_token("eos") or ""
        markers = _MARKER.findall(re.sub(r"\{\{\w+\}\}", " ", opening))
        return all(marker in jinja for marker in markers)

    def _with_system(self, jinja: str) -> str:
        """Return a Jinja template that gives a chat without a system prompt the run's, or none."""
        given, default = self.arguments.get("system"), self._text("default_system")
        if given and isinstance(given, str):
            return _starting_with(given, jinja)
        if not self._is_used:
            return jinja
        if given is None and default:
            return jinja if _has_as_a_whole(default, jinja) else _starting_with(default, jinja)
        return self._without_system(jinja) if given == "" or self._is_plain else jinja

    def _without_system(self, jinja: str) -> str:
        """Return a Jinja template without any system turn that it spells out, prompt and all."""
        before, found, after = self._text("system_prefix").partition(_SYSTEM)
        before = before.removeprefix(self._text("prefix"))
        if not (before and found and after.strip()):
            return jinja
        return re.sub(_spelled(before) + _PROSE + _spelled(after), "", jinja)

    def _keeps_default_system(self, jinja: str) -> bool:
        """Return whether the run turned off a system prompt that cannot be cut from a template."""
        default = self._text("default_system")
        is_off = bool(default) and self.arguments.get("system") == ""
        return is_off and _has_as_a_whole(default, jinja) and self._without_system(jinja) == jinja

    def _as_jinja(self, tokenizer: Tokenizer) -> str | None:
        """Write the template in Jinja, if its fields are all that there is to it."""
        if not self._is_plain:
            return None
        fields = self.fields
        parts = {key: fields.get(key) or [] for key in ("prefix", "prompt", "chat_sep", "suffix")}
        parts["system_prefix"] = fields.get("system_prefix") or parts["prefix"]
        follows_tokenizer = fields.get("auto_add_bos")
        if follows_tokenizer and tokenizer.adds("eos"):
            return None
        start = "{{ bos_token }}" if follows_tokenizer and tokenizer.adds("bos") else ""
        jinja = {key: _pieces_as_jinja(pieces) for key, pieces in parts.items()}
        if None in jinja.values() or _SYSTEM in str(parts["prompt"]):
            return None
        return (
            f"{start}{{% if messages[0]['role'] == 'system' %}}{jinja['system_prefix']}"
            f"{{% else %}}{jinja['prefix']}{{% endif %}}"
            "{% for message in messages %}"
            f"{{% if message['role'] == 'user' %}}{jinja['prompt']}"
            f"{{% elif message['role'] == 'assistant' %}}{self._answer()}"
            f"{{% if loop.last %}}{jinja['suffix']}{{% else %}}{jinja['chat_sep']}{{% endif %}}"
            f"{{% endif %}}{{% endfor %}}{self._start_of_answer()}"
        )

    def _answer(self) -> str:
        """Write the Jinja for an answer in a chat, with the thinking that ms-swift adds or cuts."""
        answer, prefix = "{{ message['content'] }}", self._text("non_thinking_prefix")
        if prefix and self.arguments.get("add_non_thinking_prefix"):
            lacks = f"not message['content'].startswith(('<think>', {_quoted(prefix)}))"
            answer = f"{{% if {lacks} %}}{{{{ {_quoted(prefix)} }}}}{{% endif %}}{answer}"
        preserves = self.arguments.get("preserve_thinking")
        if preserves is None:
            preserves = self.fields.get("preserve_thinking")
        has_thoughts = self.fields.get("is_thinking") or self._thinks
        if preserves or not (has_thoughts or prefix):
            return answer
        # Earlier answers have their thinking only in a chat that is trained on as a whole.
        is_cut = "not loop.last"
        if preserves is None and "last_round" not in str(self.arguments.get("loss_scale")):
            is_cut += " and add_generation_prompt"
        cut = "message['content']"
        if has_thoughts:
            start = _quoted(self._text("history_thinking_prefix"))
            cut = f"{start} + {cut}.split('</think>')[-1].strip()"
        return f"{{% if {is_cut} %}}{{{{ {cut} }}}}{{% else %}}{answer}{{% endif %}}"

    @property
    def _thinks(self) -> bool:
        """Whether the run's model thinks before it answers, unless it is told otherwise."""
        if (asked := self.arguments.get("enable_thinking")) is not None:
            return bool(asked)
        return bool(self.fields.get("is_thinking")) and not self._text("non_thinking_prefix")

    def _start_of_answer(self) -> str:
        """Write the Jinja for the text that the model is given to continue, such as `<think>`."""
        thinking, plain = self._text("thinking_prefix"), self._text("non_thinking_prefix")
        if isinstance(given := self.arguments.get("response_prefix"), str):
            start = _quoted(given)
        elif thinking or plain:
            thinks = f"enable_thinking | default({json.dumps(self._thinks)})"
            start = f"{_quoted(thinking)} if {thinks} else {_quoted(plain)}"
        else:
            return ""
        return f"{{% if add_generation_prompt %}}{{{{ {start} }}}}{{% endif %}}"


def _processors_template(tokenizer: Tokenizer) -> str:
    return str(tokenizer.files.fields(PROCESSOR_TEMPLATE).get("chat_template") or "")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _spelled(text: str) -> str:
    """Return a pattern for a text as a Jinja template may spell it."""
    return _NEWLINE.join(map(re.escape, text.split("\n")))


def _has_as_a_whole(system: str, jinja: str) -> bool:
    """Return whether a Jinja template has this system prompt, and not as a part of a longer one."""
    edge = rf"(?:['\"<>]|{_NEWLINE})"
    return bool(re.search(f"{edge}{_spelled(system)}{edge}", jinja))


def _starting_with(system: str, jinja: str) -> str:
    """Return a Jinja template that starts a chat with this system prompt, unless it has one."""
    first = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    start = (
        "{%- if messages[0]['role'] != 'system' %}"
        f"{{%- set messages = [{first}] + messages %}}{{%- endif %}}"
    )
    return jinja if jinja.startswith(start) else start + jinja


def _pieces_as_jinja(pieces: object) -> str | None:
    """Write a list of texts, and of lists such as `["eos_token_id"]`, as Jinja expressions."""
    if not isinstance(pieces, list):
        return None
    terms = []
    for piece in pieces:
        if piece in (["bos_token_id"], ["eos_token_id"]):
            terms.append(piece[0].removesuffix("_id"))
        elif isinstance(piece, str):
            for text in filter(None, re.split(r"(\{\{\w+\}\})", piece)):
                if text.startswith("{{") and text not in _PLACEHOLDERS:
                    return None
                terms.append(_PLACEHOLDERS.get(text) or _quoted(text))
        else:
            return None
    return "".join(f"{{{{ {term} }}}}" for term in terms)
