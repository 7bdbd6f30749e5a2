"""Which of a source's values go into each piece of a running model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.live.model import Planned
from unshard.converters.plan.contents import sort_contents
from unshard.converters.plan.plan import Output, Plan
from unshard.converters.plan.planner import make_plan
from unshard.converters.plan.promises import mtp_copies
from unshard.converters.problems import Problems
from unshard.converters.sources.names import EMBEDDING
from unshard.converters.sources.settings import TIED
from unshard.converters.tensors import Piece, zeros


class Fill(NamedTuple):
    values: Output
    piece: Piece


def find_fills(planned: Planned, source: Plan) -> tuple[list[Fill], list[str]]:
    """The fills, and notes for the user. Refuses before any parameter changes."""
    live, spec = _plan_for(planned, source), planned.request.spec
    assert live.model and source.model and spec
    if source.adapters:
        raise UnshardError(
            "the source holds LoRA adapters. Merge them with `unshard convert` first."
        )
    names = spec.role_names(live.model.config)
    embedding, head, score, bias = (
        names[r] for r in ("embedding", "lm_head", "score", "score_bias")
    )
    given = {output.name: output for output in source.outputs}
    copies = {*mtp_copies(live.model.config, spec), *mtp_copies(source.model.config, spec)}
    targets = [output for output in live.outputs if output.name not in copies]
    shares = planned.survey.weights.settings.get(TIED) or all(t.name != head for t in targets)
    if live.head == "lm" and shares and head in given:
        raise UnshardError(
            "the model ties its head to its embedding, but the source has a head of its own. "
            "Build the model untied."
        )
    if live.tied_copy:
        targets.append(Output(embedding, live.tied_copy.copy, live.tied_copy.copy.dtype))
    notes = []
    if source.head == "lm":
        given.setdefault(head, given[embedding])
        if planned.plan.head != "lm":
            targets = [target for target in targets if target.name not in (score, bias)]
            notes.append("The source has no value head, so the model's is left as initialised.")
    else:
        dtype = given[score].dtype
        given.setdefault(bias, Output(bias, zeros(given[score].shape[:1], dtype), dtype))
    Problems([*filter(None, (_misfit(t, given.get(t.name)) for t in targets))][:8]).refuse()
    used = {head, *copies, *(target.name for target in targets if _is_stored(target))}
    if unused := [o.name for o in source.outputs if o.name not in used and _is_stored(o)]:
        notes.append(f"The model has no place for the source's {listing(unused, 4)}.")
    fills = [fill for target in targets for fill in _pieces(given[target.name], target)]
    return [*fills, *_padding(planned, given[embedding].shape[0])], notes


def _plan_for(planned: Planned, source: Plan) -> Plan:
    """A model with both kinds of head exports its value head, but can load either."""
    weights, request = planned.survey.weights, planned.request
    other_kind = source.head == "lm" and planned.plan.head != "lm"
    if other_kind and "lm_head" in sort_contents(weights.catalogue, request.config).heads:
        return make_plan(weights, None, replace(request, head="lm"))
    return planned.plan


def _is_stored(output: Output) -> bool:
    return any(piece.store for piece in output.tensor.pieces)


def _misfit(target: Output, found: Output | None) -> str | None:
    if found and found.shape == target.shape:
        return None
    has = f"has it as {list(found.shape)}" if found else "lacks it"
    return (
        f"the model's {target.name} is {list(target.shape)}, but the source {has}. Check the path."
    )


def _pieces(found: Output, target: Output) -> Iterator[Fill]:
    for piece in target.tensor.pieces:
        if piece.store:
            values, shift = found.tensor.crop(piece.box), found.shift - target.shift
            yield Fill(Output(target.name, values, target.tensor.dtype, shift), piece)


def _padding(planned: Planned, vocab: int) -> Iterator[Fill]:
    tensors = planned.survey.weights.catalogue.tensors
    for name in (EMBEDDING, "output_layer.weight"):
        if name in tensors and tensors[name].shape[0] > vocab:
            padding = tensors[name].take(0, range(vocab, tensors[name].shape[0]))
            nothing = Output(name, zeros(padding.shape, padding.dtype), padding.dtype)
            yield from _pieces(nothing, Output(name, padding, padding.dtype))
