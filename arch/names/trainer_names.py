"""The names that a trainer with its own model code gives to a model's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unshard.arch.names.rewrites import Rewrite


@dataclass(frozen=True, kw_only=True)
class TrainerNames:
    """How one trainer's tensors become those of Hugging Face's classes, in any checkpoint format.

    >>> names = TrainerNames(
    ...     trainer="minitrain",
    ...     marker=r"wte\\.weight",
    ...     classes={"Qwen2ForCausalLM": [Rewrite(r"^wte\\.", ["model.embed_tokens."])]},
    ... )
    """

    trainer: str
    """The trainer's name, for messages."""
    marker: str
    """A regular expression. A checkpoint is this trainer's if it matches a tensor's whole name."""
    classes: Mapping[str, Sequence[Rewrite]]
    """For each class of transformers, the rewrites that lead to its names. They apply in turn.

    A name in the result may hold an `{expression}` over the config. A checkpoint whose config names
    any other class is refused, since names do not show the order of a tensor's rows.
    """
    config: Mapping[str, Any] = field(default_factory=dict)
    """Settings of the trainer's models, which the language model's config must not contradict."""
    way_out: str = "export the model with the trainer's own tool"
    """What a user can do about a class that is not in `classes`."""
