"""Give adapters the names and the config that `PeftModel.from_pretrained` loads."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import ROUTER
from unshard.arch.names.adapters import (
    RUNNING_STATISTICS,
    factor_of,
    in_bare_model,
    without_wrappers,
)
from unshard.arch.names.transformers import EXPERT_LINEAR, OLDER_SCORE, has_class
from unshard.converters.configs.hf_config import generates, is_tied
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.expert_order import TODAY, transposed_by
from unshard.converters.lora.experts import join_stack
from unshard.converters.lora.frozen import is_unchanged
from unshard.converters.lora.merge import updated
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.stacks import Place, stacks_of
from unshard.converters.lora.targets import is_saved, is_trained_apart
from unshard.converters.lora.tokens import token_indexes
from unshard.converters.options import LoraMode
from unshard.converters.tensors.computed import operations
from unshard.converters.tensors.lazy import LazyTensor, concat

_PREFIX = "base_model.model."
_TASKS = {"lm": "CAUSAL_LM", "token": "TOKEN_CLS", "sequence": "SEQ_CLS"}


class _Target(NamedTuple):
    """A module or parameter that PEFT will adapt."""

    name: str
    """The target's name in the config."""
    key: str
    """The start of the names of the target's factors."""
    adapter: Adapter
    rank: int
    parameter: bool = False
    """Whether PEFT reaches the target through `target_parameters`, as it is no linear module."""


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
    alone = mode == "adapter"
    tokens = token_indexes(checkpoint, settings) if alone else {}
    whole = _saved_whole(model, checkpoint, adapters, tokens, settings, alone)
    outputs = {
        _PREFIX + key: updated(
            name, model.tensors[name], [x for x in on_head if x.name == name], settings
        )
        for name, key in whole.items()
    }
    saved = {key.rpartition(".")[0] for key in whole.values() if ".base_layer." not in key}
    # PEFT saves an encoder's head as one module, whatever layers the head has.
    saved = {OLDER_SCORE if each.startswith(f"{OLDER_SCORE}.") else each for each in saved}
    for module in tokens:
        outputs[f"{_PREFIX}{module}.token_adapter.trainable_tokens_delta"] = checkpoint.tokens[
            module
        ]
    if not tokens and (head := _tied_head(model, checkpoint, whole, settings)):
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
    if tokens:
        config["trainable_token_indices"] = tokens
    factors = dict(factor for target in targets for factor in _factors(target))
    return replace(model, tensors=factors | outputs, config=config, is_adapter=True)


def _saved_whole(
    model: HfModel,
    own: Contents,
    adapters: Sequence[Adapter],
    tokens: Collection[str],
    settings: LoraSettings,
    alone: bool,
) -> dict[str, str]:
    """Return the tensors that go with the factors, such as a value head, and the key of each.

    `tokens` names the modules that have trainable tokens. `alone` says that the adapter will meet
    the base as it was before the run, and so must carry everything that the run changed.
    """
    names = {model.roles.get("score"), model.roles.get("score_bias")}
    names.update(model.names.in_base.get(name, name) for name in own.saved)
    if alone:
        names.update(_changed_by_the_run(model, own, adapters, settings))
    wrapped = {adapter.name: f"{adapter.module}.base_layer" for adapter in adapters}
    for module in tokens:
        wrapped[model.names.on_hub(f"{module}.weight")] = f"{module}.token_adapter.base_layer"
    head = model.roles.get("lm_head", "")
    has_own = head in wrapped or head in own.saved or is_saved(head, settings)
    if tokens and is_tied(model.config, model.spec) and not has_own:
        names.discard(head)  # The head shares the embedding's rows.
    keys = {name: model.names.in_memory(name) for name in model.tensors if name in names}
    bias = settings.fields.get("bias")
    if alone and bias not in (None, "none"):
        raise _cannot(f"the run also trained the base's biases (bias={bias})")
    if alone and settings.fields.get("ensure_weight_tying"):
        raise _cannot("the run tied its adapters with ensure_weight_tying")
    if alone and any(any(operations(model.tensors[name])) for name in keys):
        raise _cannot("the run also trained zero-centred norms")
    for name in keys:
        module, _, kind = name.rpartition(".")
        weight, link = f"{module}.weight", model.link(name)
        if weight not in keys or (link and link.expert is not None):
            raise _cannot(f"the run also changed {name}, which a PEFT adapter cannot hold")
        if weight in wrapped:
            keys[name] = f"{wrapped[weight]}.{kind}"
    return keys


def _changed_by_the_run(
    model: HfModel, own: Contents, adapters: Sequence[Adapter], settings: LoraSettings
) -> set[str]:
    """Return the checkpoint's tensors, other than the factors, that may differ from the base's."""
    base = own.base.hf_tensors if own.base and not own.producer_spec else {}
    if own.catalogue.trained is not None:
        bare = (in_bare_model(without_wrappers(name)) for name in own.catalogue.trained)
        weights = (n for n in bare if not factor_of(n, False) and ".trainable_tokens_" not in n)
        trained = {model.names.on_hub(name) for name in weights}
        if reshaped := sorted(trained - model.tensors.keys() - set(own.heads.names.values())):
            raise _cannot(f"the run also trained {reshaped[0]}, which a PEFT adapter cannot hold")
    elif own.adapter_only:
        return set(own.hf_tensors)
    else:
        trained = set()
    adapted = {adapter.name for adapter in adapters}

    def has_changed(name: str, tensor: LazyTensor) -> bool:
        if name in adapted or any(operations(tensor)):
            return False  # `check_base` has compared the first kind, and the second was quantised.
        if name in base:
            return not is_unchanged(tensor, base[name])
        if base and name in (model.roles.get("embedding"), model.roles.get("lm_head")):
            return model.roles.get("embedding") not in base  # The run resized the vocabulary.
        return name.endswith(RUNNING_STATISTICS) and own.adapter_only

    return trained | {name for name, tensor in own.hf_tensors.items() if has_changed(name, tensor)}


def _tied_head(
    model: HfModel, own: Contents, whole: Mapping[str, str], settings: LoraSettings
) -> str | None:
    """Return the head's key, if the head followed an embedding that the run trained in place.

    PEFT loads a saved embedding into a copy, which a tied head does not follow.
    """
    embedding, head = model.roles.get("embedding", ""), model.roles.get("lm_head", "")
    if model.head != "lm" or embedding not in whole or head in whole:
        return None
    is_copied = ".base_layer." not in whole[embedding]
    follows = is_tied(model.config, model.spec) and not is_trained_apart(model, own, settings)
    return model.names.in_memory(head) if is_copied and follows else None


def _has_expert_modules(adapters: Sequence[Adapter], settings: LoraSettings) -> bool:
    """Tell whether the experts' adapters can stay one by one, as transformers 4 trained them.

    PEFT loads that form under transformers 5 too, if all the adapters are plain and alike.
    """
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
    for module, stacks in stacks_of(model).items():
        key = module
        # Each adapted parameter wraps the module once more, so the last has the shortest key.
        for stack in reversed(stacks):
            own = [place for expert in stack.experts.values() for place in expert]
            if found := {place: places.pop(place) for place in own if place in places}:
                transposed = transposed_by(TODAY, model, stack)
                joined, rank = join_stack(stack, found, settings, transposed)
                yield _Target(stack.name, key, joined, rank, parameter=True)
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
    """Return one module's adapter, where the Hub has the module's rows as several matrices."""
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
    parameters = sorted(target.name for target in targets if target.parameter)
    # The version says how the factors on experts are laid out. Older releases of PEFT fail on a
    # field that they do not know, so these two are written only where they are needed.
    newer = {"target_parameters": parameters, "peft_version": ".".join(map(str, TODAY))}
    return {
        "peft_type": "LORA",
        "task_type": _task(fields.get("task_type"), model),
        "base_model_name_or_path": settings.base_name,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "rank_pattern": {target.name: target.rank for target in targets if target.rank != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "target_modules": sorted(target.name for target in targets if not target.parameter),
        **(newer if parameters else {}),
        "bias": "none",
        "fan_in_fan_out": any(x.transposed and not x.embedding for x in adapters),
        "use_rslora": bool(fields.get("use_rslora")),
        "use_dora": any(adapter.magnitude for adapter in adapters),
    }


def _task(stated: object, model: HfModel) -> str | None:
    """Return PEFT's `task_type`. PEFT has none for a class such as a masked language model."""
    if model.head == "lm" and isinstance(stated, str):
        return stated
    is_other = model.head == "lm" and not model.spec and not generates(model.config)
    return None if is_other and has_class(model.hf_class or "") else _TASKS[model.head]


def _cannot(reason: str) -> UnshardError:
    return UnshardError(f"the adapter cannot be written alone: {reason}. Use --lora merge.")


def _tidy(number: float) -> float:
    return int(number) if number == int(number) else number
