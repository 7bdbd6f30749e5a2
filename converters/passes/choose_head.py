"""Choose the model's head, among the language, value and reward heads that a run may save."""

from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.language.spec import HeadKind
from unshard.arch.names import transformers
from unshard.converters.configs.hf_config import (
    Config,
    class_of,
    head_of_class,
    is_tied,
    with_head,
    with_language,
)
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents
from unshard.converters.passes.encoder_head import as_classifier
from unshard.converters.request import Request
from unshard.converters.runs.token_ids import stated_ids
from unshard.converters.tensors.lazy import Equal, Tensors, zeros

_TRL_VALUE_HEAD = {"score": "v_head.summary.weight", "score_bias": "v_head.summary.bias"}
_SCORE = f"{transformers.SCORE}.weight"
_TITLES = {"lm_head": "lm_head", "score": "value head", "reward": "reward_head"}


class Choice(NamedTuple):
    """The head that the model gets."""

    head: HeadKind
    config: Config
    """The config, naming the class that has this head."""
    value_head: Tensors
    """The value head that a policy has beside its language head."""


def choose_head(checkpoint: Contents, request: Request, equal: Equal, findings: Findings) -> Choice:
    """Choose the head, and put its tensors in `heads.chosen` of the source that has them."""
    if classifier := as_classifier(checkpoint, request):
        return Choice("lm", classifier, {})  # No tensor is set apart as a head.
    source = next((each for each in checkpoint.with_base if each.heads.tensors), checkpoint)
    stored = source.heads.tensors
    stated = None if request.any_head else head_of_class(class_of(request.config))
    head = _kind(source, _has_language_head(checkpoint, source, request), request, stated)
    headless = request.spec and not stored and request.lora != "adapter"
    if headless and stated in ("token", "sequence") and not request.head:
        findings.problems.append(
            f"the config is for {stated} classification, but the checkpoint has no value "
            "head. Give the critic's checkpoint, or `--head lm` for the language model."
        )

    roles = _stored_roles(stored, head)
    chosen = source.heads.chosen = {role: stored[own] for role, own in roles.items()}
    if head == "lm" and "lm_head" not in stored and checkpoint.adapter_only and checkpoint.base:
        base = checkpoint.base.heads  # An adapter with a value head still uses its base's lm_head.
        base.chosen = {role: base.tensors[role] for role in {"lm_head"} & base.tensors.keys()}
    beside = {}
    if head == "lm" and not request.head:
        beside = {role: name for role, name in _TRL_VALUE_HEAD.items() if role in stored}
    if beside:
        findings.notes.append(
            "The model is a policy with a value head, which is kept apart from the language "
            "model, under TRL's names. `--head token` gives the critic instead."
        )
    _report_unused(source, {*roles.values(), *beside}, equal, findings)

    labels = _labels(chosen) if head != "lm" else 0
    if head == "token" and "score_bias" not in chosen:
        chosen["score_bias"] = zeros((labels,), chosen["score"].dtype)
        if not (request.head or stated == "token" or request.any_head):
            findings.notes.append(
                "The value head has no bias, so it is written as a critic with a bias of zero. "
                "If it is a reward model, `--head sequence` is what you mean."
            )
    config = with_head(request.config, request.spec, head, labels)
    if head == "sequence":
        config = _with_padding(config, source, request, findings)
    _note_class(config, head, request, findings)
    return Choice(head, config, {name: stored[role] for role, name in beside.items()})


def _has_language_head(checkpoint: Contents, source: Contents, request: Request) -> bool:
    """Return whether the model can generate. TRL's wrapper keeps the whole language model."""
    if "lm_head" in source.heads.tensors:
        return True
    is_wrapped = source.heads.names.get("score") == _TRL_VALUE_HEAD["score"]
    if checkpoint.adapter_only:
        return is_wrapped and request.lora != "adapter"  # PEFT's folder has room for one head.
    return is_wrapped and bool(is_tied(request.config, request.spec))


def _kind(source: Contents, generates: bool, request: Request, stated: HeadKind | None) -> HeadKind:
    """Decide by the stored heads, since a critic's config often describes the language model."""
    asked, stored = request.head, source.heads.tensors
    if "score" not in stored and "reward" not in stored:
        if asked in ("token", "sequence"):
            raise UnshardError(
                f"a {asked} classification head was asked for, but this is a language model with "
                "no value head. Leave the head on auto, or give the critic's checkpoint."
            )
        return "lm"
    if asked == "lm" and not generates:
        raise UnshardError(
            "a language head was asked for, but this model has a value head in its place. "
            "Leave the head on auto, or give the actor's checkpoint."
        )
    if asked:
        return asked
    task = request.lora_settings.fields.get("task_type")
    if "reward" in stored or stated == "sequence" or task == "SEQ_CLS":
        return "sequence"
    if stated == "token" or task == "TOKEN_CLS" or request.role == "critic" or request.any_head:
        return "token"
    # Among transformers' classes, only a sequence classifier has a `score` without a bias.
    if source.heads.names.get("score") == _SCORE and "score_bias" not in stored:
        return "sequence"
    return "lm" if generates and request.role != "reward" else "token"


def _with_padding(config: Config, source: Contents, request: Request, findings: Findings) -> Config:
    """Return the config with the pad token under which a text is scored where the run scored it.

    A sequence classifier scores the last token that is not the pad token.
    """
    pad = stated_ids(config, "pad_token_id")
    if source.heads.names.get("score") == _TRL_VALUE_HEAD["score"]:
        if set(pad) & set(stated_ids(config, "eos_token_id")):
            findings.notes.append(
                "The run scored each text at its end token, which is also the pad token. So "
                "pad_token_id is now null, and texts must be scored one at a time."
            )
            return with_language(config, request.spec, pad_token_id=None)
    elif not pad and request.trainers_pad is not None:
        findings.assume(
            f"No file names a pad token, so pad_token_id is the end token, {request.trainers_pad}. "
            "TRL and ms-swift pad with that token when the tokenizer has no other."
        )
        return with_language(config, request.spec, pad_token_id=request.trainers_pad)
    if not pad:
        findings.notes.append(
            "The config has no pad_token_id, so each text is scored at its last token, and only "
            "one text at a time."
        )
    return config


def _stored_roles(stored: Tensors, head: HeadKind) -> dict[str, str]:
    """Map each role in the model's head to the role of the stored tensor that fills it."""
    if head != "lm" and "reward" in stored and (head == "sequence" or "score" not in stored):
        return {"score": "reward"}
    wanted = {"lm": ["lm_head"], "token": ["score", "score_bias"], "sequence": ["score"]}[head]
    return {role: role for role in wanted if role in stored}


def _labels(chosen: Tensors) -> int:
    shape = chosen["score"].shape
    if len(shape) != 2 or not 0 < shape[0] <= 1 << 20:
        raise UnshardError(f"the value head is {list(shape)}, not [labels, hidden size].")
    return shape[0]


def _report_unused(source: Contents, used: set[str], equal: Equal, findings: Findings) -> None:
    """Record the stored heads that the model leaves out."""
    stored = source.heads.tensors
    unused = stored.keys() - used
    embedding = source.body.get(source.heads.names.get("embedding", ""))
    if "lm_head" in unused and embedding and equal(embedding, stored["lm_head"]):
        unused.remove("lm_head")
    if "score_bias" in unused and "score" not in unused:
        bias = stored["score_bias"]
        if equal(bias, zeros(bias.shape, bias.dtype)) is False:
            findings.drop(
                "The head's trained bias is left out, because ForSequenceClassification has none: "
                "every score moves by that constant. `--head token` keeps it."
            )
    # The run's own folder or class says which head it trained, and so does the user's --head.
    for role, title in _TITLES.items():
        if role in unused:
            findings.leave_out(
                f"The model's {title} is left out; --head chooses between the heads."
            )


def _note_class(config: Config, head: HeadKind, request: Request, findings: Findings) -> None:
    """Tell the user what loading the model's class will need."""
    name, auto_map = class_of(config), config.get("auto_map")
    remote = auto_map.values() if isinstance(auto_map, dict) else ()
    has_code = transformers.has_class(name) or any(str(c).endswith(f".{name}") for c in remote)
    if name and (request.spec or head != "lm") and not has_code:
        findings.notes.append(
            f"transformers {transformers.version()} has no {name}, and the config's auto_map names "
            "no code for it. Whatever loads this model must supply that class."
        )
