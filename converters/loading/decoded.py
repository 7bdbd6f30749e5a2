"""Decoding a quantised model for transformers, which misreads some forms without an error."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import levels
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.hf_model import HfModel
from unshard.converters.quant.dequantise import decoded_tensors, quantization_of
from unshard.converters.quant.scheme import Scheme


def for_transformers(
    model: HfModel, plugins: Sequence[type[Scheme]], lazily: bool = False
) -> HfModel:
    """Return a model that transformers reads rightly: this one, or this one decoded.

    `lazily` says that transformers must not hold all weights at once, as it does for every
    quantised form but its own FP8.
    """
    stated = quantization_of(model.config, model.origin.config_folder)
    if not (stated and is_quantised(model.tensors)):
        return model
    from unshard.converters.quant.known import reader_of  # Most models need no scheme.

    try:
        scheme = reader_of(stated, plugins)(stated, model.config)
    except UnshardError:  # Only transformers may know this scheme.
        return model
    stays_lazy = stated.get("quant_method") == "fp8"
    if scheme.transformers_reads(model.tensors) and (stays_lazy or not lazily):
        return model
    tensors, note = decoded_tensors(model.tensors, stated, model.config, plugins)
    model.findings.notes.append(f"For transformers, {note}")
    config = deepcopy(model.config)
    for level in levels(config):
        level.pop("quantization_config", None)
    return replace(model, tensors=tensors, config=config)
