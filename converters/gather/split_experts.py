"""Megatron's tensors that serve several experts, taken apart."""

from collections.abc import Iterator

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import GROUPED_EXPERTS, LEGACY_EXPERT, LEGACY_EXPERTS
from unshard.arch.names.adapters import factor_of
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.tensors.lazy import LazyTensor


def one_by_one(
    name: str, tensor: LazyTensor, layout: ProducerSpec, count: int
) -> Iterator[tuple[str, LazyTensor]]:
    """Splits a tensor that serves `count` experts; any other tensor passes through."""
    if legacy := LEGACY_EXPERTS.fullmatch(name):
        yield from _legacy(legacy[1], legacy[2], tensor, layout, count)
    elif (grouped := GROUPED_EXPERTS.fullmatch(name)) and count and tensor.shape:
        for expert, part in enumerate(_grouped(name, tensor, count)):
            yield f"{grouped[1]}.{expert}.{grouped[2]}", part
    else:
        yield name, tensor


def _grouped(name: str, tensor: LazyTensor, count: int) -> list[LazyTensor]:
    factor = factor_of(name, megatron=True)
    if factor and len(tensor.shape) == (1 if factor.side == "magnitude" else 2):
        parts = [tensor]
    elif 0 < tensor.shape[0] <= 1 << 16:
        parts = tensor.unstack()
    else:
        raise UnshardError(f"{name} claims {tensor.shape[0]} experts. The checkpoint is damaged.")
    if factor and count % len(parts) == 0:
        # One adapter may stand for a run of experts.
        return [part for part in parts for _ in range(count // len(parts))]
    return parts


def _legacy(
    module: str, which: str, tensor: LazyTensor, layout: ProducerSpec, count: int
) -> Iterator[tuple[str, LazyTensor]]:
    hidden = layout.spec.scope(layout.config).size("hidden_size")
    size = tensor.nbytes // tensor.dtype.size
    if not count or size % (count * hidden):
        raise UnshardError(
            f"it does not hold the {count} experts that the config implies for each of these "
            "ranks. The last expert-parallel ranks' files may be missing."
        )
    width = size // (count * hidden)
    shape = (count, hidden, width) if which == "1" else (count, width, hidden)
    for expert, matrix in enumerate(tensor.reshaped(shape).unstack()):
        yield LEGACY_EXPERT.format(module=module, expert=expert, which=which), matrix.transposed()
