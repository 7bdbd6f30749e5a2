"""Casting a model's weights, except for the tensors that must stay exact."""

from math import prod

from unshard.arch.names.float32 import kept_in_float32
from unshard.arch.names.transformers import ATTENTION_SCALES, EXPERT_COUNTS, ROUTER_BIASES
from unshard.converters.configs.hf_config import levels
from unshard.converters.hf_model import HfModel
from unshard.converters.tensors.computed import cast
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import LazyTensor, Tensors


def cast_all(tensors: Tensors, model: HfModel, dtype: DType | None) -> Tensors:
    """Cast floating-point tensors of `model` to `dtype`. With no dtype, nothing changes."""
    if dtype is None:
        return tensors
    exact = exact_tensors(tensors, model) | _kept_by_transformers(tensors, model, dtype)
    changing = {n: t for n, t in tensors.items() if t.dtype.castable and n not in exact}
    if not all(dtype.holds(tensor.dtype) for tensor in changing.values()):
        model.findings.changed(f"It is cast to {dtype}.")
    return tensors | {name: cast(name, tensor, dtype) for name, tensor in changing.items()}


def _kept_by_transformers(tensors: Tensors, model: HfModel, dtype: DType) -> set[str]:
    """Return the names of the tensors that transformers would hold in fp32 under this dtype."""
    model_types = (level.get("model_type") for level in levels(model.config))
    pattern = kept_in_float32(model_types, dtype.name)
    return {name for name in tensors if pattern and pattern.search(model.names.in_memory(name))}


def exact_tensors(tensors: Tensors, model: HfModel) -> set[str]:
    """Return the names of the tensors that a cast leaves alone.

    A router chooses experts by tiny differences in its bias, and a scale multiplies a whole block.
    """
    counts = {
        level.get(name)
        for level in levels(model.config)
        for name in EXPERT_COUNTS
        if type(level.get(name)) is int
    }
    codes = (name for name, t in tensors.items() if len(t.shape) > 1 and not t.dtype.castable)
    modules = {name.rpartition(".")[0] for name in codes}
    # bitsandbytes keeps its scales one level further down.
    quantised = modules | {f"{module}.weight" for module in modules}

    def is_exact(name: str, tensor: LazyTensor) -> bool:
        module, _, parameter = name.rpartition(".")
        if module in quantised:
            return not parameter.endswith("bias")
        if link := model.link(name):
            return link.keep_dtype
        is_vector = prod(tensor.shape) == max(tensor.shape, default=0)
        per_expert = is_vector and prod(tensor.shape) in counts and parameter != "weight"
        return per_expert or parameter in (*ROUTER_BIASES, *ATTENTION_SCALES)

    return {name for name, tensor in tensors.items() if is_exact(name, tensor)}
