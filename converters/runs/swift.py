"""What ms-swift records about a model in `args.json`, and nowhere else in a LoRA save."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import Spec
from unshard.converters.configs import rope
from unshard.converters.configs.hf_config import Config, language_config, with_language
from unshard.converters.findings import Findings
from unshard.converters.runs.swift_template import SwiftTemplate
from unshard.converters.runs.tokenizer import Tokenizer

ARGUMENTS = "args.json"
_SIGNS = "swift_version", "tuner_backend", "template_backend", "new_special_tokens"
_LENGTHS = (
    *("max_position_embeddings", "seq_length", "n_positions", "model_max_length"),
    *("seq_len", "max_seq_len", "max_sequence_length", "max_seq_length"),
)
_NOT_SCALING = "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"


@dataclass(frozen=True)
class SwiftRun:
    """The arguments of an ms-swift run. For any other run they are empty, and change nothing."""

    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "SwiftRun":
        """Return the run that an `args.json` describes. Other programs write such a file too."""
        return cls(fields if any(sign in fields for sign in _SIGNS) else {})

    @property
    def scores_texts(self) -> bool:
        """Whether the run trained a classifier of whole texts, such as a reward model."""
        return self.arguments.get("task_type") in ("seq_cls", "reranker")

    @property
    def qlora(self) -> str | None:
        """How bitsandbytes rounded the run's base, as `--qlora` names it, if the run used QLoRA."""
        if self.arguments.get("quant_method") != "bnb":
            return None
        if self.arguments.get("quant_bits") == 8:
            return "int8"
        kind = self.arguments.get("bnb_4bit_quant_type") or "nf4"
        return f"{kind}-double" if self.arguments.get("bnb_4bit_use_double_quant") else str(kind)

    def edited_config(self, config: Config, spec: Spec | None, findings: Findings) -> Config:
        """Return the base model's config with the RoPE scaling and length that the run set."""
        scaling, length = self.arguments.get("rope_scaling"), self.arguments.get("max_model_len")
        if not self.arguments:
            return config
        language, before = language_config(config, spec), config
        if _is_complete(scaling):
            config = with_language(config, spec, **_with_scaling(language, scaling))
        elif scaling:
            findings.mismatch(
                f"{ARGUMENTS} has rope_scaling = {scaling!r}, which gives no type or no factor"
            )
        if type(length) is int:
            lengths = {name: length for name in _LENGTHS if language.get(name) is not None}
            config = with_language(config, spec, **lengths)
        if config != before:
            now = language_config(config, spec)
            changed = ", ".join(f"{k} is {v!r}" for k, v in now.items() if language.get(k) != v)
            findings.notes.append(f"The config follows the run's {ARGUMENTS}: {changed}.")
        if self.scores_texts and self.arguments.get("problem_type"):
            config = config | {"problem_type": self.arguments["problem_type"]}
        return config

    def edit_tokenizer(self, tokenizer: Tokenizer, findings: Findings) -> None:
        """Give the base model's tokenizer the run's new tokens, chat format and system prompt."""
        tokens = _texts(self.arguments.get("new_special_tokens"))
        if tokens and not tokenizer.exists:
            findings.mismatch(
                f"{ARGUMENTS} has new_special_tokens, but there is no tokenizer to add them to "
                "(the base model's comes with --base)"
            )
        if not (self.arguments and tokenizer.exists):
            return
        tokenizer.add_special_tokens(tokens)
        if self.arguments.get("use_chat_template") is not False:
            SwiftTemplate(self.arguments).apply_to(tokenizer, findings)

    def stop_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """Return the ids of the single tokens at which the run's template ends an answer."""
        template = SwiftTemplate(self.arguments).fields
        words = _texts(template.get("stop_words")) + _texts(self.arguments.get("stop_words"))
        if self.arguments.get("use_chat_template") is not False:
            words += (word.strip() for word in _texts(template.get("suffix"))[-1:])
        return [number for number in map(tokenizer.id_of, words) if number is not None]


def _texts(value: object) -> list[str]:
    return [
        text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)
    ]


def _is_complete(scaling: object) -> bool:
    """Return whether ms-swift has worked out a RoPE scaling, as it does before it saves one."""
    return isinstance(scaling, dict) and (
        "factor" in scaling or rope.scaling_of(scaling)["rope_type"] in ("default", "longrope")
    )


def _with_scaling(language: Config, scaling: Any) -> Config:
    """Return the fields that give a language model's config this scaling, in both its forms."""
    parameters = language.get("rope_parameters") or {}
    by_layer_type = isinstance(parameters.get("full_attention"), dict)
    old = parameters["full_attention"] if by_layer_type else parameters
    old = (language.get("rope_scaling") or {}) | old
    new = {name: old[name] for name in _NOT_SCALING if name in old} | scaling
    new["rope_type"] = rope.scaling_of(scaling)["rope_type"]
    if rope.scaling_of(new) == rope.scaling_of(old):
        return {}
    shared = {name: new[name] for name in ("rope_theta", "partial_rotary_factor") if name in new}
    fields: Config = {"rope_scaling": {k: v for k, v in new.items() if k not in shared}, **shared}
    if parameters:
        fields["rope_parameters"] = parameters | {"full_attention": new} if by_layer_type else new
    return fields
