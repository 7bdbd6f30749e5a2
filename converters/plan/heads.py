"""Which head the output gets, and from which tensors."""

from collections.abc import Mapping
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters.plan.config import class_of
from unshard.converters.plan.plan import Plan
from unshard.converters.tensors import LazyTensor, zeros


def generates(config: Mapping[str, Any]) -> bool:
    """Whether the config's class has a language head."""
    return class_of(config).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))


def head_of_class(name: str) -> HeadKind | None:
    endings = CLASS_ENDINGS.items()
    return next((head for head, end in endings if name.lower().endswith(end.lower())), None)


def choose_head(
    heads: Mapping[str, LazyTensor], asked: HeadKind | None, config: Mapping[str, Any], task: object
) -> HeadKind:
    """Shapes decide, since a critic's config often still describes the language model."""
    stated = head_of_class(class_of(config))
    if "score" not in heads and "reward" not in heads:
        if asked in ("token", "sequence"):
            raise UnshardError(
                f"a {asked} classification head was asked for, but this is a language model with "
                "no value head. Leave the head on auto, or give the critic's checkpoint."
            )
        return "lm"
    if asked == "lm" and "lm_head" not in heads:
        raise UnshardError(
            "a language head was asked for, but this model has a value head in its place. "
            "Leave the head on auto, or give the actor's checkpoint."
        )
    rewards = "reward" in heads or stated == "sequence" or task == "SEQ_CLS"
    return asked or ("sequence" if rewards else "token")


def head_tensors(heads: Mapping[str, LazyTensor], plan: Plan) -> dict[str, LazyTensor]:
    """The tensors of the chosen head, by role. Says what it leaves behind."""
    if plan.head == "lm":
        used = {role: role for role in heads if role == "lm_head"}
    elif "reward" in heads and (plan.head == "sequence" or "score" not in heads):
        used = {"score": "reward"}
    else:
        roles = ("score", "score_bias") if plan.head == "token" else ("score",)
        used = {role: role for role in roles if role in heads}
    left = set(heads) - set(used.values())
    if "score_bias" in left and "score" not in left:
        plan.notes.append(
            "The head's trained bias is left out, because ForSequenceClassification has none: "
            "every score moves by that constant. `--head token` keeps it."
        )
        plan.losses.append("the head's bias is left out")
    for role, what in ("score", "value head"), ("reward", "reward_head"):
        if role in left:
            plan.notes.append(f"The model's {what} is left out; --head chooses between the heads.")
            plan.losses.append(f"the {what} is left out")
    tensors = {role: heads[source] for role, source in used.items()}
    if plan.head != "lm":
        score = tensors["score"]
        if len(score.shape) != 2 or not 0 < score.shape[0] <= 1 << 20:
            raise UnshardError(f"the value head is {list(score.shape)}, not [labels, hidden size].")
        if plan.head == "token":
            tensors.setdefault("score_bias", zeros(score.shape[:1], score.dtype))
    return tensors
