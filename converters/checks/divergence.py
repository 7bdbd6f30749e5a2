"""Telling the user that a run has diverged, for the price of reading one small tensor."""

from unshard.converters.hf_model import HfModel
from unshard.converters.reading.reader import BLOCK, Reader
from unshard.converters.tensors.numpy_math import all_finite


def note_divergence(model: HfModel) -> None:
    """Add a note if the model's last norm holds NaN or inf.

    One step with a NaN loss puts NaN into every trained tensor, so one tensor shows it. This is no
    refusal, since the output is still what the run saved.
    """
    for name, tensor in reversed(model.tensors.items()):
        is_vector = len(tensor.shape) == 1 and 0 < tensor.nbytes <= BLOCK
        if is_vector and tensor.dtype.castable and "norm" in name:
            with Reader() as reader:
                if not all_finite(reader.block(tensor), tensor.dtype):
                    model.findings.notes.append(
                        f"{name} holds NaN or inf, so the run seems to have diverged. "
                        "`unshard verify --source` lists every such tensor."
                    )
            return
