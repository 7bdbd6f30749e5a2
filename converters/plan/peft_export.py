"""Adapters as the folder that `PeftModel.from_pretrained` loads."""

from collections import Counter
from collections.abc import Mapping, Sequence

from unshard.arch import UnshardError
from unshard.arch.language.spec import HeadKind
from unshard.converters.plan.lora import Adapter
from unshard.converters.plan.lora_settings import LoraSettings
from unshard.converters.plan.plan import Output, Part
from unshard.converters.tensors import LazyTensor

_PREFIX = "base_model.model."
_TASKS = {"lm": "CAUSAL_LM", "token": "TOKEN_CLS", "sequence": "SEQ_CLS"}


def peft_part(
    adapters: Sequence[Adapter],
    trained: Mapping[str, LazyTensor],
    settings: LoraSettings,
    head: HeadKind,
    base_name: str | None,
) -> Part:
    """`trained` holds the tensors that were trained whole, such as a value head."""
    _check(adapters, trained, settings)
    tensors: dict[str, LazyTensor] = {}
    for adapter in adapters:
        for side, factor in ("A", adapter.a), ("B", adapter.b):
            key = f"lora_embedding_{side}" if adapter.embedding else f"lora_{side}.weight"
            tensors[f"{adapter.module}.{key}"] = factor
        if adapter.magnitude:
            tensors[f"{adapter.module}.lora_magnitude_vector"] = adapter.magnitude
    rank = Counter(adapter.rank for adapter in adapters).most_common(1)[0][0]
    alpha = Counter(adapter.alpha for adapter in adapters).most_common(1)[0][0]
    task = settings.fields.get("task_type")
    config = {
        "peft_type": "LORA",
        "task_type": task if head == "lm" and isinstance(task, str) else _TASKS[head],
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _tidy(alpha),
        "lora_dropout": 0.0,
        "rank_pattern": {a.module: a.rank for a in adapters if a.rank != rank},
        "alpha_pattern": {a.module: _tidy(a.alpha) for a in adapters if a.alpha != alpha},
        "target_modules": sorted(adapter.module for adapter in adapters),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in trained}) or None,
        "bias": "none",
        "fan_in_fan_out": any(a.transposed and not a.embedding for a in adapters),
        "use_rslora": bool(settings.fields.get("use_rslora")),
        "use_dora": any(adapter.magnitude for adapter in adapters),
    }
    outputs = [Output(_PREFIX + name, t, t.dtype) for name, t in (tensors | dict(trained)).items()]
    return Part(outputs=outputs, config=config)


def _check(
    adapters: Sequence[Adapter], trained: Mapping[str, LazyTensor], settings: LoraSettings
) -> None:
    reason = None
    if stacked := next((a.name for a in adapters if a.slot is not None), None):
        reason = f"PEFT has no module for the single experts inside {stacked}"
    elif settings.fields.get("bias") not in (None, "none"):
        reason = f"the run also trained the base's biases (bias={settings.fields['bias']})"
    elif settings.fields.get("ensure_weight_tying"):
        reason = "the run tied its adapters with ensure_weight_tying"
    for name in trained:
        module = name.rpartition(".")[0]
        if f"{module}.weight" not in trained or any(a.module == module for a in adapters):
            reason = f"the run also trained {name}, which a PEFT adapter cannot hold"
    if reason:
        raise UnshardError(f"the adapter cannot be written alone: {reason}. Use --lora merge.")


def _tidy(number: float) -> float:
    return int(number) if number == int(number) else number
