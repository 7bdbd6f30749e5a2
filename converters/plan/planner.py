"""Making the plan of one conversion, and proving it before a byte is written."""

import re
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.converters.dtypes import DType
from unshard.converters.plan import config as configs
from unshard.converters.plan.adapter import Adapter
from unshard.converters.plan.assembly import Assembly, assemble
from unshard.converters.plan.config import class_of
from unshard.converters.plan.contents import sort_contents
from unshard.converters.plan.heads import choose_head, head_of_class, head_tensors
from unshard.converters.plan.lora import find_adapters
from unshard.converters.plan.peft_export import peft_part
from unshard.converters.plan.plan import Output, Part, Plan, Update
from unshard.converters.plan.promises import correct_promises
from unshard.converters.plan.request import Request, Weights
from unshard.converters.plan.tying import settle_tying
from unshard.converters.problems import Problems

_LORA_LOSSES = {"merge": "the adapters are merged in", "adapter": "it holds only the adapter"}


def make_plan(own: Weights, base: Weights | None, request: Request) -> Plan:
    request, problems = replace(request, config=deepcopy(request.config)), Problems()
    request.lora_settings.refuse_other_methods()
    plan, model = _start(own, base, request, problems)
    adapters: list[Adapter] = []
    if model.own.factors and request.lora != "base":
        with problems.noted():
            adapters = find_adapters(model, request)
    plan.adapters = len(adapters)
    if adapters and request.lora in ("adapter", "beside"):
        with problems.noted():
            part = peft_part(adapters, model, request, plan)
            plan.adapter = replace(part, outputs=[_cast(o, model, request) for o in part.outputs])
    if request.lora != "adapter":
        merged = adapters if request.lora == "merge" else []
        if plan.head == "lm":
            settle_tying(model, {adapter.name for adapter in merged}, request, plan)
        problems += model.gaps(configs.is_tied(request.config, request.spec))
        problems.refuse()
        plan.model = _model_part(model, merged, request, plan)
    problems.refuse()
    if model.own.factors and request.lora in _LORA_LOSSES:
        plan.losses.append(_LORA_LOSSES[request.lora])
    return plan


def _start(
    own: Weights, base: Weights | None, request: Request, problems: Problems
) -> tuple[Plan, Assembly]:
    """Chooses the head, makes the request's config agree with the sources, and joins those."""
    config, spec = request.config, request.spec
    sources = [
        replace(sort_contents(given.catalogue, config, spec is not None), settings=given.settings)
        for given in filter(None, (own, base))
    ]
    if base and sources[1].factors:
        raise UnshardError(
            "the base has LoRA adapters of its own, which would not be applied. Convert it "
            "first, and give the result as --base."
        )
    headed = next((source for source in sources if source.heads), sources[0])
    task = request.lora_settings.fields.get("task_type")
    plan = Plan(head=choose_head(headed.heads, request.head, config, task))
    stated = head_of_class(class_of(config))
    headless = spec and not headed.heads and request.lora != "adapter"
    if headless and stated in ("token", "sequence") and not request.head:
        problems.append(
            f"the config is for {stated} classification, but the checkpoint has no value "
            "head. Give the critic's checkpoint, or `--head lm` for the language model."
        )
    heads = head_tensors(headed.heads, plan)
    for source in sources:
        source.heads = heads if source is headed else {}
    configs.set_head(config, spec, plan.head, heads["score"].shape[0] if "score" in heads else 0)
    if plan.head == "sequence" and config.get("pad_token_id") is None:
        plan.notes.append("The config has no pad_token_id; set one to score in batches.")
    corrections = correct_promises(config, spec, sources)
    if request.lora != "adapter":
        plan.notes += corrections
    return plan, assemble(sources, request, plan.head, problems)


def _model_part(model: Assembly, merged: list[Adapter], request: Request, plan: Plan) -> Part:
    updates: dict[str, list[Update]] = defaultdict(list)
    for adapter in merged:
        updates[adapter.name].append(adapter.update(request.lora_settings))
        if (weight := model.tensors.get(adapter.name)) is None:
            raise UnshardError(f"{adapter.name} has an adapter but no weight. Check the base.")
        if not weight.dtype.castable:
            raise UnshardError(f"{adapter.name} is quantised. Give an unquantised base.")

    def order(name: str) -> tuple[bool, str]:
        """Layer by layer, and the head last, so that the two largest tensors are far apart."""
        return name == model.names.get("lm_head"), re.sub(r"\d+", lambda n: n[0].zfill(6), name)

    outputs = []
    for name in sorted(model.tensors, key=order):
        tensor, shift = model.tensors[name], model.shifts.get(name, 0)
        output = Output(name, tensor, tensor.dtype, shift, tuple(updates.get(name, ())))
        outputs.append(_cast(output, model, request))
    if model.own.settings.get("rotary_interleaved"):
        plan.notes.append("The run had rotary_interleaved, so Q and K rows are put in HF's order.")
    if model.shifts:
        plan.notes.append("The run's norms were zero-centred; their scales are written.")
        plan.losses.append("the zero-centred norms are rounded")
    if any(not output.dtype.holds(output.tensor.dtype) for output in outputs):
        plan.losses.append(f"it is cast to {request.dtype}")
    configs.finish(request.config, request.spec, _main_dtype(outputs))
    return Part(outputs=outputs, config=request.config)


def _main_dtype(outputs: list[Output]) -> DType | None:
    elements: Counter[DType] = Counter()
    for output in outputs:
        if output.dtype.castable:
            elements[output.dtype] += output.nbytes // output.dtype.size
    return max(+elements, key=elements.__getitem__, default=None)


def _cast(output: Output, model: Assembly, request: Request) -> Output:
    if not request.dtype or not output.dtype.castable:
        return output
    link = model.link(output.name)
    # Routers choose experts by tiny differences in this bias, in any family that has it.
    keeps = link.keep_dtype if link else output.name.endswith("e_score_correction_bias")
    return output if keeps else replace(output, dtype=request.dtype)
