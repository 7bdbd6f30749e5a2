"""The formats of the compressed-tensors library, which llm-compressor writes.

         codes                     `weight_scale`          also
INT4     `weight_packed`, int32    a float for each group  `weight_shape`
NVFP4    `weight_packed`, uint8    e4m3 for every 16       `weight_global_scale`, a divisor
MXFP4    `weight_packed`, uint8    an exponent for every 32
MXFP8    `weight`, e4m3            an exponent for every 32
FP8      `weight`, e4m3            a float for each matrix, row or block
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from unshard.arch import Link, UnshardError
from unshard.arch.names import servers
from unshard.converters.quant.decoding import BY_MATRIX, BY_ROW, decoded_matrix, each_matrix
from unshard.converters.quant.elements import FP4, FP8, INT4, Element
from unshard.converters.quant.encoding import Recipe, encoded_matrix, overall_scale, peak_of
from unshard.converters.quant.scheme import (
    Matrix,
    Scheme,
    Stated,
    matches,
    needs_calibration,
    require_published_shape,
    unreadable,
)
from unshard.converters.quant.side_inputs import constant
from unshard.converters.tensors.dtypes import BFLOAT16, DTYPES, E4M3, DType
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors

_UINT8, _INT32, _INT64 = DTYPES["uint8"], DTYPES["int32"], DTYPES["int64"]
_ELEMENTS = {("int", 4): INT4, ("float", 4): FP4, ("float", 8): FP8}
_CODES = {INT4: _INT32, FP4: _UINT8, FP8: E4M3}
_MICRO = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_FORMATS: dict[str, dict[str, Any]] = {
    "pack-quantized": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
    "nvfp4-pack-quantized": {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "torch.float8_e4m3fn",
    },
    "mxfp4-pack-quantized": {"num_bits": 4, **_MICRO},
    "mxfp8-quantized": {"num_bits": 8, **_MICRO},
    "float-quantized": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "naive-quantized": {"num_bits": 8, "type": "float", "strategy": "channel"},
}
"""The usual arguments for the weights of each format."""


def _preset(form: str, activations: dict[str, Any] | None = None) -> Stated:
    group: dict[str, Any] = {"format": form, "targets": ["Linear"]}
    group["weights"] = _FORMATS[form] | {"symmetric": True, "dynamic": False}
    if activations:
        group["input_activations"] = group["weights"] | activations | {"dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


class _Group(NamedTuple):
    """One of the config's groups: some modules, and the form of their weights."""

    targets: list[str]
    element: Element
    block: Shape
    scales: DType | None
    """`None` stands for the weight's own dtype."""
    static: bool
    """Whether activations have scales from calibration."""

    @property
    def title(self) -> str:
        if self.element == INT4:
            return "INT4"
        kind = {_UINT8: "MX", E4M3: "NV", None: ""}[self.scales]
        return f"{kind}FP{self.element.bits}"


def _read_group(group: object, usual_format: object) -> _Group:
    """Return a group of the config, and refuse by name any feature that changes the values."""
    if not isinstance(group, dict) or not isinstance(group.get("weights"), dict):
        raise unreadable(f"compressed-tensors with the config group {group!r}")
    form = str(group.get("format") or usual_format)
    given = {name: value for name, value in group["weights"].items() if value is not None}
    if form not in _FORMATS:
        raise unreadable(f"compressed-tensors' {form}")
    weights = _FORMATS[form] | given
    odd = [f"{n} {weights[n]}" for n in ("num_bits", "type") if weights[n] != _FORMATS[form][n]]
    if not weights.get("symmetric", True):
        odd.append("symmetric False")
    if weights.get("actorder") in (True, "group", "dynamic"):
        odd.append("reordered columns")
    block = _block_of(weights)
    if block is None:
        odd.append(f"the strategy {weights['strategy']} and group_size {weights.get('group_size')}")
    if odd or block is None:
        raise unreadable(f"compressed-tensors' {form} with {' and '.join(odd)}")
    scales = DTYPES.get(str(_FORMATS[form].get("scale_dtype")).removeprefix("torch."))
    activations = (group.get(name) for name in ("input_activations", "output_activations"))
    static = any(isinstance(a, dict) and a.get("dynamic") is not True for a in activations)
    targets = list(map(str, group.get("targets") or ()))
    return _Group(targets, _ELEMENTS[weights["type"], weights["num_bits"]], block, scales, static)


def _block_of(weights: Mapping[str, Any]) -> Shape | None:
    strategy = weights["strategy"]
    if strategy in ("tensor", "channel"):
        return BY_MATRIX if strategy == "tensor" else BY_ROW
    group = [1, weights.get("group_size")]
    sides = weights.get("block_structure") if strategy == "block" else group
    if not isinstance(sides, list) or [type(n) is int and n > 0 for n in sides] != [True, True]:
        return None
    return None if sides[1] % 8 else tuple(sides)


@dataclass(frozen=True)
class CompressedTensors(Scheme):
    """The scheme of a config whose `quant_method` is `compressed-tensors`."""

    title: ClassVar[str] = "compressed-tensors"
    methods: ClassVar[tuple[str, ...]] = "compressed-tensors", "compressed_tensors"
    presets: ClassVar[Mapping[str, Stated]] = {
        "fp8-rows": _preset("float-quantized", {"strategy": "token"}),
        "mxfp8": _preset("mxfp8-quantized", {"strategy": "group"}),
        "nvfp4": _preset("nvfp4-pack-quantized"),
        "int4": _preset("pack-quantized"),
    }
    lists: ClassVar[tuple[str, ...]] = ("ignore",)

    def __post_init__(self) -> None:
        if self.stated.get("transform_config"):
            raise unreadable("compressed-tensors with a transform_config")
        if not self._groups:
            raise unreadable("compressed-tensors with no config group for weights")

    def __str__(self) -> str:
        titles = " and ".join(dict.fromkeys(group.title for group in self._groups))
        return "compressed-tensors' FP8" if titles == "FP8" else titles

    @cached_property
    def _groups(self) -> list[_Group]:
        groups = self.stated.get("config_groups") or {"": {"targets": ["Linear"], "weights": {}}}
        return [
            _read_group(group, self.stated.get("format"))
            for group in (groups.values() if isinstance(groups, dict) else [groups])
            if not isinstance(group, dict) or group.get("weights") is not None
        ]

    # Reading

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for key, tensor in stored.items():
            if key.endswith(".weight_packed"):
                name = key.removesuffix("_packed")
                parts = [key, f"{name}_scale"]
                if tensor.dtype == _INT32:
                    parts.append(f"{name}_shape")
                elif parts[1] in stored and stored[parts[1]].dtype == E4M3:
                    parts.append(f"{name}_global_scale")
                yield name, tuple(parts)
            elif tensor.dtype == E4M3 and len(tensor.shape) > 1 and not key.endswith("_scale"):
                yield key, (key, f"{key}_scale")

    def decoded(self, stored: Tensors) -> Tensors:
        # Servers use the model's own head in an MTP layer, so a stray scale there means nothing.
        plain = super().decoded(stored)
        return {n: t for n, t in plain.items() if not n.endswith(f"{servers.MTP_HEAD}_scale")}

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        codes, scales = parts[:2]
        groups = [group for group in self._groups if _CODES[group.element] == codes.dtype]
        if not groups:
            raise UnshardError(
                f"its codes are {codes.dtype}, which is not the config's {self}. Check that the "
                "config is this model's."
            )
        element = groups[0].element
        # Whole groups leave no padding in a row, so INT4's stored shape has nothing to add.
        overall = parts[2] if element == FP4 and len(parts) > 2 else None
        own_dtype = scales.dtype.size == 2 or element == INT4
        matrix = partial(
            decoded_matrix,
            name,
            element,
            blocks=[group.block for group in groups],
            overall=overall,
            divides=True,
            dtype=scales.dtype if own_dtype and scales.dtype.castable else BFLOAT16,
        )
        return each_matrix(matrix, codes, scales)

    def transformers_reads(self, stored: Tensors) -> bool:
        # It decodes experts wrongly in some formats, and not at all for some families.
        return not any(".experts." in name for name, _ in self.groups(stored))

    # Writing

    def preferred(self, projections: Mapping[str, Link]) -> Collection[str]:
        """Give INT4 only to experts, which are most of such a model, as Kimi's releases do."""
        experts = [name for name, link in projections.items() if link.expert is not None]
        if self._groups[0].element != INT4 or not experts:
            return projections
        if self.config.get("model_type") in servers.FUSE_ANY_SHARED_EXPERT:
            experts += filter(servers.SHARED_EXPERT.search, projections)
        return experts

    def leaves(self, module: str) -> bool:
        return super().leaves(module) or self._group_for(module) is None

    def _group_for(self, module: str) -> _Group | None:
        """Return a module's group. As in the library, a name beats a pattern, and that a class."""
        by_name = (g for g in self._groups if module in g.targets)
        by_pattern = (g for g in self._groups if any(matches(each, module) for each in g.targets))
        by_class = (g for g in self._groups if "Linear" in g.targets)
        return next(chain(by_name, by_pattern, by_class), None)

    def entries_for(self, steps: str) -> list[str]:
        return [rf"re:(.*\.)?{re.escape(steps)}(\..*)?$"]

    def transformers_reads_stacks(self) -> bool:
        # It reads no family's experts in NVFP4 or MXFP8, which are for servers, as `remarks` says.
        kind = self.config.get("model_type")
        return self._micro or kind in (*servers.EXPERTS_APART, *servers.APART_IF_COMPRESSED)

    @property
    def _micro(self) -> bool:
        return any(group.title in ("NVFP4", "MXFP8") for group in self._groups)

    def remarks(self, matrices: Mapping[str, Matrix]) -> Iterable[str]:
        kind = self.config.get("model_type")
        if not any(matrix.is_expert for matrix in matrices.values()):
            return
        if self._micro and kind not in servers.APART_IF_COMPRESSED:
            yield (
                f"Serve this model with vLLM or SGLang: transformers 5.27 misreads experts in "
                f"{self}, whoever wrote them."
            )
        shared = any(map(servers.SHARED_EXPERT.search, matrices))
        if kind in servers.FUSE_ANY_SHARED_EXPERT and not shared:
            yield (
                "The shared experts are plain, as the config asks, so SGLang needs "
                "--disable-shared-experts-fusion."
            )

    def encode(self, matrix: Matrix) -> Tensors:
        name, published = matrix.name, self.published
        group = self._group_for(name.removesuffix(".weight")) or self._groups[0]
        self._require_writable(group)
        old = published.get(f"{name}_scale")
        dtype = old.dtype if old else group.scales or matrix.tensor.dtype
        recipe = Recipe(group.element, group.block, _CODES[group.element], dtype, dtype == _UINT8)
        made, overall = {}, None
        if group.scales == E4M3:
            key = f"{name}_global_scale"
            made[key] = overall = overall_scale(matrix, self._peaks(matrix), published.get(key))
        if group.element == INT4:
            key = f"{name}_shape"
            kind = published[key].dtype if key in published else _INT64
            made[key] = constant(name, matrix.tensor.shape, kind)
        codes, scales = encoded_matrix(matrix, recipe, old, overall)
        require_published_shape(f"{name}_scale", scales, published)
        codes_name = name if group.element == FP8 else f"{name}_packed"
        return {codes_name: codes, f"{name}_scale": scales, **made}

    def _require_writable(self, group: _Group) -> None:
        preset = {"FP8": "fp8-rows", "MXFP4": "nvfp4"}.get(group.title, group.title.lower())
        if group.static:
            raise needs_calibration("static activations", preset)
        if self.stated.get("kv_cache_scheme"):
            raise needs_calibration("a kv_cache_scheme", preset)
        if group.block == BY_MATRIX:
            raise UnshardError(
                f"unshard does not write one scale for a whole matrix. Use --quantize {preset}."
            )

    @cached_property
    def _peak_of(self) -> Tensors:
        return {}

    def _peaks(self, matrix: Matrix) -> list[LazyTensor]:
        """Return the peaks of the matrices that servers join, which must share a global scale."""
        for name in matrix.fused.keys() - self._peak_of.keys():
            self._peak_of[name] = peak_of(name, matrix.fused[name])
        # With its own peak first, each matrix's thread begins on different weights.
        return [self._peak_of[name] for name in dict.fromkeys([matrix.name, *matrix.fused])]
