"""A plan: for each output tensor, the boxes that fill it and any arithmetic on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

from unshard.arch.language.spec import HeadKind
from unshard.converters.catalogue import Replica
from unshard.converters.dtypes import DType
from unshard.converters.tensors import Box, LazyTensor, Shape, blocks, row_major

LoraMode = Literal["merge", "adapter", "base", "beside"]
"""Adapters are folded in, given alone, left out, or given beside the base."""


@dataclass(frozen=True, slots=True)
class Update:
    """LoRA: `scale * left @ right` is added to a matrix, or to matrix `slot` of a stack."""

    left: LazyTensor
    right: LazyTensor
    scale: float
    slot: int | None = None
    magnitude: LazyTensor | None = None
    """DoRA: each row is then rescaled to this length."""

    @property
    def operands(self) -> list[LazyTensor]:
        return [self.left, self.right, *([self.magnitude] if self.magnitude else [])]


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    tensor: LazyTensor
    dtype: DType
    shift: int = 0
    """Added to every element: norms may be stored as the scale, or as the scale minus one."""
    updates: tuple[Update, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def computed(self) -> bool:
        return bool(self.shift or self.updates)

    def updates_of(self, box: Box) -> Iterator[Update]:
        """The updates that reach a block, cut down to it."""
        for update in self.updates:
            if update.slot is None or update.slot in box[0]:
                rows, columns = box[-2:]
                yield Update(
                    update.left.take(0, rows),
                    update.right.take(1, columns),
                    update.scale,
                    None if update.slot is None else update.slot - box[0].start,
                    update.magnitude and update.magnitude.take(0, rows),
                )

    def boxes(self, elements: int) -> Iterator[Box]:
        """Blocks of about this many elements, in the order of their bytes."""
        whole_rows = any(update.magnitude for update in self.updates)
        return blocks(self.shape, max(elements, self.shape[-1] if whole_rows else 1))

    def offset(self, box: Box) -> int:
        """How many bytes into the output a box starts."""
        steps = zip(box, row_major(self.shape))
        return self.dtype.size * sum(side.start * stride for side, stride in steps)

    def adjust(self, block: Any, box: Box, fetch: Callable[[LazyTensor], Any]) -> None:
        """Does the arithmetic in place on `block`, the fp32 values of `box`, in numpy or torch."""
        if self.shift:
            block += self.shift
        for update in self.updates_of(box):
            matrix = block if update.slot is None else block[update.slot]
            change = fetch(update.left) @ fetch(update.right)
            change *= update.scale
            matrix += change
            if update.magnitude:
                length = (matrix * matrix).sum(-1) ** 0.5
                matrix *= (fetch(update.magnitude) / length)[:, None]


@dataclass(frozen=True, kw_only=True)
class Part:
    """The tensors of one folder, and the config that describes them."""

    outputs: list[Output]
    config: dict[str, Any]


@dataclass(kw_only=True)
class Plan:
    head: HeadKind
    model: Part | None = None
    adapter: Part | None = None
    adapters: int = 0
    """How many matrices the source has LoRA adapters for."""
    notes: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """Ways in which the output holds less than the source's weights."""
    tied_copy: Replica | None = None
    """A head that was left out as tied; it should equal the embedding."""

    @property
    def outputs(self) -> list[Output]:
        return [output for part in (self.model, self.adapter) if part for output in part.outputs]
