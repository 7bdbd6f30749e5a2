"""What every rule comes down to: rows of a Megatron tensor are rows of an HF tensor."""

from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]


class Link(NamedTuple):
    """Rows `take` of one Megatron tensor, joined in order, are rows `put` of one HF tensor.

    A link holds no data and no direction: the same links convert both ways. Give its fields
    by name.
    """

    megatron: str
    megatron_shape: Shape
    take: tuple[range, ...]
    hf: str
    hf_shape: Shape
    put: range
    transposed: bool = False
    """HF stores the matrix as `[in, out]`, so `put` counts its columns."""
    slot: int | None = None
    """HF stacks matrices on a first axis, and this is the index there."""
    part: Literal["", "q", "k", "v", "gate", "up"] = ""
    """Which share of a fused layer this is. TP ranks hold gate rows, then up rows."""
    rotary: tuple[int, int] | None = None
    """The rows are attention heads of this size, with this many rotary channels each."""
    norm_offset: int | None = None
    """For a norm's scale: what HF's model adds to the stored value."""
    role: Literal["", "embedding", "lm_head", "score", "score_bias"] = ""
    keep_dtype: bool = False
    expert: int | None = None
    loaded_as: tuple[str, int, int] | None = None
    """Where transformers 5 keeps it in memory: a fused tensor, which share of it, of how many."""

    @classmethod
    def whole(cls, megatron: str, hf: str, shape: Shape, **traits: Any) -> "Link":
        """The same tensor under two names."""
        rows = range(shape[0])
        return cls(
            megatron=megatron,
            megatron_shape=shape,
            take=(rows,),
            hf=hf,
            hf_shape=shape,
            put=rows,
            **traits,
        )

    def under(self, megatron: str, hf: str) -> "Link":
        """This link with both names prefixed."""
        fused = self.loaded_as and (hf + self.loaded_as[0], *self.loaded_as[1:])
        return self._replace(megatron=megatron + self.megatron, hf=hf + self.hf, loaded_as=fused)
