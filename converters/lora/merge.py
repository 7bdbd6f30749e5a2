"""Fold adapters into the weights that they adapt."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from unshard.arch import UnshardError
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, stack


@dataclass(frozen=True, eq=False)
class Update(Computed):
    """The matrix `source + scale * left @ right`, summed in fp32 and rounded once."""

    left: LazyTensor
    right: LazyTensor
    scale: float
    magnitude: LazyTensor | None = None
    """For DoRA: the length that each row of the sum is rescaled to."""

    exact: ClassVar[bool] = True
    roles: ClassVar[tuple[str, ...]] = "lora_left", "lora_right", "dora_magnitude"

    @property
    def grain(self) -> Shape:
        # DoRA needs whole rows to find their lengths.
        return (1, *self.shape[1:]) if self.magnitude else super().grain

    def inputs(self, box: Box) -> list[LazyTensor]:
        rows, *columns = box
        lengths = [self.magnitude.take(0, rows)] if self.magnitude else []
        return [
            self.source.crop(box),
            self.left.take(0, rows),
            self.right.crop((range(self.right.shape[0]), *columns)),
            *lengths,
        ]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        inputs = filter(None, (self.source, self.left, self.right, self.magnitude))
        matrix, left, right, *lengths = (math.floats(b, t.dtype) for b, t in zip(blocks, inputs))
        change = math.product(left, right.reshape(len(right), -1)).reshape(matrix.shape)
        change *= self.scale
        matrix += change
        for wanted in lengths:
            matrix *= (wanted / (matrix * matrix).sum(-1) ** 0.5)[:, None]
        return math.rounded(matrix, dtype, self.name)


def merged(adapters: Sequence[Adapter], model: HfModel, settings: LoraSettings) -> HfModel:
    """Return the model with the adapters folded into its weights. Nothing is computed yet."""
    by_name = defaultdict(list)
    for adapter in adapters:
        by_name[adapter.name].append(adapter)
    changed = {
        name: updated(name, model.tensors.get(name), own, settings) for name, own in by_name.items()
    }
    return replace(model, tensors={**model.tensors, **changed})


def updated(
    name: str, weight: LazyTensor | None, adapters: Sequence[Adapter], settings: LoraSettings
) -> LazyTensor:
    """Return one tensor with its adapters folded in. A stack of experts has one for each slot."""
    if weight is None:
        raise UnshardError(f"{name} has an adapter but no weight. Check the base.")
    if not weight.dtype.castable:
        raise UnshardError(f"{name} is quantised. Give an unquantised base.")
    stacked = any(adapter.slot is not None for adapter in adapters)
    matrices = weight.unstack() if stacked else [weight]
    for x in adapters:
        if x.transposed and x.magnitude:
            raise UnshardError(
                f"unshard does not merge DoRA into an embedding or a Conv1D ({x.module}). "
                "Write it with `--lora adapter`, and merge that with PEFT."
            )
        left, right = (x.a.transposed(), x.b.transposed()) if x.transposed else (x.b, x.a)
        left = left.permuted((0, 1))  # Without a convolution's kernel, which has one element.
        scale, slot = settings.scale(x.alpha, x.rank), x.slot or 0
        matrices[slot] = Update(name, matrices[slot], left, right, scale, x.magnitude).tensor(
            weight.dtype
        )
    return stack(matrices) if stacked else matrices[0]
