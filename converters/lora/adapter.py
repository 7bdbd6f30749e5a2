"""One LoRA adapter on one HF matrix, whoever trained it."""

from collections.abc import Mapping
from dataclasses import dataclass

from unshard.arch import UnshardError
from unshard.converters.tensors.lazy import LazyTensor, Shape

Factors = Mapping[str, LazyTensor]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """`b @ a`, scaled, is added to the HF tensor `name`."""

    name: str
    module: str
    """What PEFT calls it: the module's name in memory, or that of a stack of experts."""
    a: LazyTensor
    b: LazyTensor
    alpha: float = 0
    """The run's alpha times `joined`, once `find` has looked it up."""
    joined: int = 1
    """How many adapters lie side by side in it. Rank and alpha both grow by this factor."""
    slot: int | None = None
    transposed: bool = False
    embedding: bool = False
    magnitude: LazyTensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> Shape:
        return (self.b.shape[0], *self.a.shape[1:])[:: -1 if self.transposed else 1]


def pair(factors: Factors, a: str, b: str) -> tuple[LazyTensor, LazyTensor]:
    """The factors under these two keys, which must multiply."""
    if a not in factors or b not in factors:
        raise UnshardError(f"it lacks lora_{b if a in factors else a}. The save is incomplete.")
    down, up = factors[a], factors[b]
    # On a convolution, A has the layer's kernel and B a kernel of one element.
    fits = len(down.shape) > 1 and up.shape[1:] == (down.shape[0], *[1] * (len(down.shape) - 2))
    if not fits or not down.pieces or not (down.dtype.castable and up.dtype.castable):
        raise UnshardError(
            f"its factors, {up.dtype} {list(up.shape)} and {down.dtype} {list(down.shape)}, "
            "do not multiply. A rank's file may be missing."
        )
    return down, up
