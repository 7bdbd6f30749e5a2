"""Arithmetic on blocks in torch, on whichever device they are."""

from collections.abc import Callable
from typing import Any

import torch

from unshard.converters.live.modules import torch_dtype
from unshard.converters.tensors.computed import overflow
from unshard.converters.tensors.dtypes import DType


class TorchMath:
    xp: Any = torch

    def floats(self, block: torch.Tensor, dtype: DType) -> torch.Tensor:
        return block.float()

    def rounded(self, values: torch.Tensor, dtype: DType, name: str) -> torch.Tensor:
        cast = values.to(torch_dtype(dtype))
        # Codes are in range already, and torch has few operations for them.
        narrowed = cast is not values and 1 < dtype.size <= values.element_size()
        suspect = (
            narrowed and cast.numel() and not torch.stack(torch.aminmax(cast)).isfinite().all()
        )
        if suspect and (cast.isinf() & values.isfinite()).any():
            raise overflow(name, dtype)
        return cast

    def cast(self, block: torch.Tensor, source: DType, target: DType, name: str) -> torch.Tensor:
        return self.rounded(block, target, name)

    def product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if left.is_cuda:
            # The job may have TF32 on, which would cut fp32 factors to ten bits.
            return (left.double() @ right.double()).float()
        return left @ right

    def later(self, function: Callable[..., None], *scalars: torch.Tensor) -> None:
        function(*map(float, scalars))
