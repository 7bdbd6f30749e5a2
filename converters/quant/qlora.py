"""Give a QLoRA adapter the weights that it was trained on.

QLoRA quantises the base's linear layers as it loads them, so the adapter learns to correct the
rounded weights. Merging it into the plain base gives a model that is close to the trained one.
Rounding the base first gives the trained model itself.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import ROUTER
from unshard.arch.names.adapters import NOT_LINEAR
from unshard.arch.names.tensor_names import class_tensors, pattern_of
from unshard.arch.names.transformers import EXPERT_LINEAR
from unshard.converters.configs.hf_config import class_of
from unshard.converters.findings import about
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.frozen import values_of
from unshard.converters.lora.run_model import RunModel, tower_of
from unshard.converters.quant.bitsandbytes import QuantState, read_state
from unshard.converters.quant.bnb_rounding import NESTED_BLOCK, block_maxima, rounded_as
from unshard.converters.request import Request
from unshard.converters.tensors.computed import operations
from unshard.converters.tensors.lazy import LazyTensor, Tensors

log = logging.getLogger(__name__)


def as_the_run_had_it(
    model: HfModel, checkpoint: Contents, adapters: Sequence[Adapter], request: Request
) -> HfModel:
    """Return the model with the base's linear layers rounded, before the adapters are merged.

    Without `--qlora`, only compare the base with what the save records of the quantised layers.
    """
    if not adapters:
        return model
    run, rounding = RunModel(model, checkpoint), request.qlora
    saved = {model.names.on_hub(f"{m}.weight"): p for m, p in checkpoint.quant_states.items()}
    saved = {name: parts for name, parts in saved.items() if name in model.tensors}

    def as_linear(name: str, matrix: LazyTensor) -> LazyTensor:
        """Transpose a Conv1D's matrix, as transformers does before it quantises the matrix."""
        return matrix.transposed() if tower_of(name) in run.transposed_towers else matrix

    if any(any(operations(model.tensors[adapter.name])) for adapter in adapters):
        if rounding:
            raise UnshardError("--qlora rounds a plain base, but this one is quantised. Omit it.")
        return model
    used = request.run_qlora
    if first := next(iter(saved), None):
        state = _state_of(first, saved[first])
        used = _rounding_of(state) if state else "int8" if "SCB" in saved[first] else used
        matrix = as_linear(first, model.tensors[first])
        if not _scales_fit(first, matrix, state, saved[first].get("SCB")):
            model.findings.mismatch(
                f"the run saved the scales that it quantised {first} with, and they do not fit the "
                "base's values, so --base is not the model that the run started from"
            )
    if not rounding:
        model.findings.notes.append(
            "The run trained on a quantised copy of the base (QLoRA), and the adapters are merged "
            f"into the base as it is. `--qlora {used or 'nf4'}` rounds the base as the run did."
        )
        return model
    if used and used != rounding:
        model.findings.mismatch(f"--qlora is {rounding}, but the run's save says {used}")
    tensors = dict(model.tensors)
    names = list(saved) or _linear_layers(model, checkpoint, adapters, run)
    for name in names:
        matrix = as_linear(name, tensors[name])
        state = _state_of(name, saved.get(name, {}))
        if state and state.shape == matrix.shape and _rounding_of(state) == rounding:
            matrix = rounded_as(rounding, name, matrix, state.scales, state.block)
        else:
            matrix = rounded_as(rounding, name, matrix)
        tensors[name] = as_linear(name, matrix)
    log.debug("These matrices are rounded to %s: %s.", rounding, names)
    model.findings.changed(f"{len(names)} of the base's matrices are rounded to {rounding} first.")
    return replace(model, tensors=tensors)


def _state_of(name: str, parts: Tensors) -> QuantState | None:
    with about(name):
        return read_state(name, parts) if "quant_state" in parts else None


def _rounding_of(state: QuantState) -> str:
    return f"{state.kind}-double" if state.is_double else state.kind


def _scales_fit(
    name: str, matrix: LazyTensor, state: QuantState | None, row_scales: LazyTensor | None
) -> bool:
    """Tell whether the first scales that the run saved are the largest magnitudes in the base."""
    scales, block = (state.scales, state.block) if state else (row_scales, matrix.shape[1])
    if not scales:
        return True
    maxima = block_maxima(name, matrix, block)
    if maxima.shape != scales.shape:
        return False
    first = range(min(scales.shape[0], NESTED_BLOCK))
    theirs, ours = (values_of(each.take(0, first)) for each in (scales, maxima))
    # The run may have loaded the base in bfloat16, and rounded the scales to 8 bits.
    slack = 0.02 * theirs.max() if state and state.is_double else 0
    return np.allclose(ours, theirs, rtol=2**-7, atol=slack)


def _linear_layers(
    model: HfModel, checkpoint: Contents, adapters: Sequence[Adapter], run: RunModel
) -> list[str]:
    """Return the frozen matrices that transformers quantises.

    Those are the linear layers, except the head and the layers that the class keeps plain.
    """
    hf_class = class_of(model.config)
    of_class = class_tensors(hf_class, model.config)
    if of_class is None and model.spec is None:
        raise UnshardError(
            f"unshard does not know which layers of {hf_class or 'this model'} bitsandbytes "
            "rounds. Load the base as the run did, save it with save_pretrained, give that folder "
            "as --base, and omit --qlora."
        )
    known, plain = (of_class.known, of_class.plain) if of_class else ((), ())
    adapted = {adapter.name for adapter in adapters}
    # Experts are linear layers under transformers 4. transformers 5 stacks them, and leaves them.
    experts_are_linear = any(EXPERT_LINEAR.search(adapter.module) for adapter in adapters)
    trained = checkpoint.hf_tensors if checkpoint.adapter_only else checkpoint.saved
    names, has_experts = [], False
    for name, tensor in model.tensors.items():
        if len(tensor.shape) != 2 or not name.endswith(".weight") or not tensor.dtype.castable:
            continue
        if name in model.roles.values() or name in trained or not run.has(name):
            continue
        link = model.link(name)
        if EXPERT_LINEAR.search(name.removesuffix(".weight")):
            is_linear, has_experts = experts_are_linear, True
        elif pattern_of(name) in known and pattern_of(name) not in plain:
            is_linear = True
        elif NOT_LINEAR.search(name) or (link and link.megatron.endswith(ROUTER)):
            is_linear = name in adapted and experts_are_linear
        else:
            is_linear = pattern_of(name) not in plain
        if is_linear:
            names.append(name)
    if has_experts and not experts_are_linear:
        model.findings.assume(
            "The experts and routers are not rounded, as under transformers 5. If the run had "
            "transformers 4, give a base that bitsandbytes saved, and omit --qlora."
        )
    return names
