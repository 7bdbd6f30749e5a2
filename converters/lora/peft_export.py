"""Adapters as the folder that `PeftModel.from_pretrained` loads."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import ROUTER
from unshard.arch.names.transformers import EXPERT_LINEAR
from unshard.converters.configs.hf_config import is_tied
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.experts import Place, join_stack, stacks_of
from unshard.converters.lora.merge import updated
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.options import LoraMode
from unshard.converters.tensors.computed import operations
from unshard.converters.tensors.lazy import LazyTensor, concat

_PREFIX = "base_model.model."
_TASKS = {"lm": "CAUSAL_LM", "token": "TOKEN_CLS", "sequence": "SEQ_CLS"}


class _Target(NamedTuple):
    name: str
    """What the config calls it."""
    key: str
    """What its tensors' names start with."""
    adapter: Adapter
    rank: int
    parameter: bool = False
    """It is no linear module, so PEFT reaches it through `target_parameters`."""


def exported(
    adapters: Sequence[Adapter],
    model: HfModel,
    checkpoint: Contents,
    settings: LoraSettings,
    mode: LoraMode,
) -> HfModel:
    """Return the adapters with PEFT's names, and `adapter_config.json` as their config."""
    # PEFT always saves a value head whole, so an adapter on it is folded in.
    on_head = [adapter for adapter in adapters if adapter.name == model.roles.get("score")]
    adapters = [adapter for adapter in adapters if adapter.name != model.roles.get("score")]
    if not adapters:
        raise _cannot("only the value head has one")
    whole = _saved_whole(model, checkpoint, adapters, settings, alone=mode == "adapter")
    outputs = {
        _PREFIX + key: updated(
            name, model.tensors[name], [x for x in on_head if x.name == name], settings
        )
        for name, key in whole.items()
    }
    saved = {key.rpartition(".")[0] for key in whole.values() if ".base_layer." not in key}
    if checkpoint.producer_spec and (head := _tied_head(model, whole)):
        outputs[_PREFIX + head] = model.tensors[model.roles["embedding"]]
        saved.add(head.rpartition(".")[0])
    as_trained = not checkpoint.producer_spec and _has_expert_modules(adapters, settings)
    if as_trained:
        targets = [_Target(x.module, x.module, x, x.rank) for x in adapters]
    else:
        targets = list(_targets(adapters, model, settings))
    if any(target.parameter for target in targets):
        model.findings.notes.append(
            "PEFT applies its adapters on experts and routers under transformers 5."
        )
    config = _config(targets, settings, model)
    if as_trained:
        # From these short names alone, PEFT finds the experts under transformers 5 too.
        config["target_modules"] = sorted({t.name.rpartition(".")[2] for t in targets})
    config["modules_to_save"] = sorted(saved) or None
    factors = dict(factor for target in targets for factor in _factors(target))
    return replace(model, tensors=factors | outputs, config=config, is_adapter=True)


def _saved_whole(
    model: HfModel, own: Contents, adapters: Sequence[Adapter], settings: LoraSettings, alone: bool
) -> dict[str, str]:
    """The tensors that go with the factors, such as a value head, and the key of each."""
    names = {model.roles.get("score"), model.roles.get("score_bias")}
    names.update(
        own.hf_tensors
        if own.adapter_only and alone
        else (model.names.in_base.get(name, name) for name in own.saved)
    )
    adapted = {adapter.name: adapter.module for adapter in adapters}
    keys = {name: model.names.in_memory(name) for name in model.tensors if name in names}
    bias = settings.fields.get("bias")
    if alone and bias not in (None, "none"):
        raise _cannot(f"the run also trained the base's biases (bias={bias})")
    if alone and settings.fields.get("ensure_weight_tying"):
        raise _cannot("the run tied its adapters with ensure_weight_tying")
    if alone and any(any(operations(model.tensors[name])) for name in keys):
        raise _cannot("the run also trained zero-centred norms")
    for name in keys:
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight not in keys or ((link := model.link(name)) and link.expert is not None):
            raise _cannot(f"the run also trained {name}, which a PEFT adapter cannot hold")
        if weight in adapted:
            keys[name] = f"{adapted[weight]}.base_layer.{name.rpartition('.')[2]}"
    return keys


def _tied_head(model: HfModel, whole: Mapping[str, str]) -> str | None:
    """Megatron's tied head follows a trained embedding. PEFT's does not, so it needs a copy."""
    follows = model.head == "lm" and is_tied(model.config, model.spec)
    if follows and model.roles["embedding"] in whole and model.roles["lm_head"] not in whole:
        return model.names.in_memory(model.roles["lm_head"])
    return None


def _has_expert_modules(adapters: Sequence[Adapter], settings: LoraSettings) -> bool:
    """Whether PEFT trained experts one by one, under transformers 4, as it can load under both."""
    found = filter(None, (EXPERT_LINEAR.search(x.module) for x in adapters))
    if not (linears := {match[1] for match in found}):
        return False
    alike = len({(x.rank, x.alpha) for x in adapters}) == 1 and len(linears) == 3
    plain = not settings.fields.get("use_rslora") and not any(x.magnitude for x in adapters)
    return alike and plain


def _targets(
    adapters: Sequence[Adapter], model: HfModel, settings: LoraSettings
) -> Iterator[_Target]:
    places = {Place(adapter.name, adapter.slot): adapter for adapter in adapters}
    for module, stacks in stacks_of(model.link_table).items():
        key = model.names.in_memory(f"{module}.")[:-1]
        # Each adapted parameter wraps the module once more, so the last has the shortest key.
        for stack in reversed(stacks):
            own = [place for expert in stack.experts.values() for place in expert]
            if found := {place: places.pop(place) for place in own if place in places}:
                yield _Target(
                    model.names.in_memory(stack.name),
                    key,
                    *join_stack(stack, found, settings),
                    parameter=True,
                )
                key += ".base_layer"
    by_module = defaultdict(list)
    for adapter in places.values():
        by_module[adapter.module].append(adapter)
    for adapter in map(_rejoined, by_module.values()):
        link = model.link(adapter.name)
        if link and link.megatron.endswith(ROUTER):
            name = model.names.in_memory(adapter.name)
            yield _Target(name, name.removesuffix(".weight"), adapter, adapter.rank, parameter=True)
        else:
            yield _Target(adapter.module, adapter.module, adapter, adapter.rank)


def _rejoined(shares: list[Adapter]) -> Adapter:
    """One module's adapter, where the Hub has the module's rows as several matrices."""
    lengths = [share.magnitude for share in shares if share.magnitude]
    return replace(
        shares[0], b=concat([x.b for x in shares]), magnitude=concat(lengths) if lengths else None
    )


def _factors(target: _Target) -> Iterator[tuple[str, LazyTensor]]:
    adapter = target.adapter
    form = "lora_embedding_{}" if adapter.embedding else "lora_{}.weight"
    for key, tensor in (
        (form.format("A"), adapter.a),
        (form.format("B"), adapter.b),
        ("lora_magnitude_vector", adapter.magnitude),
    ):
        if tensor:
            yield f"{_PREFIX}{target.key}.{key}", tensor


def _config(targets: Sequence[_Target], settings: LoraSettings, model: HfModel) -> dict[str, Any]:
    fields, adapters = settings.fields, [target.adapter for target in targets]
    ((rank, _),) = Counter(target.rank for target in targets).most_common(1)
    alphas = {target.name: _tidy(target.adapter.alpha) for target in targets}
    ((alpha, _),) = Counter(alphas.values()).most_common(1)
    task = fields.get("task_type")
    parameters = sorted(target.name for target in targets if target.parameter)
    return {
        "peft_type": "LORA",
        "task_type": task if model.head == "lm" and isinstance(task, str) else _TASKS[model.head],
        "base_model_name_or_path": settings.base_name,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "rank_pattern": {target.name: target.rank for target in targets if target.rank != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "target_modules": sorted(target.name for target in targets if not target.parameter),
        # Older releases of PEFT fail on a field that they do not know.
        **({"target_parameters": parameters} if parameters else {}),
        "bias": "none",
        "fan_in_fan_out": any(x.transposed and not x.embedding for x in adapters),
        "use_rslora": bool(fields.get("use_rslora")),
        "use_dora": any(adapter.magnitude for adapter in adapters),
    }


def _cannot(reason: str) -> UnshardError:
    return UnshardError(f"the adapter cannot be written alone: {reason}. Use --lora merge.")


def _tidy(number: float) -> float:
    return int(number) if number == int(number) else number
