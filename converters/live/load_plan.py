"""Which of a source's values go into each piece of a running model."""

from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.settings import TIED
from unshard.converters.findings import Findings
from unshard.converters.gather.from_hf import megatron_tensors
from unshard.converters.hf_model import Model
from unshard.converters.plan import Output, Plan
from unshard.converters.request import unread
from unshard.converters.tensors.computed import cast
from unshard.converters.tensors.lazy import LazyTensor, concat, zeros


class Fill(NamedTuple):
    name: str
    values: LazyTensor
    target: LazyTensor
    """The parameter's shards, joined."""


def apart(a: LazyTensor, b: LazyTensor) -> bool:
    """Plans a source with every head that it stores. `tied_pair` says when that matters."""
    return False


def tied_pair(live: Model, source: Plan) -> tuple[LazyTensor, LazyTensor] | None:
    """The source's embedding and head, if the model has one tensor for both."""
    assert source.model is not None
    shares = live.own.settings.get(TIED) or "lm_head" not in live.own.heads.tensors
    pair = [
        source.model.tensors.get(source.source.roles.get(r, "")) for r in ("embedding", "lm_head")
    ]
    return (pair[0], pair[1]) if live.head == "lm" and shares and pair[0] and pair[1] else None


def head_of_its_own() -> UnshardError:
    return UnshardError(
        "the model ties its head to its embedding, but the source has a head of its own. "
        "Build the model untied."
    )


def find_fills(live: Model, source: Plan, findings: Findings) -> list[Fill]:
    """Refuses before any parameter changes."""
    assert live.link_table and source.model
    heads = _heads(live, source, findings)
    # A model with both kinds of head exports one, but can load either.
    spare = (
        {source.source.roles.get(role) for role in ("score", "score_bias")}
        if "score" in heads
        else ()
    )
    body = {n: t for n, t in source.model.tensors.items() if n not in spare}
    values = megatron_tensors(Output(body, source.model.config), live.link_table, unread, findings)
    if absent := [name for name in live.own.body if name not in values]:
        wanted = dict.fromkeys(k.hf for n in absent for k in live.link_table.by_megatron[n] if k.hf)
        raise UnshardError(
            f"the model has {listing(wanted, 4)}, but the source lacks it. Check the path."
        )
    pairs = [(name, values[name], tensor) for name, tensor in live.own.body.items()]
    pairs += [(role, heads[role], t) for role, t in live.own.heads.tensors.items() if role in heads]
    if "reward" in live.own.heads.tensors and "score" in heads:
        pairs = [p for p in pairs if p[0] not in ("score", "score_bias") or live.head == "token"]
        pairs += [("reward", heads["score"], live.own.heads.tensors["reward"])] * (
            live.head != "token"
        )
    return [_fitted(*pair) for pair in pairs]


def _heads(live: Model, source: Plan, findings: Findings) -> dict[str, LazyTensor]:
    """The source's heads that the model has a place for, by role."""
    assert source.model is not None
    tensors, own = source.model.tensors, live.own.heads.tensors
    given = {role: tensors[name] for role, name in source.source.roles.items() if name in tensors}
    embedding = given.pop("embedding")
    if source.source.head == "lm":
        if live.head != "lm":
            findings.notes.append(
                "The source has no value head, so the model's is left as initialised."
            )
        return {"lm_head": given.get("lm_head", embedding)}
    if live.head == "lm" and "lm_head" in own and not live.own.settings.get(TIED):
        raise UnshardError(
            "the model has a language head, but the source lacks it. Check the path."
        )
    if live.head == "lm":
        return {"lm_head": embedding}
    score = given["score"]
    if "score_bias" not in own and any(
        p.store for p in given.get("score_bias", zeros((), score.dtype)).pieces
    ):
        findings.lose(
            f"The model has no place for the source's {source.source.roles['score_bias']}."
        )
    return {"score_bias": zeros(score.shape[:1], score.dtype)} | given


def _fitted(name: str, values: LazyTensor, target: LazyTensor) -> Fill:
    is_value = name in ("score", "score_bias", "reward")
    if values.shape[1:] != target.shape[1:] or (is_value and values.shape != target.shape):
        raise UnshardError(
            f"the model's {name} is {list(target.shape)}, but the source has it as "
            f"{list(values.shape)}. Check the path."
        )
    if values.shape != target.shape:  # Megatron pads the vocabulary.
        padding = target.shape[0] - values.shape[0], *values.shape[1:]
        values = concat([values, zeros(padding, values.dtype)])
    values = cast(name, values, target.dtype) if values.dtype.castable else values
    return Fill(name, values, target)
