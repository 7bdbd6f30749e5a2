"""Links, which every rule produces: rows of a Megatron tensor that are rows of an HF tensor."""

from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """How tensor-parallel ranks share a Megatron tensor.

    With two ranks:

        Cut(0)            whole [a0 a1 b0 b1]   ranks [a0 a1] [b0 b1]
        Cut(0, (2, 2))    whole [a0 a1 b0 b1]   ranks [a0 b0] [a1 b1]
        Cut(None)         whole [a0 a1 b0 b1]   ranks [a0 a1 b0 b1] [a0 a1 b0 b1]

    >>> Cut.gated(8).sections
    (8, 8)
    """

    axis: int | None
    """Each rank has a share of this axis. With `None`, each rank has a whole copy."""
    sections: tuple[int, ...] = ()
    """The lengths of runs of rows that are cut separately. A rank holds its share of each in
    turn."""
    keys: tuple[str, ...] = ()
    """For each section, the suffix that a distributed checkpoint adds to the tensor's key."""
    whole_too: bool = False
    """A distributed checkpoint may instead hold all sections under the plain key."""
    grain: int = 1
    """The fewest rows in a share. With more ranks, neighbouring ranks hold the same share."""

    @classmethod
    def gated(cls, width: int) -> "Cut":
        """Return the cut of a gated MLP's first matrix: `width` gate rows, then `width` up rows."""
        return cls(0, (width, width), ("_w", "_v"), whole_too=True)


REPLICATED, COLUMN, ROW = Cut(None), Cut(0), Cut(1)


class Layer(NamedTuple):
    """The place of a Megatron tensor in a stack of layers."""

    stack: str
    number: int
    stacked: bool | None = None
    """Whether `torch_dist` has one key for all layers. With `None`, it does if they are alike."""
    keys: tuple[tuple[str, str], ...] = ()
    """The modules that `torch_dist` stores under unusual keys, each with its key."""

    @property
    def prefix(self) -> str:
        return f"{self.stack}.{self.number}."


class Link(NamedTuple):
    """Rows `take` of one Megatron tensor, joined in order, are rows `put` of one HF tensor.

        Megatron  [q0 q1 k0 v0 q2 q3 k1 v1]    take=(range(0, 2), range(4, 6))
        HF        [q0 q1 q2 q3]                put=range(0, 4)

    A link holds no data and has no direction, so the same links convert both ways. Give the
    fields by keyword.

    >>> Link.whole("decoder.final_layernorm.weight", "model.norm.weight", (64,)).put
    range(0, 64)
    """

    megatron: str
    megatron_shape: Shape
    take: tuple[range, ...]
    hf: str
    hf_shape: Shape
    put: range
    transposed: bool = False
    """Hugging Face stores the matrix as `[in, out]`, so `put` counts its columns."""
    slot: int | None = None
    """The matrix's index, if Hugging Face stacks several matrices on a first axis."""
    part: Literal["", "q", "k", "v", "gate", "up"] = ""
    """The section of a fused layer that the rows are, for adapters that train one section alone."""
    rotary: tuple[int, int] | None = None
    """For rows that are attention heads: the size of a head, and its number of rotary channels."""
    norm_offset: int | None = None
    """For a norm's scale: the number that the Hugging Face model adds to the stored value."""
    role: Literal["", "embedding", "lm_head", "score", "score_bias"] = ""
    """Marks the embedding and the heads, which are padded, tied or replaced."""
    keep_dtype: bool = False
    """The tensor is never cast."""
    expert: int | None = None
    """The number of the routed expert that the rows belong to."""
    loaded_as: tuple[str, int, int] | None = None
    """Where transformers 5 keeps the rows in memory: a fused tensor's name, the index of their
    share, and the number of shares."""
    cut: Cut | None = None
    """How TP ranks share the Megatron tensor. `None` leaves that to Megatron's own modules."""
    columns: tuple[range, ...] = ()
    """Megatron's columns in Hugging Face's order, if the orders differ."""
    repeats: bool = False
    """Megatron keeps these rows equal to the rows that another link puts in the same place."""
    filler: float | None = None
    """For rows that Hugging Face lacks and Megatron never reads: the value to fill them with."""
    layer: Layer | None = None
    put_columns: range | None = None
    """The columns of the HF matrix that the rows fill, if they do not fill all."""
    padded: bool = False
    """The HF tensor has any number of further rows after `put`, which are zeros."""
    trained_apart: bool = False
    """For `repeats`: Megatron uses each copy, so HF cannot hold the model if they differ."""
    model_dtype: bool = False
    """Megatron keeps the tensor in fp32, and HF stores it in the dtype of the embedding."""

    @classmethod
    def whole(cls, megatron: str, hf: str, shape: Shape, **traits: Any) -> "Link":
        """Return a link that maps a whole tensor. `traits` are further fields of the link."""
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
        """Return this link with a prefix on each of its names.

        An HF name that starts with `/` loses the slash and gets no prefix. That is for a tensor
        which Megatron keeps in a layer and Hugging Face keeps outside the layers.
        """
        if self.hf.startswith("/"):
            return self._replace(hf=self.hf[1:]).under(megatron, "", layer)
        if layer is None and self.layer:
            layer = self.layer._replace(stack=megatron + self.layer.stack)
        return self._replace(
            megatron=megatron + self.megatron,
            hf=self.hf and hf + self.hf,
            loaded_as=self.loaded_as and (hf + self.loaded_as[0], *self.loaded_as[1:]),
            layer=layer,
        )
