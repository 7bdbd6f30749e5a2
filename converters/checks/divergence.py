"""Telling the user that a run has diverged, for the price of reading one small tensor."""

from unshard.converters.hf_model import HfModel
from unshard.converters.lora.merge import Update
from unshard.converters.reading.reader import BLOCK, Reader
from unshard.converters.tensors.computed import operations
from unshard.converters.tensors.lazy import LazyTensor
from unshard.converters.tensors.numpy_math import all_finite


def note_divergence(model: HfModel) -> None:
    """Add a note if a trained tensor holds NaN or inf.

    One step with a NaN loss puts NaN into every trained tensor, so one tensor shows it. This is no
    refusal, since the output is still what the run saved.
    """
    if witness := _last_trained(model):
        name, tensor = witness
        with Reader() as reader:
            if not all_finite(reader.block(tensor), tensor.dtype):
                model.findings.notes.append(
                    f"{name} holds NaN or inf, so the run seems to have diverged. "
                    "`unshard verify --source` lists every such tensor."
                )


def _last_trained(model: HfModel) -> tuple[str, LazyTensor] | None:
    """Return the last norm. If adapters are merged, return a factor, since the norms are frozen."""
    is_merged = model.origin.adapted and not (model.is_adapter or model.adapter)
    for name, tensor in reversed(model.tensors.items()):
        if is_merged:
            small = [step.left for step in operations(tensor) if isinstance(step, Update)]
        else:
            small = [tensor] if len(tensor.shape) == 1 and "norm" in name else []
        for each in small:
            if 0 < each.nbytes <= BLOCK and each.dtype.castable:
                return name, each
    return None
