"""Check that an adapter holds everything that its config names.

PEFT loads an incomplete adapter with only a warning, and leaves the rest of the model untrained.
A save comes out so when only one pipeline stage, or one rank, wrote its share.
"""

import re
from collections.abc import Iterator, Sequence

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.transformers import EXPERT_LINEAR
from unshard.converters.configs.hf_config import generates
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.run_model import RunModel, tower_of, with_root
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.stacks import Stacks

_ALL_LINEAR = "all-linear"


def check_targets(
    adapters: Sequence[Adapter],
    model: HfModel,
    checkpoint: Contents,
    stacks: Stacks,
    settings: LoraSettings,
) -> None:
    """Record a mismatch for each field of the config that names what the adapter lacks."""
    run = RunModel(model, checkpoint)
    try:
        lacking = {
            "target_modules": list(_unadapted_modules(adapters, model, run, settings)),
            "target_parameters": list(_unadapted_parameters(adapters, run, stacks, settings)),
            "modules_to_save": list(_unsaved_modules(model, checkpoint, run, settings)),
        }
    except re.error as error:
        raise UnshardError(
            f"a pattern of the adapter's targets is invalid ({error}). Correct adapter_config.json."
        ) from None
    if settings.fields.get("use_dora"):
        lacking["use_dora"] = [f"the magnitude of {x.module}" for x in adapters if not x.magnitude]
    if settings.fields.get("bias") in ("all", "lora_only") and checkpoint.adapter_only:
        biases = (adapter.name.removesuffix("weight") + "bias" for adapter in adapters)
        lacking["bias"] = [n for n in biases if n in run.shapes and n not in checkpoint.hf_tensors]
    classifies = settings.fields.get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
    has_head = any("score" in source.heads.tensors for source in checkpoint.with_base)
    if classifies and generates(model.config) and not has_head:
        lacking["task_type"] = ["the classifier's head"]
    for name, absent in lacking.items():
        if absent:
            model.findings.mismatch(
                f"the adapter lacks {listing(absent, 3)}, which its config's {name} names, so "
                "the save is incomplete or the config is another adapter's"
            )
    _check_expert_ranks(adapters, model, checkpoint, settings)


def _unadapted_modules(
    adapters: Sequence[Adapter], model: HfModel, run: RunModel, settings: LoraSettings
) -> Iterator[str]:
    """Yield the targeted modules that have no adapter.

    A tower with no adapters at all counts only for a target that has no adapter anywhere, because
    verl's merger lists the last steps of the adapted names and forgets the run's exclusions.
    """
    targets = settings.fields.get("target_modules")
    if not targets or not isinstance(targets, str | list):
        return
    adapted = {adapter.name for adapter in adapters}
    towers = set(map(tower_of, adapted))
    ends = {model.roles.get("embedding"), model.roles.get("lm_head")}
    # An experts' matrix is a module of its own only under transformers 4.
    experts_are_modules = any(EXPERT_LINEAR.search(adapter.module) for adapter in adapters)
    modules = {adapter.module for adapter in adapters}
    kinds = {module.rpartition(".")[2] for module in modules}
    for name, shape in run.shapes.items():
        if name in adapted or len(shape) < 2 or not name.endswith(".weight"):
            continue
        if not experts_are_modules and EXPERT_LINEAR.search(name.removesuffix(".weight")):
            continue
        module = run.name_of(name).removesuffix(".weight")
        is_new_kind = module.rpartition(".")[2] not in kinds
        if name in ends:
            expected = targets != _ALL_LINEAR and not settings.fields.get("ensure_weight_tying")
        elif tower_of(name) in towers:
            # A short config, written by hand, lists kinds of modules and says nothing of layers.
            names_layers = "layers_to_transform" in settings.fields or isinstance(targets, str)
            expected = is_new_kind or names_layers or module in targets
            if targets == _ALL_LINEAR:
                expected = not is_new_kind
        else:
            expected = isinstance(targets, list) and is_new_kind
        if expected and _is_targeted(module, settings) and run.has(name):
            yield module


def _is_targeted(module: str, settings: LoraSettings) -> bool:
    """Tell whether PEFT adapts a module. A list holds endings, and a string is a pattern."""

    def selects(field: str) -> bool:
        value = settings.fields.get(field)
        if value and isinstance(value, str):
            return value == _ALL_LINEAR or re.fullmatch(value, module) is not None
        return settings.lists(field, module)

    if not selects("target_modules") or selects("exclude_modules") or is_saved(module, settings):
        return False
    layers = settings.names("layers_to_transform")
    if not layers or module in settings.names("target_modules"):
        return True
    lists = "|".join(settings.names("layers_pattern")) or r"[^.]*"
    number = re.search(rf"(?<![^.])(?:{lists})\.(?P<layer>\d+)\.", module)
    return number is not None and number["layer"] in layers


def is_saved(name: str, settings: LoraSettings) -> bool:
    """Tell whether a module or tensor is, or lies in, one of the config's `modules_to_save`."""
    return any(f".{module}." in f".{name}." for module in settings.names("modules_to_save"))


def is_trained_apart(model: HfModel, checkpoint: Contents, settings: LoraSettings) -> bool:
    """Tell whether PEFT trained a copy of the embedding, which a tied head does not follow."""
    embedding = model.roles["embedding"]
    is_copy = embedding in checkpoint.saved or is_saved(model.names.in_memory(embedding), settings)
    return is_copy and embedding in checkpoint.hf_tensors and not checkpoint.producer_spec


def _unadapted_parameters(
    adapters: Sequence[Adapter], run: RunModel, stacks: Stacks, settings: LoraSettings
) -> Iterator[str]:
    if not settings.names("target_parameters"):
        return
    adapted = {adapter.name for adapter in adapters}
    towers = set(map(tower_of, adapted))
    # Each parameter's name in memory, with one of the Hub's tensors that it is made of.
    parameters = {name: name for name in run.shapes if ".experts." not in name}
    for stack in (stack for own in stacks.values() for stack in own):
        parameters[stack.name] = next(iter(stack.experts[min(stack.experts)])).name
    for parameter, name in parameters.items():
        if name not in adapted and tower_of(name) in towers and run.has(name):
            own = run.name_of(parameter)
            if settings.lists("target_parameters", own):
                yield own


def _unsaved_modules(
    model: HfModel, checkpoint: Contents, run: RunModel, settings: LoraSettings
) -> Iterator[str]:
    if not (checkpoint.adapter_only and settings.names("modules_to_save")):
        return
    held = checkpoint.hf_tensors.keys() | {model.roles.get("score"), model.roles.get("score_bias")}
    if settings.fields.get("ensure_weight_tying"):
        held |= {model.roles.get("lm_head")}
    for name in run.shapes:
        if name not in held and name.endswith((".weight", ".bias")):
            own = run.name_of(name)
            if is_saved(own, settings) and run.has(name):
                yield own


def _check_expert_ranks(
    adapters: Sequence[Adapter], model: HfModel, checkpoint: Contents, settings: LoraSettings
) -> None:
    """Catch the factors of only some experts, which look like all experts' at a lower rank."""
    ranks = {x.module: x.rank for x in adapters if x.module not in checkpoint.factors}
    for module, rank in ranks.items():
        stated = settings.for_module("r", "rank_pattern", with_root(module, checkpoint.moves))
        if type(stated) is int and rank < stated:
            model.findings.mismatch(
                f"the adapter's config has the rank {stated}, but the factors on {module} hold "
                f"only {rank} for each expert, so some experts' factors are missing"
            )
            return
