"""Which head the output gets, and from which tensors."""

from collections.abc import Sequence

from unshard.arch import UnshardError
from unshard.arch.language.spec import HeadKind
from unshard.arch.names import transformers
from unshard.converters.configs.hf_config import Config, class_of, head_of_class, with_head
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents, Tensors
from unshard.converters.passes.with_base import Headed
from unshard.converters.request import Equal, Request
from unshard.converters.tensors.lazy import zeros


def with_one_head(
    sources: Sequence[Contents], request: Request, equal: Equal, findings: Findings
) -> tuple[HeadKind, Headed, Config]:
    """The head, the tensors that each source gives to it, and the config of that class."""
    headed = next((source for source in sources if source.heads.tensors), sources[0])
    stated = None if request.any_head else head_of_class(class_of(request.config))
    head = _choose(headed.heads.tensors, request, stated)
    headless = request.spec and not headed.heads.tensors and request.lora != "adapter"
    if headless and stated in ("token", "sequence") and not request.head:
        findings.problems.append(
            f"the config is for {stated} classification, but the checkpoint has no value "
            "head. Give the critic's checkpoint, or `--head lm` for the language model."
        )
    tensors = _tensors(headed, head, equal, findings)
    if head == "token" and "score_bias" not in tensors:
        tensors["score_bias"] = zeros(tensors["score"].shape[:1], tensors["score"].dtype)
        if not (request.head or stated == "token" or request.any_head):
            findings.notes.append(
                "The value head has no bias, so it is written as a critic with a bias of zero. "
                "If it is a reward model, `--head sequence` is what you mean."
            )
    labels = tensors["score"].shape[0] if "score" in tensors else 0
    config = with_head(request.config, request.spec, head, labels)
    if head == "sequence" and config.get("pad_token_id") is None:
        findings.notes.append("The config has no pad_token_id; set one to score in batches.")
    name = class_of(config)
    own_code = any(str(code).endswith(f".{name}") for code in _remote_classes(config))
    if name and (request.spec or head != "lm") and not (transformers.has_class(name) or own_code):
        findings.notes.append(
            f"transformers {transformers.version()} has no {name}, and the config's auto_map names "
            "no code for it. Whatever loads this model must supply that class."
        )
    return head, [(source, tensors if source is headed else {}) for source in sources], config


def _remote_classes(config: Config) -> list[object]:
    return list(config["auto_map"].values()) if isinstance(config.get("auto_map"), dict) else []


def _choose(heads: Tensors, request: Request, stated: HeadKind | None) -> HeadKind:
    """Shapes decide, since a critic's config often still describes the language model."""
    asked = request.head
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
    task = request.lora_settings.fields.get("task_type")
    rewards = "reward" in heads or stated == "sequence" or task == "SEQ_CLS"
    return asked or ("sequence" if rewards else "token")


def _tensors(source: Contents, head: HeadKind, equal: Equal, findings: Findings) -> Tensors:
    """The tensors of the chosen head, by role. Says what it leaves behind."""
    heads = source.heads.tensors
    if head == "lm":
        used = {role: role for role in heads if role == "lm_head"}
    elif "reward" in heads and (head == "sequence" or "score" not in heads):
        used = {"score": "reward"}
    else:
        roles = ("score", "score_bias") if head == "token" else ("score",)
        used = {role: role for role in roles if role in heads}
    left = set(heads) - set(used.values())
    embedding = source.body.get(source.heads.names.get("embedding", ""))
    if "lm_head" in left and embedding and equal(embedding, heads["lm_head"]):
        left.remove("lm_head")
    if "score_bias" in left and "score" not in left:
        findings.lose(
            "The head's trained bias is left out, because ForSequenceClassification has none: "
            "every score moves by that constant. `--head token` keeps it."
        )
    for role, what in ("lm_head", "lm_head"), ("score", "value head"), ("reward", "reward_head"):
        if role in left:
            findings.lose(f"The model's {what} is left out; --head chooses between the heads.")
    tensors = {role: heads[stored] for role, stored in used.items()}
    if head != "lm" and (len(shape := tensors["score"].shape) != 2 or not 0 < shape[0] <= 1 << 20):
        raise UnshardError(f"the value head is {list(shape)}, not [labels, hidden size].")
    return tensors
