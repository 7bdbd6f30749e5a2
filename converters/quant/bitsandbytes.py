"""Read the 4-bit and 8-bit weights of bitsandbytes, on which QLoRA trains.

A 4-bit matrix is flattened and cut into blocks, usually of 64 values. Each byte holds two codes,
the first in its upper half. A value is its code's entry in a table, times its block's scale.

    weight                                 the codes, as uint8 or seen as a wider type
    weight.absmax                          each block's scale
    weight.quant_map                       the table of 16 values
    weight.quant_state.bitsandbytes__nf4   JSON, with the matrix's shape, dtype and block size

With double quantisation the scales are 8-bit codes themselves, with their own `nested_absmax`,
`nested_quant_map` and offset. An 8-bit matrix keeps its shape, and `SCB` has each row's scale.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite, lcm, prod
from typing import Any, ClassVar, NamedTuple

from unshard.arch import UnshardError
from unshard.arch.names.adapters import in_bare_model
from unshard.arch.names.tensor_names import class_tensors, pattern_of
from unshard.converters.configs.hf_config import class_of
from unshard.converters.lora.frozen import values_of
from unshard.converters.quant.scheme import Scheme, require_shape
from unshard.converters.storage.inputs import parse_json
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DTYPES, FLOAT16, FLOAT32, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, Tensors, main_dtype

INT8_STEP = 1 / 127
_STATE = ".quant_state.bitsandbytes__"
_PARTS = "absmax", "quant_map", "nested_absmax", "nested_quant_map"
_MOST_STATE_BYTES = 4096
_BLOCK_SIZES = 32, 64, 128, 256, 512, 1024, 2048, 4096


class QuantState(NamedTuple):
    """What bitsandbytes records about one 4-bit matrix."""

    kind: str
    """`nf4` or `fp4`."""
    shape: Shape
    dtype: DType
    block: int
    scales: LazyTensor
    """Each block's scale, in fp32."""
    is_double: bool


@dataclass(frozen=True)
class BitsAndBytes(Scheme):
    """The scheme of `BitsAndBytesConfig`. Its tensors describe themselves, so it reads no field."""

    row_dtype: DType = FLOAT16
    """The dtype to give 8-bit matrices. Nothing records it, so it is that of the plain matrices."""

    title: ClassVar[str] = "bitsandbytes"
    methods: ClassVar[tuple[str, ...]] = ("bitsandbytes",)

    def transformers_reads(self, stored: Tensors) -> bool:
        return True

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for key in stored:
            if _STATE in key:
                name = key.partition(_STATE)[0]
                parts = _PARTS if f"{name}.nested_absmax" in stored else _PARTS[:2]
                yield name, (name, key, *(f"{name}.{part}" for part in parts))
            elif key.endswith(".SCB"):
                module = key.removesuffix(".SCB")
                layout = [each for each in [f"{module}.weight_format"] if each in stored]
                yield f"{module}.weight", (f"{module}.weight", key, *layout)

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        codes, described, *rest = parts
        if codes.dtype.name == "int8" and len(rest) < 2:
            return _decode_rows(name, codes, described, rest, self.row_dtype)
        state = read_state(name, {"quant_state": described, **dict(zip(_PARTS, rest))})
        require_shape("table's values", rest[1], (16,), ["float32"])
        size = -(-prod(state.shape) // (2 * codes.dtype.size))
        if prod(codes.shape) != size:
            raise UnshardError(
                f"it holds {prod(codes.shape):,} elements of codes, but a {list(state.shape)} "
                f"matrix has {size:,}. Convert the run's adapter instead, with --base."
            )
        flat = codes.permuted([0]) if codes.shape == (size, 1) else codes
        matrix = _FourBits(
            name, flat.reshaped((size,)), state.scales, rest[1], state.block, state.shape
        )
        return matrix.tensor(state.dtype)

    def decoded(self, stored: Tensors) -> Tensors:
        plain = {name: t for name, t in stored.items() if len(t.shape) > 1 and ".lora_" not in name}
        made = Scheme.decoded(replace(self, row_dtype=main_dtype(plain) or FLOAT16), stored)
        # transformers transposes a Conv1D's matrix before it quantises the matrix.
        tensors = class_tensors(class_of(self.config), self.config)
        endings = tuple(n.removeprefix(tensors.body) for n in tensors.conv1d) if tensors else ()
        for name, _ in self.groups(stored):
            if pattern_of(in_bare_model(name)).endswith(endings):
                made[name] = made[name].transposed()
        return made


def read_state(name: str, parts: Mapping[str, LazyTensor]) -> QuantState:
    """Read and check the record of a 4-bit matrix. `parts` has its tensors by their last step."""
    text = parts["quant_state"]
    try:
        if text.dtype.name != "uint8" or not 0 < text.nbytes <= _MOST_STATE_BYTES:
            raise ValueError
        fields = parse_json(values_of(text).tobytes())
        shape, block = tuple(fields["shape"]), fields["blocksize"]
        dtype, is_double = DTYPES[fields["dtype"]], "nested_absmax" in parts
        is_shape = bool(shape) and all(type(size) is int and size > 0 for size in shape)
        if not (is_shape and block in _BLOCK_SIZES and dtype.castable):
            raise ValueError
        count = -(-prod(shape) // block)
        require_shape("scales", parts["absmax"], (count,), ["uint8" if is_double else "float32"])
        scales = _nested_scales(name, parts, fields) if is_double else parts["absmax"]
        return QuantState(str(fields["quant_type"]), shape, dtype, block, scales, is_double)
    except UnshardError:
        raise
    except (KeyError, TypeError, ValueError):
        raise UnshardError("its quant_state is damaged. Copy the model again.") from None


def _nested_scales(
    name: str, parts: Mapping[str, LazyTensor], fields: Mapping[str, Any]
) -> LazyTensor:
    codes, block, offset = parts["absmax"], fields["nested_blocksize"], fields["nested_offset"]
    if block not in _BLOCK_SIZES or not isfinite(offset):
        raise ValueError
    scales, table = parts["nested_absmax"], parts["nested_quant_map"]
    require_shape("nested scales", scales, (-(-codes.shape[0] // block),), ["float32"])
    require_shape("nested table's values", table, (256,), ["float32"])
    return _NestedScales(name, codes, scales, table, block, offset).tensor(FLOAT32)


def _decode_rows(
    name: str, codes: LazyTensor, scales: LazyTensor, layout: Sequence[LazyTensor], dtype: DType
) -> LazyTensor:
    if len(codes.shape) != 2 or any(each.nbytes > 8 or values_of(each).any() for each in layout):
        raise UnshardError(
            "its 8-bit codes are tiled for one kind of GPU (weight_format). Load the model with "
            "bitsandbytes and save it again."
        )
    require_shape("scales", scales, codes.shape[:1], ["float32", "float16", "bfloat16"])
    return _EightBits(name, codes, scales).tensor(dtype)


def whole_blocks(shape: Shape, block: int) -> Shape:
    """Return the smallest box of whole rows that also holds whole blocks."""
    row = prod(shape[1:])
    return lcm(row, block) // row, *shape[1:]


def covered(box: Box, shape: Shape, size: int) -> range:
    """Return the runs of `size` elements that a box of whole rows lies in."""
    row = prod(shape[1:])
    return range(box[0].start * row // size, -(-box[0].stop * row // size))


def scale_blocks(values: Block, scales: Block, block: int) -> None:
    """Multiply each block of a vector by its scale, in place. The last block may be short."""
    whole = len(values) // block
    blocks = values[: whole * block].reshape(whole, block)
    blocks *= scales[:whole, None]
    if whole * block < len(values):
        values[whole * block :] *= scales[whole]


@dataclass(frozen=True, eq=False)
class _FourBits(Computed):
    """A matrix, from the vector of its packed codes in `source`."""

    scales: LazyTensor
    table: LazyTensor
    block: int
    plain_shape: Shape

    roles: ClassVar[tuple[str, ...]] = "scales", "table"

    @property
    def shape(self) -> Shape:
        return self.plain_shape

    @property
    def grain(self) -> Shape:
        return whole_blocks(self.shape, self.block)

    def inputs(self, box: Box) -> list[LazyTensor]:
        codes = self.source.take(0, covered(box, self.shape, 2 * self.source.dtype.size))
        return [codes, self.scales.take(0, covered(box, self.shape, self.block)), self.table]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        xp, shape = math.xp, tuple(map(len, box))
        scales, table = (math.floats(block, FLOAT32) for block in blocks[1:])
        # Looking up both halves of a byte at once halves the work.
        halves = xp.broadcast_to(table[:, None], (16, 16)), xp.broadcast_to(table, (16, 16))
        pairs = xp.stack(halves, -1).reshape(256, 2).view(xp.int64).reshape(256)
        codes = xp.asarray(blocks[0].view(xp.uint8), dtype=xp.int64)
        values = pairs[codes].view(xp.float32)[: prod(shape)]
        scale_blocks(values, scales, self.block)
        return math.rounded(values.reshape(shape), dtype, self.name)


@dataclass(frozen=True, eq=False)
class _NestedScales(Computed):
    """The scales of a matrix's blocks, from their 8-bit codes in `source`."""

    scales: LazyTensor
    table: LazyTensor
    block: int
    offset: float

    roles: ClassVar[tuple[str, ...]] = "scales", "table"

    @property
    def grain(self) -> Shape:
        return (self.block,)

    def inputs(self, box: Box) -> list[LazyTensor]:
        scales = self.scales.take(0, covered(box, self.shape, self.block))
        return [self.source.crop(box), scales, self.table]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        scales, table = (math.floats(block, FLOAT32) for block in blocks[1:])
        values = table[math.xp.asarray(blocks[0], dtype=math.xp.int64)]
        scale_blocks(values, scales, self.block)
        values += self.offset
        return math.rounded(values, dtype, self.name)


@dataclass(frozen=True, eq=False)
class _EightBits(Computed):
    """A matrix, from the int8 codes in `source` and each row's largest magnitude."""

    scales: LazyTensor

    roles: ClassVar[tuple[str, ...]] = ("scales",)

    def inputs(self, box: Box) -> list[LazyTensor]:
        return [self.source.crop(box), self.scales.take(0, box[0])]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        values = math.floats(blocks[0], self.source.dtype)
        values *= math.floats(blocks[1], self.scales.dtype)[:, None]
        values *= INT8_STEP
        return math.rounded(values, dtype, self.name)
