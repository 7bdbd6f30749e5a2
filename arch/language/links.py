"""What every rule comes down to: rows of a Megatron tensor are rows of an HF tensor."""

from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """How tensor-parallel ranks hold a Megatron tensor."""

    axis: int | None
    """Each rank has a share of this axis; with `None`, a copy of the whole."""
    sections: tuple[int, ...] = ()
    """Runs of rows that are cut apart: a rank holds its share of each, one after another."""
    keys: tuple[str, ...] = ()
    """What a distributed checkpoint appends to the tensor's key, for each section."""
    whole_too: bool = False
    """Such a checkpoint may also hold all sections under the plain key."""
    grain: int = 1
    """No share has fewer rows than this. With more ranks, neighbours repeat a share."""

    @classmethod
    def gated(cls, width: int) -> "Cut":
        """Gate rows, then up rows."""
        return cls(0, (width, width), ("_w", "_v"), whole_too=True)


REPLICATED, COLUMN, ROW = Cut(None), Cut(0), Cut(1)


class Layer(NamedTuple):
    """Where in a stack of layers a Megatron tensor is."""

    stack: str
    number: int
    stacked: bool | None = None
    """Whether `torch_dist` has one key for all layers; `None` if it does when they are alike."""
    keys: tuple[tuple[str, str], ...] = ()
    """Its modules that `torch_dist` does not store under their usual keys, each with its key."""

    @property
    def prefix(self) -> str:
        return f"{self.stack}.{self.number}."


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
    """Which share of a fused layer this is, for adapters that train one share alone."""
    rotary: tuple[int, int] | None = None
    """The rows are attention heads of this size, with this many rotary channels each."""
    norm_offset: int | None = None
    """For a norm's scale: what HF's model adds to the stored value."""
    role: Literal["", "embedding", "lm_head", "score", "score_bias"] = ""
    keep_dtype: bool = False
    expert: int | None = None
    loaded_as: tuple[str, int, int] | None = None
    """Where transformers 5 keeps it in memory: a fused tensor, which share of it, of how many."""
    cut: Cut | None = None
    """`None` leaves it to Megatron's own modules, or to what the shards' shapes prove."""
    columns: tuple[range, ...] = ()
    """Megatron's columns in HF's order, if the orders differ."""
    repeats: bool = False
    """Megatron keeps these rows equal to those that another link puts in the same place."""
    filler: float | None = None
    """HF lacks these rows, and Megatron never reads them. They are given this value."""
    layer: Layer | None = None

    @classmethod
    def whole(cls, megatron: str, hf: str, shape: Shape, **traits: Any) -> "Link":
        """The same tensor under two names."""
        rows = range(shape[0] if shape else 0)
        return cls(
            megatron=megatron,
            megatron_shape=shape,
            take=(rows,),
            hf=hf,
            hf_shape=shape[::-1] if traits.get("transposed") else shape,
            put=rows,
            **traits,
        )

    def under(self, megatron: str, hf: str, layer: Layer | None = None) -> "Link":
        """This link with both names prefixed."""
        if layer is None and self.layer:
            layer = self.layer._replace(stack=megatron + self.layer.stack)
        return self._replace(
            megatron=megatron + self.megatron,
            hf=self.hf and hf + self.hf,
            loaded_as=self.loaded_as and (hf + self.loaded_as[0], *self.loaded_as[1:]),
            layer=layer,
        )
