"""LoRA factors, from PEFT or Megatron-Bridge, as one adapter for each HF matrix."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.adapters import FUSED_GATE_UP
from unshard.arch.names.transformers import EXPERTS
from unshard.converters.findings import Problems
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter, Factors, pair
from unshard.converters.lora.experts import Stacks, split_stack, stacks_of
from unshard.converters.lora.megatron import megatron_adapters
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.options import LoraMode
from unshard.converters.tensors.lazy import LazyTensor, Shape

_SHOWN = 8


def find(
    model: HfModel, checkpoint: Contents, settings: LoraSettings, mode: LoraMode
) -> list[Adapter]:
    """Every factor is used, or this refuses."""
    if not checkpoint.factors or mode == "base":
        return []
    settings.refuse_variants(original_base=mode == "adapter" or checkpoint.adapter_only)
    adapters: list[Adapter] = []
    problems, stacks = Problems(), {} if checkpoint.producer_spec else stacks_of(model.link_table)
    for module, factors in checkpoint.factors.items():
        with problems.noted(f"the adapter on {module}"):
            if checkpoint.producer_spec:
                adapters += megatron_adapters(module, factors, model)
            else:
                adapters += _peft_adapters(module, factors, model, stacks)
    shapes = _shapes(model)
    if not checkpoint.producer_spec:
        adapters = _with_doubled_alphas(_oriented(adapters, shapes), settings)
    for adapter in adapters:
        wanted = shapes.get(adapter.name, ())[adapter.slot is not None :]
        # Without a base, the tensors that no spec describes are not known.
        unknown = checkpoint.lacks_base and (not model.spec or (not wanted and model.spec.parts))
        if wanted != adapter.shape and not unknown:
            has = f"is {list(wanted)}" if wanted else "is not a tensor of this model"
            problems.append(
                f"the adapter on {adapter.module} makes a {list(adapter.shape)} update, but "
                f"{adapter.name} {has}. Check that the base and the config are the run's."
            )
    del problems[_SHOWN:]
    with problems.noted():
        adapters = [replace(x, alpha=x.joined * settings.alpha(x.module, x.a)) for x in adapters]
    problems.refuse()
    return adapters


def _shapes(model: HfModel) -> dict[str, Shape]:
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    if model.link_table:
        return {link.hf: link.hf_shape for link in model.link_table.links} | shapes
    if model.roles.get("embedding") in shapes and model.roles["score"] not in shapes:
        shapes.setdefault(model.roles["lm_head"], shapes[model.roles["embedding"]])
    return shapes


def _peft_adapters(
    module: str, factors: Factors, model: HfModel, stacks: Stacks
) -> Iterable[Adapter]:
    embedding = "embedding_A" in factors
    keys = [f"embedding_{side}" if embedding else side for side in "AB"]
    a, b = pair(factors, *keys)
    magnitude = factors.get("magnitude")
    if extra := set(factors) - {*keys, "magnitude"}:
        raise UnshardError(f"it also holds {listing(extra)}, which would not be applied.")
    if magnitude and len(a.shape) > 2:
        raise UnshardError("unshard does not apply DoRA to a convolution. Merge it with PEFT.")
    if magnitude and magnitude.shape != b.shape[:1]:
        raise UnshardError(f"its DoRA magnitude is {list(magnitude.shape)}, not one for each row.")
    holder = module.removesuffix(".base_layer")
    if (
        stacked := stacks.get(holder) or stacks.get(model.names.on_hub(f"{holder}.")[:-1])
    ) and not magnitude:
        return split_stack(a, b, stacked)
    if holder != module or module.endswith(f".{EXPERTS}"):
        raise UnshardError(
            "it is on a stack of experts (target_parameters), which unshard applies only in "
            "registered architectures. Merge it with PEFT."
        )
    whole = Adapter(name="", module=module, a=a, b=b, transposed=embedding, embedding=embedding)
    ups, lengths = (_by_rows(module, rows, model) for rows in (b, magnitude))
    return [
        replace(whole, name=name, b=up, magnitude=lengths.get(name)) for name, up in ups.items()
    ]


def _by_rows(module: str, factor: LazyTensor | None, model: HfModel) -> dict[str, LazyTensor]:
    """B has the rows of its weight, so it is split as the weight is where the Hub has several."""
    name, hub = f"{module}.weight", model.names
    splits = any(
        r.apply(name) and [*map(list, r.steps)] == [["split", 0]] for r in hub.rewrites.reshapes
    )
    if factor and splits:
        return hub.tensors({name: factor}, True, {}, [])
    return {model.names.on_hub(name): factor} if factor else {}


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
    return [
        replace(x, transposed=True) if tower(x.name) in turned and len(x.shape) == 2 else x
        for x in adapters
    ]


def _with_doubled_alphas(adapters: list[Adapter], settings: LoraSettings) -> list[Adapter]:
    """PEFT doubles rank and alpha where it fuses experts' gate and up. Only its config says so."""
    if "alpha_pattern" in settings.fields or not adapters:
        return adapters
    rank = settings.fields.get("r") or min(adapter.rank for adapter in adapters)

    def doubled(x: Adapter) -> bool:
        return x.module.endswith(FUSED_GATE_UP) and x.slot is None and x.rank == 2 * rank

    return [replace(x, joined=2) if doubled(x) else x for x in adapters]
