"""Split the Megatron tensors that hold several experts into one tensor for each expert."""

from collections.abc import Iterator

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import GROUPED_EXPERTS, LEGACY_EXPERT, LEGACY_EXPERTS
from unshard.arch.names.adapters import factor_of
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.tensors.lazy import LazyTensor

_MOST_STACKED = 1 << 16


def one_by_one(
    name: str, tensor: LazyTensor, producer_spec: ProducerSpec, count: int
) -> Iterator[tuple[str, LazyTensor]]:
    """Yield each expert's name and share of a tensor that holds `count` experts.

    Any other tensor is yielded as it is.
    """
    if legacy := LEGACY_EXPERTS.fullmatch(name):
        module, which = legacy.groups()
        hidden = producer_spec.spec.scope(producer_spec.config).size("hidden_size")
        for expert, matrix in enumerate(_split_legacy(tensor, which, hidden, count)):
            yield LEGACY_EXPERT.format(module=module, expert=expert, which=which), matrix
    elif (grouped := GROUPED_EXPERTS.fullmatch(name)) and count and tensor.shape:
        module, rest = grouped.groups()
        for expert, part in enumerate(_split_grouped(name, tensor, count)):
            yield f"{module}.{expert}.{rest}", part
    else:
        yield name, tensor


def _split_grouped(name: str, tensor: LazyTensor, count: int) -> list[LazyTensor]:
    """Split a tensor along its first axis. One LoRA factor may serve several experts."""
    factor = factor_of(name, megatron=True)
    if factor and len(tensor.shape) == (1 if factor.side == "magnitude" else 2):
        parts = [tensor]
    elif 0 < tensor.shape[0] <= _MOST_STACKED:
        parts = tensor.unstack()
    else:
        raise UnshardError(f"{name} claims {tensor.shape[0]} experts. The checkpoint is damaged.")
    if factor and count % len(parts) == 0:
        return [part for part in parts for _ in range(count // len(parts))]
    return parts


def _split_legacy(tensor: LazyTensor, which: str, hidden: int, count: int) -> list[LazyTensor]:
    """Split `GroupedMLP`'s `weight1` or `weight2`, whose memory is `[experts, in, out]`."""
    elements = tensor.nbytes // tensor.dtype.size
    if not count or elements % (count * hidden):
        raise UnshardError(
            f"it does not hold the {count} experts that the config implies for each of these "
            "ranks. The last expert-parallel ranks' files may be missing."
        )
    width = elements // (count * hidden)
    shape = (count, hidden, width) if which == "1" else (count, width, hidden)
    return [matrix.transposed() for matrix in tensor.reshaped(shape).unstack()]
