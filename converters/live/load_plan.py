"""Which of a source's values go into each piece of a running model."""

from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.settings import TIED
from unshard.converters.findings import Findings
from unshard.converters.gather.from_hf import megatron_tensors
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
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


def tied_pair(
    live: HfModel, parameters: Contents, source: HfModel
) -> tuple[LazyTensor, LazyTensor] | None:
    """The source's embedding and head, if the model has one tensor for both."""
    shares = live.origin.settings.get(TIED) or "lm_head" not in parameters.heads.tensors
    pair = [source.tensors.get(source.roles.get(r, "")) for r in ("embedding", "lm_head")]
    return (pair[0], pair[1]) if live.head == "lm" and shares and pair[0] and pair[1] else None


def head_of_its_own() -> UnshardError:
    return UnshardError(
        "the model ties its head to its embedding, but the source has a head of its own. "
        "Build the model untied."
    )


def find_fills(
    live: HfModel, parameters: Contents, source: HfModel, findings: Findings
) -> list[Fill]:
    """Refuses before any parameter changes."""
    assert live.spec and live.link_table
    heads = _heads(live, parameters, source, findings)
    # A model with both kinds of head exports one, but can load either.
    spare = {source.roles.get(role) for role in ("score", "score_bias")} if "score" in heads else ()
    body = {n: t for n, t in source.tensors.items() if n not in spare}
    values = megatron_tensors(body, live.spec, source.config, live.link_table, findings)
    if absent := [name for name in parameters.body if name not in values]:
        wanted = dict.fromkeys(k.hf for n in absent for k in live.link_table.by_megatron[n] if k.hf)
        raise UnshardError(
            f"the model has {listing(wanted, 4)}, but the source lacks it. Check the path."
        )
    pairs = [(name, values[name], tensor) for name, tensor in parameters.body.items()]
    pairs += [
        (role, heads[role], t) for role, t in parameters.heads.tensors.items() if role in heads
    ]
    if "reward" in parameters.heads.tensors and "score" in heads:
        pairs = [p for p in pairs if p[0] not in ("score", "score_bias") or live.head == "token"]
        pairs += [("reward", heads["score"], parameters.heads.tensors["reward"])] * (
            live.head != "token"
        )
    return [_fitted(*pair) for pair in pairs]


def _heads(
    live: HfModel, parameters: Contents, source: HfModel, findings: Findings
) -> dict[str, LazyTensor]:
    """The source's heads that the model has a place for, by role."""
    tensors, own = source.tensors, parameters.heads.tensors
    given = {role: tensors[name] for role, name in source.roles.items() if name in tensors}
    embedding = given.pop("embedding")
    if source.head == "lm":
        if live.head != "lm":
            findings.notes.append(
                "The source has no value head, so the model's is left as initialised."
            )
        return {"lm_head": given.get("lm_head", embedding)}
    if live.head == "lm" and "lm_head" in own and not live.origin.settings.get(TIED):
        raise UnshardError(
            "the model has a language head, but the source lacks it. Check the path."
        )
    if live.head == "lm":
        return {"lm_head": embedding}
    score = given["score"]
    if "score_bias" not in own and any(
        p.store for p in given.get("score_bias", zeros((), score.dtype)).pieces
    ):
        findings.leave_out(f"The model has no place for the source's {source.roles['score_bias']}.")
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
