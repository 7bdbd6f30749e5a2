"""Tensors that are computed from others, such as a cast or a merged LoRA matrix.

A computation is a store, as a file is. Its result is an ordinary lazy tensor that any rule can
cut and move, and only the boxes that are read in the end are ever computed.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import mul
from typing import Any, ClassVar, Protocol

from unshard.arch import UnshardError
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import (
    Blob,
    Box,
    LazyTensor,
    Piece,
    Shape,
    blocks,
    row_major,
    whole_box,
)

Block = Any
"""A numpy array for files, and a torch tensor in a training job."""


class Math(Protocol):
    """The arithmetic that differs between numpy, for files, and torch, for a running job."""

    xp: Any
    """The module itself, for the functions that both have."""

    def floats(self, block: Block, dtype: DType) -> Block:
        """Return a block's values in fp32. The result may share the block's memory."""

    def rounded(self, values: Block, dtype: DType, name: str) -> Block:
        """Round fp32 values to `dtype`. An overflow is an error that names the tensor `name`."""

    def cast(self, block: Block, source: DType, target: DType, name: str) -> Block: ...

    def product(self, left: Block, right: Block) -> Block:
        """Multiply two fp32 matrices in full precision."""

    def later(self, function: Callable[..., None], *scalars: Block) -> None:
        """Call a function with the scalars as floats, once that costs no wait for a device."""


@dataclass(frozen=True, eq=False)
class Computed(ABC):
    """A row-major tensor that is worked out from `source`, a box at a time."""

    name: str
    source: LazyTensor

    exact: ClassVar[bool] = False
    """Whether the result is computed in fp32, and so can be rounded straight to any dtype."""
    roles: ClassVar[tuple[str, ...]] = ()
    """What `inspect` calls the inputs after the first."""

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def grain(self) -> Shape:
        """The sizes at whose multiples a box must start and end, except at the tensor's edge."""
        return (1,) * len(self.shape)

    @property
    def density(self) -> int:
        """How many elements of `source` make one element of the result."""
        return 1

    @property
    def is_compiled(self) -> bool:
        """Whether numpy's part is one compiled pass, which needs no block that fits the cache."""
        return False

    @property
    def is_by_product(self) -> bool:
        """Whether computing the tensor before this one from files makes this one `known`."""
        return False

    def known(self, box: Box, read: Callable[[LazyTensor], Iterator[Block]]) -> Block | None:
        """Return a box without its inputs, if that is possible. Only readers of files ask.

        `read` yields the blocks of any other tensor that the answer needs.
        """
        return None

    def tensor(self, dtype: DType) -> LazyTensor:
        """Return the result as a lazy tensor of this dtype."""
        return LazyTensor.view(self, self.shape, dtype)

    def inputs(self, box: Box) -> list[LazyTensor]:
        """Return the parts of the input tensors that a box of the result is made from."""
        return [self.source.crop(box)]

    def whole_inputs(self) -> list[LazyTensor]:
        """Return the inputs of the whole result."""
        return self.inputs(whole_box(self.shape))

    @abstractmethod
    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        """Compute a box from the values of its `inputs`. Only the first may be overwritten."""


@dataclass(frozen=True, eq=False)
class Cast(Computed):
    """`source` in another dtype."""

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        return math.cast(blocks[0], self.source.dtype, dtype, self.name)


@dataclass(frozen=True, eq=False)
class Shift(Computed):
    """`source` plus a constant, for norms that one side stores as the scale minus one."""

    by: float
    exact: ClassVar[bool] = True

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        values = math.floats(blocks[0], self.source.dtype)
        values += self.by
        return math.rounded(values, dtype, self.name)


def shifted(name: str, tensor: LazyTensor, by: float) -> LazyTensor:
    """Return a tensor with a constant added to every element."""
    return Shift(name, tensor, by).tensor(tensor.dtype) if by else tensor


def cast(name: str, tensor: LazyTensor, dtype: DType) -> LazyTensor:
    """Return a tensor in another dtype. A computed tensor is rounded once, straight from fp32."""
    if tensor.dtype == dtype:
        return tensor
    if not any(map(_is_exact, tensor.pieces)):
        return Cast(name, tensor).tensor(dtype)
    whole = Cast(name, tensor).tensor(dtype)
    parts = (
        piece if _is_exact(piece) else whole.crop(piece.box).pieces[0]._replace(box=piece.box)
        for piece in tensor.pieces
    )
    return replace(tensor, dtype=dtype, pieces=tuple(parts))


def _is_exact(piece: Piece) -> bool:
    return isinstance(piece.store, Computed) and piece.store.exact


def overflow(name: str, dtype: DType) -> UnshardError:
    """Return the error for a value that a dtype cannot hold."""
    return UnshardError(
        f"{name} holds a finite value that overflows to inf in {dtype}. "
        "Use a dtype with more range: bfloat16, float32, or keep."
    )


def window(piece: Piece) -> tuple[Box, Piece]:
    """Return the box that a piece's store must compute, and the piece as a view of that box."""
    store = piece.store
    assert isinstance(store, Computed)
    steps = row_major(store.shape)

    def index(offset: int) -> list[int]:
        return [offset // step % size for step, size in zip(steps, store.shape)]

    reach = sum((size - 1) * stride for size, stride in zip(piece.shape, piece.strides))
    first, last = index(piece.offset), index(piece.offset + reach)
    box = tuple(
        range(low - low % grain, min(size, high + grain - high % grain))
        for low, high, grain, size in zip(first, last, store.grain, store.shape)
    )
    inner = row_major(tuple(map(len, box)))
    offset = sum((low - side.start) * step for low, side, step in zip(first, box, inner))
    strides = tuple(sum(map(mul, index(stride), inner)) for stride in piece.strides)
    return box, Piece(piece.box, None, offset, strides)


def operations(tensor: LazyTensor) -> Iterator[Computed]:
    """Yield the computations in a tensor, the outermost first."""
    for store in dict.fromkeys(p.store for p in tensor.pieces if isinstance(p.store, Computed)):
        yield store
        yield from operations(store.source)


def stored_pieces(tensor: LazyTensor) -> Iterator[Piece]:
    """Yield the stored pieces that a tensor is made from, through any computation."""
    for piece in tensor.pieces:
        store = piece.store
        if type(store) is not Blob and isinstance(store, Computed):  # The second test is slow.
            shape = store.shape
            is_whole = piece.box == whole_box(shape) and piece.strides == row_major(shape)
            for each in store.whole_inputs() if is_whole else store.inputs(window(piece)[0]):
                yield from stored_pieces(each)
        elif store:
            yield piece


def blocks_of(tensor: LazyTensor, most: int) -> Iterator[Box]:
    """Cut a tensor into boxes of about `most` elements, so that nothing is computed twice."""
    store = tensor.pieces[0].store if tensor.pieces else None
    if isinstance(store, Computed):
        most = max(most // store.density, 1)
    if isinstance(store, Computed) and len(tensor.shape) > 1 and prod(store.grain) > 1:
        least = tensor.shape[-1] * (store.grain[-2] if len(store.grain) > 1 else 1)
        most = max(most - most % least, least)
    return blocks(tensor.shape, most)


def partly_used_blobs(tensors: Iterable[LazyTensor]) -> set[Blob]:
    """Return the byte ranges of which the tensors use only some elements."""
    used: dict[Blob, dict[tuple[int, Shape], int]] = defaultdict(dict)

    def count(tensor: LazyTensor) -> None:
        for piece in tensor.pieces:
            if isinstance(piece.store, Computed):
                for each in piece.store.inputs(window(piece)[0]):
                    count(each)
            elif isinstance(piece.store, Blob):
                used[piece.store][piece.offset, piece.shape] = prod(piece.shape) * tensor.dtype.size

    for tensor in tensors:
        count(tensor)
    return {blob for blob, sizes in used.items() if sum(sizes.values()) != blob.size}


def blobs_of(tensors: Iterable[LazyTensor]) -> set[Blob]:
    """Return the byte ranges that the tensors are made from."""
    pieces = (piece for tensor in tensors for piece in stored_pieces(tensor))
    return {piece.store for piece in pieces if isinstance(piece.store, Blob)}
