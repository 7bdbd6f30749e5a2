"""Turn LoRA factors, from PEFT or Megatron-Bridge, into one adapter for each HF matrix."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.adapters import BASE_LAYER, FUSED_GATE_UP
from unshard.arch.names.transformers import EXPERTS
from unshard.converters.findings import Problems
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter, pair
from unshard.converters.lora.experts import split_stacks
from unshard.converters.lora.megatron import megatron_adapters
from unshard.converters.lora.run_model import RunModel, tower_of, with_root
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.stacks import Stacks, stacks_of
from unshard.converters.lora.targets import check_targets
from unshard.converters.options import LoraMode
from unshard.converters.tensors.lazy import LazyTensor, Tensors

_SHOWN = 8


def find(
    model: HfModel, checkpoint: Contents, settings: LoraSettings, mode: LoraMode
) -> list[Adapter]:
    """Return the checkpoint's adapters. A factor that would not be applied is refused.

    Args:
        model: The model that the adapters belong to, under Hugging Face's names.
        checkpoint: The source that holds the factors.
        settings: The run's settings, which give each adapter's alpha.
        mode: What will be done with the adapters.
    """
    if not checkpoint.factors or mode == "base":
        return []
    settings.refuse_variants(original_base=mode == "adapter" or checkpoint.adapter_only)
    problems, run = Problems(), RunModel(model, checkpoint)
    adapters: list[Adapter] = []
    if checkpoint.producer_spec:
        for module, factors in checkpoint.factors.items():
            with problems.collecting(f"the adapter on {module}"):
                adapters += megatron_adapters(module, factors, model)
    else:
        stacks = stacks_of(model)
        adapters = _peft_adapters(checkpoint, model, stacks, settings, problems)
        adapters = _with_doubled_alphas([_oriented(each, run) for each in adapters], settings)
    for adapter in adapters:
        with problems.collecting():
            _check_shape(adapter, model, checkpoint, run)
    del problems[_SHOWN:]
    with problems.collecting():
        adapters = [_with_alpha(adapter, checkpoint, settings) for adapter in adapters]
    problems.refuse()
    if not checkpoint.producer_spec:
        check_targets(adapters, model, checkpoint, stacks, settings)
    return adapters


def _with_alpha(adapter: Adapter, checkpoint: Contents, settings: LoraSettings) -> Adapter:
    module = with_root(adapter.module, checkpoint.moves) if checkpoint.moves else adapter.module
    return replace(adapter, alpha=adapter.joined * settings.alpha(module, adapter.a))


def _check_shape(adapter: Adapter, model: HfModel, checkpoint: Contents, run: RunModel) -> None:
    wanted = run.shapes.get(adapter.name, ())
    if adapter.slot is not None:
        wanted = wanted[1:]
    # Without a base, the tensors that no spec describes are not known.
    unknown = checkpoint.lacks_base and (not model.spec or (not wanted and model.spec.parts))
    if wanted != adapter.shape and not unknown:
        has = f"is {list(wanted)}" if wanted else "is not a tensor of this model"
        raise UnshardError(
            f"the adapter on {adapter.module} makes a {list(adapter.shape)} update, but "
            f"{adapter.name} {has}. Check that the base and the config are the run's."
        )


def _peft_adapters(
    checkpoint: Contents, model: HfModel, stacks: Stacks, settings: LoraSettings, problems: Problems
) -> list[Adapter]:
    adapters: list[Adapter] = []
    wrappers: dict[str, dict[str, Tensors]] = defaultdict(dict)
    for module, factors in checkpoint.factors.items():
        holder = model.names.in_memory(BASE_LAYER.sub("", module) + ".").removesuffix(".")
        if holder in stacks:
            wrappers[holder][module] = factors
        else:
            with problems.collecting(f"the adapter on {module}"):
                adapters += _on_module(module, factors, model)
    for holder, own in wrappers.items():
        known = len(problems)
        with problems.collecting(f"the adapter on {holder}"):
            adapters += split_stacks(own, stacks[holder], model, settings)
        if len(problems) > known:
            break  # Every other layer would repeat the message.
    return adapters


def _on_module(module: str, factors: Tensors, model: HfModel) -> Iterable[Adapter]:
    """Return the adapters that PEFT's factors on a linear layer, embedding or convolution make."""
    if BASE_LAYER.search(module) or module.endswith(f".{EXPERTS}"):
        raise UnshardError(
            "it is on a parameter (target_parameters) that is not one of this model's stacks of "
            "experts. Give the run's base with --base, or merge it with PEFT."
        )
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
    whole = Adapter(name="", module=module, a=a, b=b, transposed=embedding, embedding=embedding)
    lengths = _by_rows(module, magnitude, model) if magnitude else {}
    return [
        replace(whole, name=name, b=up, magnitude=lengths.get(name))
        for name, up in _by_rows(module, b, model).items()
    ]


def _by_rows(module: str, factor: LazyTensor, model: HfModel) -> Tensors:
    """Split a factor that has a weight's rows, where the Hub stores the weight in several parts."""
    name, hub = f"{module}.weight", model.names
    rewrites = (rewrite for rewrite in hub.rewrites.reshapes if rewrite.apply(name))
    if any([list(step) for step in rewrite.steps] == [["split", 0]] for rewrite in rewrites):
        return hub.tensors({name: factor}, True, {}, [])
    return {hub.on_hub(name): factor}


def _oriented(adapter: Adapter, run: RunModel) -> Adapter:
    """Mark an adapter as transposed if its module is a Conv1D."""
    is_matrix = len(adapter.shape) == 2 and adapter.slot is None
    if is_matrix and tower_of(adapter.name) in run.transposed_towers:
        return replace(adapter, transposed=True)
    return adapter


def _with_doubled_alphas(adapters: list[Adapter], settings: LoraSettings) -> list[Adapter]:
    """Double the alpha where PEFT fused the experts' gate and up, and no config says so.

    PEFT doubles both rank and alpha there. verl records only the run's own rank and alpha.
    """
    if "alpha_pattern" in settings.fields or not adapters:
        return adapters
    rank = settings.fields.get("r") or min(adapter.rank for adapter in adapters)

    def is_doubled(adapter: Adapter) -> bool:
        is_fused = adapter.module.endswith(FUSED_GATE_UP) and adapter.slot is None
        return is_fused and adapter.rank == 2 * rank

    return [replace(each, joined=2) if is_doubled(each) else each for each in adapters]
