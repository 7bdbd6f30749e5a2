"""compressed-tensors' symmetric INT4 in groups, as Kimi-K2-Thinking is published."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors
from unshard.converters.quant.nibbles import Grid, GroupScales, Packed, Unpacked, require_width
from unshard.converters.quant.operations import grid
from unshard.converters.quant.scheme import Scheme, matches, require_shape
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, Tensors, zeros

_GRID = Grid(tuple(map(float, range(-8, 8))))
_FORMAT = "pack-quantized"
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
_INT32, _INT64 = DTYPES["int32"], DTYPES["int64"]


@dataclass(frozen=True)
class Int4(Scheme):
    title: ClassVar[str] = "INT4"
    methods: ClassVar[tuple[str, ...]] = ("compressed-tensors",)
    lists: ClassVar[tuple[str, ...]] = ("ignore",)

    def __post_init__(self) -> None:
        if not self.stated:
            return
        if self.stated.get("format") != _FORMAT:
            raise UnshardError(f"compressed-tensors' {self.stated.get('format')}")
        groups = self.stated.get("config_groups")
        if not isinstance(groups, dict) or [type(g) for g in groups.values()] != [dict]:
            raise UnshardError("compressed-tensors with other than one config group")
        weights = self._group.get("weights")
        weights = {"symmetric": True, **weights} if isinstance(weights, dict) else {}
        odd = [f"{k} {weights.get(k)}" for k, usual in _WEIGHTS.items() if weights.get(k) != usual]
        if type(size := weights.get("group_size")) is not int or size <= 0 or size % 8:
            odd.append(f"group_size {size}")
        if weights.get("actorder") in (True, "group", "dynamic"):
            odd.append("reordered columns")
        odd += (k for k in ("input_activations", "output_activations") if self._group.get(k))
        odd += (k for k in ("transform_config", "kv_cache_scheme") if self.stated.get(k))
        if odd:
            raise UnshardError(f"compressed-tensors with {' and '.join(odd)}")

    @property
    def _group(self) -> Mapping[str, Any]:
        return dict(next(iter((self.stated or self.fields())["config_groups"].values())))

    @property
    def block(self) -> Shape:
        return 1, self._group["weights"]["group_size"]

    def fields(self) -> dict[str, Any]:
        weights = {**_WEIGHTS, "group_size": 32, "dynamic": False}
        return {
            "quant_method": "compressed-tensors",
            "format": _FORMAT,
            "quantization_status": "compressed",
            "config_groups": {
                "group_0": {"format": _FORMAT, "targets": ["Linear"], "weights": weights}
            },
        }

    def leaves(self, module: str) -> bool:
        targets = map(str, self._group.get("targets") or ())
        return super().leaves(module) or not any(
            target == "Linear" or matches(target, module) for target in targets
        )

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name in (n.removesuffix("_packed") for n in stored if n.endswith(".weight_packed")):
            yield name, (f"{name}_packed", f"{name}_scale", f"{name}_shape")

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        codes, scales, _ = parts
        rows, words = (*codes.shape, 0, 0)[:2]
        # Whole groups leave no padding in a row, so the stored shape has nothing to add.
        require_shape("codes", codes, (rows, words - words % (self.block[1] // 8)), ["int32"])
        wanted = grid((rows, 8 * words), self.block)
        require_shape("scales", scales, wanted, ["bfloat16", "float16", "float32"])
        return _Values(name, codes, scales, self.block, _GRID).tensor(scales.dtype)

    def encode(self, name: str, tensor: LazyTensor, errors: RoundingErrors) -> Tensors:
        require_width(name, tensor.shape, self.block[1], self.title)
        return {
            f"{name}_packed": _Codes(name, tensor, self.block, _GRID, errors).tensor(_INT32),
            f"{name}_scale": _Scales(name, tensor, self.block).tensor(tensor.dtype),
            f"{name}_shape": _Numbers(name, zeros((2,), _INT64), tensor.shape).tensor(_INT64),
        }


@dataclass(frozen=True, eq=False)
class _Values(Unpacked):
    per_element: ClassVar[int] = 8


@dataclass(frozen=True, eq=False)
class _Scales(GroupScales):
    def narrowed(self, math: Math, values: Block) -> Block:
        """compressed-tensors computes in the weight's own dtype."""
        return math.floats(math.rounded(values, self.source.dtype, self.name), self.source.dtype)

    def scales(self, math: Math, peaks: Block) -> Block:
        scales = self.narrowed(math, peaks / math.xp.full_like(peaks, 7.5))
        scales[scales == 0] = 1
        return scales


@dataclass(frozen=True, eq=False)
class _Codes(Packed, _Scales):
    @property
    def span(self) -> Shape:
        return 1, 8

    def codes(self, math: Math, scaled: Block) -> Block:
        steps = self.narrowed(math, scaled).round().clip(-8, 7)
        return math.xp.asarray(steps + 8, dtype=math.xp.uint8)


@dataclass(frozen=True, eq=False)
class _Numbers(Computed):
    """Constants, in place of the zeros of `source`."""

    numbers: Shape

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        for place, index in enumerate(box[0]):
            blocks[0][place] = self.numbers[index]
        return blocks[0]
