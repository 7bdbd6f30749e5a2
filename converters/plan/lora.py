"""LoRA factors, from PEFT or Megatron-Bridge, as one adapter for each HF matrix."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.plan.adapter import Adapter, Factors, pair
from unshard.converters.plan.assembly import Assembly
from unshard.converters.plan.lora_bridge import bridge_adapters
from unshard.converters.plan.lora_experts import Stacks, split_stack, stacks_of
from unshard.converters.plan.lora_settings import LoraSettings
from unshard.converters.plan.request import Request
from unshard.converters.problems import Problems
from unshard.converters.tensors import Shape

_SHOWN = 8


def find_adapters(model: Assembly, request: Request) -> list[Adapter]:
    """Every factor is used, or this refuses."""
    settings, problems = request.lora_settings, Problems()
    settings.refuse_variants(original_base=request.lora == "adapter" or model.own.adapter_only)
    adapters: list[Adapter] = []
    stacks = {} if model.own.megatron else stacks_of(model.routes)
    for module, factors in model.own.factors.items():
        with problems.noted(f"the adapter on {module}"):
            if model.own.megatron and model.routes:
                adapters += bridge_adapters(module, factors, model.routes)
            else:
                adapters += _peft_adapters(module, factors, model, stacks)
    shapes = _shapes(model)
    if not model.own.megatron:
        adapters = _oriented(adapters, shapes)
        adapters = _with_doubled_alphas(adapters, settings)
    for adapter in adapters if shapes else ():
        wanted = shapes.get(adapter.name, ())[adapter.slot is not None :]
        if wanted != adapter.shape:
            has = f"is {list(wanted)}" if wanted else "is not a tensor of this model"
            problems.append(
                f"the adapter on {adapter.module} makes a {list(adapter.shape)} update, but "
                f"{adapter.name} {has}. Check that the base and the config are the run's."
            )
    del problems[_SHOWN:]
    with problems.noted():
        adapters = [replace(x, alpha=x.alpha * settings.alpha(x.module, x.a)) for x in adapters]
    problems.refuse()
    return adapters


def _shapes(model: Assembly) -> dict[str, Shape]:
    """Those of the model's tensors; none if neither a spec nor weights tell them."""
    if model.routes:
        return {link.hf: link.hf_shape for link in model.routes.links}
    if model.lacks_base:
        return {}
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    if model.names.get("embedding") in shapes and model.names["score"] not in shapes:
        shapes.setdefault(model.names["lm_head"], shapes[model.names["embedding"]])
    return shapes


def _peft_adapters(
    module: str, factors: Factors, model: Assembly, stacks: Stacks
) -> Iterable[Adapter]:
    embedding = "lora_embedding_A" in factors
    keys = [f"lora_embedding_{side}" if embedding else f"lora_{side}" for side in "AB"]
    a, b = pair(factors, *keys)
    magnitude = factors.get("lora_magnitude_vector")
    if extra := set(factors) - {*keys, "lora_magnitude_vector"}:
        raise UnshardError(f"it also holds {listing(extra)}, which would not be applied.")
    if magnitude and magnitude.shape != b.shape[:1]:
        raise UnshardError(f"its DoRA magnitude is {list(magnitude.shape)}, not one for each row.")
    holder = module.removesuffix(".base_layer")
    if holder in stacks and not magnitude:
        return split_stack(a, b, stacks[holder])
    if holder != module or module.endswith(".experts"):
        raise UnshardError(
            "it is on a stack of experts (target_parameters), which unshard applies only in "
            "registered architectures. Merge it with PEFT."
        )
    name = model.on_disk(f"{module}.weight")
    adapter = Adapter(name=name, module=module, a=a, b=b, magnitude=magnitude)
    return [replace(adapter, transposed=embedding, embedding=embedding)]


def _oriented(adapters: list[Adapter], shapes: Mapping[str, Shape]) -> list[Adapter]:
    """A Conv1D is stored `[in, out]`, which shows in the bias of any that is not square.

    PEFT goes by each layer's class, so the config's `fan_in_fan_out` proves nothing.
    """

    def tower(name: str) -> str:
        return re.split(r"\.\d+\.", name)[0]

    turned = {
        tower(name)
        for name, shape in shapes.items()
        if len(set(shape)) == 2 and shapes.get(name.removesuffix("weight") + "bias") == shape[1:]
    }
    return [replace(x, transposed=True) if tower(x.name) in turned else x for x in adapters]


def _with_doubled_alphas(adapters: list[Adapter], settings: LoraSettings) -> list[Adapter]:
    """PEFT doubles rank and alpha where it fuses experts' gate and up. Only its config says so."""
    if "alpha_pattern" in settings.fields or not adapters:
        return adapters
    rank = settings.fields.get("r") or min(adapter.rank for adapter in adapters)

    def doubled(x: Adapter) -> bool:
        return x.module.endswith("experts.gate_up_proj") and x.slot is None and x.rank == 2 * rank

    return [replace(x, alpha=2) if doubled(x) else x for x in adapters]
