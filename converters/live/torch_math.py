"""Arithmetic on blocks in torch, on whichever device they are."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from unshard.converters.live.torch_tensors import torch_dtype
from unshard.converters.tensors.computed import overflow
from unshard.converters.tensors.dtypes import DType

_FLOAT64_BITS = 53
_FLOAT64_EXPONENT = 0x7FF << 52


class TorchMath:
    """The `Math` of a running job. Reading a result stalls a GPU, so checks wait for `catch_up`."""

    xp: Any = torch

    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[..., None], tuple[torch.Tensor, ...]]] = []

    def later(self, function: Callable[..., None], *scalars: torch.Tensor) -> None:
        self._waiting.append((function, scalars))

    def catch_up(self) -> None:
        """Call the functions that were given to `later`, after one copy of all their numbers."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        scalars = [scalar for _, own in waiting for scalar in own]
        device = scalars[0].device
        numbers = iter(torch.stack([s.to(device, torch.float32) for s in scalars]).tolist())
        for function, own in waiting:
            function(*islice(numbers, len(own)))

    def floats(self, block: torch.Tensor, dtype: DType) -> torch.Tensor:
        return block.float()

    def rounded(self, values: torch.Tensor, dtype: DType, name: str) -> torch.Tensor:
        cast = values.to(torch_dtype(dtype))
        # Codes are in range already, and torch has few operations for them.
        if cast is values or not 1 < dtype.size <= values.element_size() or not cast.numel():
            return cast
        if cast.is_cpu and torch.stack(torch.aminmax(cast)).isfinite().all():
            return cast

        def refuse(overflowed: float) -> None:
            if overflowed:
                raise overflow(name, dtype)

        self.later(refuse, (cast.isinf() & values.isfinite()).any())
        return cast

    def cast(self, block: torch.Tensor, source: DType, target: DType, name: str) -> torch.Tensor:
        return self.rounded(block, target, name)

    def product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Multiply two matrices, so that no bit of the result depends on the blocks' shapes.

        A library chooses its order of summation by the shapes, and the stream and the deltas cut a
        matrix differently. So the factors are rounded just enough to make every sum exact in
        float64. That is about as precise as fp32, and is not affected by a job's use of TF32.
        """
        if not (left.is_cpu or left.is_cuda):
            return left @ right  # Other devices may have no float64.
        bits = (_FLOAT64_BITS - (len(right) - 1).bit_length()) // 2
        return (_in_fixed_point(left, 1, bits) @ _in_fixed_point(right, 0, bits)).float()


def _in_fixed_point(matrix: torch.Tensor, axis: int, bits: int) -> torch.Tensor:
    """Round each line along an axis to multiples of one power of two, of at most `bits` bits."""
    values = matrix.double()
    largest = values.abs().amax(axis, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    power = (largest.view(torch.int64) & _FLOAT64_EXPONENT).view(torch.float64)
    unit = power * 2.0 ** (1 - bits)
    return (values / unit).round() * unit
