"""Reach the values of torch tensors, and refuse the kinds whose values are out of reach."""

from math import prod
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import Piece

_QUANTISED = "float8", "fp8", "fp4", "quantized", "params4bit", "int8params"
"""Words in the names of the classes that TransformerEngine, torchao and bitsandbytes use."""


def dtype_of(tensor: torch.Tensor) -> DType:
    """Return a tensor's element type."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UnshardError(f"{tensor.dtype} is not a dtype that safetensors holds.")
    return DTYPES[name]


def torch_dtype(dtype: DType) -> torch.dtype:
    """Return torch's object for an element type."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def view(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    """Return a piece as a view of the tensor that stores it."""
    start = int(tensor.storage_offset()) + piece.offset
    return tensor.as_strided(piece.shape, piece.strides, start)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bytes in row-major order. They are a view if the tensor is contiguous."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: torch.Tensor, dtype: DType, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the first bytes of `data` as a tensor of this type and shape, without a copy."""
    if not (size := prod(shape) * dtype.size):
        return torch.empty(shape, dtype=torch_dtype(dtype), device=data.device)
    return data[:size].view(torch_dtype(dtype)).view(shape)


def is_quantised(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's class stores codes, while its `dtype` is that of the plain values."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return False
    kinds = " ".join(kind.__name__ for kind in type(tensor).__mro__).lower()
    return any(word in kinds for word in _QUANTISED)


def is_offloaded(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has a shape but no memory."""
    if is_quantised(tensor):
        codes = (getattr(tensor, name, None) for name in ("_rowwise_data", "_data"))
        return any(is_offloaded(each) for each in codes if isinstance(each, torch.Tensor))
    return tensor.is_meta or bool(tensor.numel() and not tensor.untyped_storage().nbytes())


def check_kind(name: str, tensor: torch.Tensor, writing: bool = False) -> None:
    """Refuse a tensor whose class does not let its values be read, or written."""
    kind: Any = type(tensor)
    if is_quantised(tensor) and not writing and kind.dequantize is not torch.Tensor.dequantize:
        return
    if is_quantised(tensor) or "float8" in str(tensor.dtype):
        raise UnshardError(
            f"{name} is an FP8 or other quantised parameter. Build the model with unquantised "
            "parameters (in Megatron, without fp8_param_gather), or go through a checkpoint."
        )
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnshardError(
            f"{name} is a {kind.__name__}, which keeps its values where unshard cannot reach "
            "them. Save a checkpoint and convert that."
        )


def check_usable(name: str, tensor: torch.Tensor, writing: bool = False) -> None:
    """Refuse a tensor whose values cannot be read, or written, now."""
    check_kind(name, tensor, writing)
    if is_offloaded(tensor):
        raise UnshardError(
            f"{name} is offloaded: its storage is empty. Load the model back to its device or to "
            "the host first."
        )
