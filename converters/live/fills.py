"""Match a source's tensors with the parameters of a running model, before any is changed."""

from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.settings import TIED
from unshard.converters.findings import Findings
from unshard.converters.gather.from_hf import check_mtp_copies, megatron_tensors
from unshard.converters.gather.to_hf import as_linked
from unshard.converters.hf_model import HfModel
from unshard.converters.live.plan import Plan
from unshard.converters.tensors.computed import cast
from unshard.converters.tensors.lazy import Equal, LazyTensor, Tensors, concat, zeros


class Fill(NamedTuple):
    """The values that go into one parameter."""

    name: str
    values: LazyTensor
    target: LazyTensor
    """The parameter, with its shards joined."""


def find_fills(plan: Plan, source: HfModel, equal: Equal, findings: Findings) -> list[Fill]:
    """Return the values for each parameter, or refuse a source that does not fit the model.

    `equal` compares the source's tensors. One rank does that for all, since it reads them whole.
    """
    live, parameters = plan.hf, plan.parameters
    heads = _heads(plan, source, equal, findings)
    head_names = {name for role, name in source.roles.items() if role != "embedding"}
    body = {name: tensor for name, tensor in source.tensors.items() if name not in head_names}
    is_megatron, targets = parameters.producer_spec is not None, parameters.body
    if is_megatron:
        assert live.spec and live.link_table
        check_mtp_copies(source.tensors, live.spec, source.config, equal, findings)
        values = megatron_tensors(body, live.spec, source.config, live.link_table, findings)
        needed = {name: live.link_table.by_megatron[name] for name in parameters.body}
        absent = [k.hf for name in needed if name not in values for k in needed[name] if k.hf]
    else:
        values = body
        if live.link_table:
            # In memory, transformers may join tensors that the source has apart.
            targets = as_linked(targets, live.link_table)
        # A tensor that the model has under two names needs only one of them in the source.
        filled = {tensor for name, tensor in targets.items() if name in body}
        absent = [name for name, tensor in targets.items() if tensor not in filled]
        if unplaced := [name for name in body if name not in targets]:
            findings.leave_out(f"The model has no place for the source's {listing(unplaced, 4)}.")
    if absent:
        raise UnshardError(
            f"the model has {listing(dict.fromkeys(absent), 4)}, but the source lacks it. "
            "Check the path."
        )
    pairs = [(n, values[n], target) for n, target in targets.items() if n in values]
    pairs += [(n, heads[n], target) for n, target in parameters.heads.tensors.items() if n in heads]
    findings.refuse()
    return [_fitted(*pair, may_pad=is_megatron) for pair in pairs]


def _heads(plan: Plan, source: HfModel, equal: Equal, findings: Findings) -> Tensors:
    """Return the source's values for the model's heads, by the role of the model's head."""
    own, found = plan.parameters.heads.tensors, dict[str, LazyTensor]()
    given = {role: source.tensors[n] for role, n in source.roles.items() if n in source.tensors}
    for name, tensor in source.value_head.items():
        given["score_bias" if name.endswith("bias") else "score"] = tensor
    embedding, head = given.get("embedding"), given.get("lm_head")
    own_embedding = plan.parameters.body.get(plan.parameters.heads.names.get("embedding", ""))
    tied = plan.hf.origin.settings.get(TIED) or own.get("lm_head", own_embedding) == own_embedding
    if tied and plan.hf.head == "lm" and head and embedding and equal(embedding, head) is False:
        raise UnshardError(
            "the model ties its head to its embedding, but the source has a head of its own. "
            "Build the model untied."
        )
    if tied or source.head == "lm":
        if values := embedding if tied else head or embedding:
            found["lm_head"] = values
    elif plan.hf.head == "lm":
        raise UnshardError(
            "the model has a language head, but the source lacks it. Check the path."
        )

    role = "reward" if "reward" in own and plan.hf.head != "token" else "score"
    if "score" not in given:
        if role in own:
            findings.notes.append(
                "The source has no value head, so the model's is left as initialised."
            )
        return found
    if role not in own:
        findings.leave_out("The model has no place for the source's value head.")
        return found
    no_bias = zeros(given["score"].shape[:1], given["score"].dtype)
    bias = given.get("score_bias", no_bias)
    found[role] = given["score"]
    if role == "score" and "score_bias" in own:
        found["score_bias"] = bias
    elif bias != no_bias and equal(bias, zeros(bias.shape, bias.dtype)) is False:
        findings.drop("The source's value head has a trained bias, but the model's head has none.")
    return found


def _fitted(name: str, values: LazyTensor, target: LazyTensor, may_pad: bool) -> Fill:
    """Cast values to their parameter's type, and pad them as Megatron pads the vocabulary."""
    if values.shape != target.shape:
        pads = may_pad and name not in ("score", "score_bias", "reward")
        if not pads or values.shape[1:] != target.shape[1:] or values.shape > target.shape:
            raise UnshardError(
                f"the model's {name} is {list(target.shape)}, but the source has it as "
                f"{list(values.shape)}. Check the path."
            )
        padding = target.shape[0] - values.shape[0], *values.shape[1:]
        values = concat([values, zeros(padding, values.dtype)])
    if values.dtype.castable and target.dtype.castable:
        values = cast(name, values, target.dtype)
    return Fill(name, values, target)
