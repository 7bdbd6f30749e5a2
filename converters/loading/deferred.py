"""Weights that are read when an operation needs them, and dropped after it.

transformers' loader is given `Deferred` tensors. Whatever it does to them, such as casting them or
stacking experts, is recorded and not done. The model that it builds holds no weights, and so a
model of any size runs in the memory of its largest matrix.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map, tree_map_only

from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.reading.tensor_slice import TensorSlice, as_torch
from unshard.converters.tensors.lazy import LazyTensor

_aten: Any = torch.ops.aten
_KEEP_ROWS = {_aten.alias, _aten.clone, _aten.detach, _aten._to_copy}
"""Operations whose result's rows are made from the same rows of their input."""
_MOST_ELEMENTS = 1 << 24
"""A linear layer with a larger weight is applied a block of rows at a time."""
_recording = ContextVar("recording", default=False)


class ChangedInPlaceError(Exception):
    """A loader or a model writes into a weight, so that weight cannot be deferred."""


class _Call(NamedTuple):
    """An operation that has been put off."""

    operation: Any
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    output: int | None = None
    """Which of its results is meant, if it has several."""


@contextmanager
def recording() -> Iterator[None]:
    """Put off all operations on deferred tensors during the block. Outside it, they are done."""
    token = _recording.set(True)
    try:
        yield
    finally:
        _recording.reset(token)


class Deferred(torch.Tensor):
    """A tensor that holds only the way to compute it: a stored tensor, or a call on others."""

    _recipe: TensorSlice | _Call

    @staticmethod
    def __new__(cls: Any, like: torch.Tensor, recipe: TensorSlice | _Call) -> "Deferred":
        made: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        made._recipe = recipe
        return made

    def __init__(self, like: torch.Tensor, recipe: TensorSlice | _Call) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    def value(self) -> torch.Tensor:
        """Compute the whole tensor."""
        recipe = self._recipe
        if isinstance(recipe, TensorSlice):
            return torch.as_tensor(recipe[...])
        args, keywords = tree_map_only(Deferred, Deferred.value, (recipe.args, recipe.keywords))
        result = recipe.operation(*args, **keywords)
        return torch.as_tensor(result if recipe.output is None else result[recipe.output])

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """Compute some rows, such as one expert of a stack, and read no more than they need."""
        recipe = self._recipe
        if isinstance(recipe, TensorSlice):
            return torch.as_tensor(recipe[start:stop])
        kind, (first, *rest) = recipe.operation.overloadpacket, recipe.args
        axes = [axis % self.ndim for axis in rest if isinstance(axis, int)] or [0]
        inputs: Any
        if kind in _KEEP_ROWS or (kind is _aten.transpose and 0 not in axes):
            inputs = _rows(first, start, stop)
        elif kind is _aten.stack and axes == [0]:
            inputs = tree_map_only(Deferred, Deferred.value, list(first[start:stop]))
        elif kind is _aten.cat and axes == [0]:
            inputs = list(_rows_of_joined(first, start, stop))
        elif kind in (_aten.stack, _aten.cat):
            inputs = [_rows(part, start, stop) for part in first]
        else:
            return self.value()[start:stop]
        return torch.as_tensor(recipe.operation(inputs, *rest, **recipe.keywords))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and isinstance(args[1], Deferred):
            return _linear(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call, kind = _Call(func, args, kwargs or {}), func.overloadpacket
        if func._schema.is_mutable and isinstance(call.keywords.get("out", args[0]), Deferred):
            raise ChangedInPlaceError(str(func))
        # torch requires `detach` to give a tensor of the same class.
        can_wait = kind is _aten.detach or (_recording.get() and not func._schema.is_mutable)
        if can_wait and (result := _put_off(call)) is not None:
            return result
        if kind is _aten.select and args[1] == 0:
            row = args[2] % len(args[0])
            return args[0].rows(row, row + 1)[0]
        if kind is _aten.embedding and isinstance(args[0], Deferred):
            ids, places = args[1].unique(return_inverse=True)
            return torch.cat([args[0].rows(row, row + 1) for row in ids.tolist()])[places]
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, call.keywords))
        return func(*args, **kwargs)


def deferred(tensor: LazyTensor, reader: ArrayReader) -> torch.Tensor:
    """Defer a stored matrix or stack. A vector is read now: it is small, and often looked into."""
    stored = TensorSlice(tensor, reader, as_torch("cpu"))
    if len(tensor.shape) < 2:
        return torch.as_tensor(stored[...])
    dtype = getattr(torch, tensor.dtype.name)
    return Deferred(torch.empty(tensor.shape, dtype=dtype, device="meta"), stored)


def _put_off(call: _Call) -> Any:
    """Return a call's results as deferred tensors, or `None` if only values can give them."""

    def without_values(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")
        return torch.device("meta") if isinstance(arg, torch.device) else arg

    args, keywords = tree_map(without_values, (call.args, call.keywords))
    try:
        like = call.operation(*args, **keywords)
    except (NotImplementedError, RuntimeError):  # Such as `item`, or indexing with a mask.
        return None
    if isinstance(like, torch.Tensor):
        return Deferred(like, call)
    if isinstance(like, list | tuple) and all(isinstance(each, torch.Tensor) for each in like):
        return type(like)(Deferred(each, call._replace(output=n)) for n, each in enumerate(like))
    return None


def _rows(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor.rows(start, stop) if isinstance(tensor, Deferred) else tensor[start:stop]


def _rows_of_joined(parts: Sequence[torch.Tensor], start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield each part's share of some rows of the tensor that the parts make, one after another."""
    for part in parts:
        if start < len(part) and stop > 0:
            yield _rows(part, max(start, 0), min(stop, len(part)))
        start, stop = start - len(part), stop - len(part)


def _linear(inputs: torch.Tensor, weight: Deferred, bias: Any = None) -> torch.Tensor:
    """Apply a linear layer. A large vocabulary's head is several layers' worth of weights."""
    step = max(_MOST_ELEMENTS // prod(weight.shape[1:]), 1)
    blocks = [
        functional.linear(
            inputs, weight.rows(at, at + step), None if bias is None else bias[at : at + step]
        )
        for at in range(0, len(weight), step)
    ]
    return torch.cat(blocks, -1)
