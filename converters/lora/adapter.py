"""One LoRA adapter on one Hugging Face matrix, whichever trainer made it."""

from dataclasses import dataclass

from unshard.arch import UnshardError
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """The factors whose scaled product, `b @ a`, is added to the Hugging Face tensor `name`."""

    name: str
    module: str
    """PEFT's name for the adapted module, or for the adapted stack of experts."""
    a: LazyTensor
    b: LazyTensor
    alpha: float = 0
    """The run's alpha times `joined`. `find` looks it up."""
    joined: int = 1
    """How many adapters lie side by side in this one. Rank and alpha both grow by this factor."""
    slot: int | None = None
    """The index of the matrix, if the tensor is a stack of experts."""
    transposed: bool = False
    """Whether the matrix is stored as `[in, out]`."""
    embedding: bool = False
    magnitude: LazyTensor | None = None
    """DoRA's length for each row."""

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> Shape:
        """The shape of the update."""
        shape = self.b.shape[0], *self.a.shape[1:]
        return shape[::-1] if self.transposed else shape


def pair(factors: Tensors, a: str, b: str) -> tuple[LazyTensor, LazyTensor]:
    """Return the factors under the keys `a` and `b`, and refuse a pair that does not multiply."""
    if a not in factors or b not in factors:
        raise UnshardError(f"it lacks lora_{b if a in factors else a}. The save is incomplete.")
    down, up = factors[a], factors[b]
    # On a convolution, A has the layer's kernel and B has a kernel of one element.
    fits = len(down.shape) > 1 and up.shape[1:] == (down.shape[0], *[1] * (len(down.shape) - 2))
    if not fits or not down.pieces or not (down.dtype.castable and up.dtype.castable):
        raise UnshardError(
            f"its factors, {up.dtype} {list(up.shape)} and {down.dtype} {list(down.shape)}, "
            "do not multiply. A rank's file may be missing."
        )
    return down, up
