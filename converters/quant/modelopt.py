"""The FP8, MXFP8, NVFP4 and MXFP4 exports of NVIDIA's Model Optimizer, which are only read.

`weight` holds e4m3 codes, or two e2m1 codes in each uint8, and `weight_scale` has their scales.
NVFP4's scales are e4m3 themselves, and are multiplied by `weight_scale_2`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from unshard.converters.quant.decoding import BY_MATRIX, BY_ROW, decoded_matrix, each_matrix
from unshard.converters.quant.elements import FP4, FP8
from unshard.converters.quant.scheme import Scheme, unreadable
from unshard.converters.tensors.dtypes import E4M3
from unshard.converters.tensors.lazy import LazyTensor, Tensors

_READ = re.compile(r"(W4A\d+_)?(NVFP4|MXFP4|MXFP8|FP8)(_FP8|_PB_WO|_PER_CHANNEL_PER_TOKEN)?")
"""The others, such as AWQ and SVDQuant, also transform the layer's inputs."""
_BLOCKS = {FP8: [BY_MATRIX, BY_ROW, (1, 32), (128, 128)], FP4: [(1, 16), (1, 32)]}


@dataclass(frozen=True)
class ModelOpt(Scheme):
    """The scheme of a model that ModelOpt exported."""

    title: ClassVar[str] = "ModelOpt"
    methods: ClassVar[tuple[str, ...]] = (
        "modelopt",
        "modelopt_fp4",
        "modelopt_fp8",
        "modelopt_mixed",
    )

    def __post_init__(self) -> None:
        for algorithm in self._algorithms():
            if not _READ.fullmatch(algorithm):
                raise unreadable(f"ModelOpt's {algorithm}")

    def __str__(self) -> str:
        return f"ModelOpt's {' and '.join(self._algorithms())}"

    def _algorithms(self) -> list[str]:
        inner = self.stated.get("quantization")
        stated = inner if isinstance(inner, dict) else self.stated
        layers = stated.get("quantized_layers")
        each = layers.values() if isinstance(layers, dict) and layers else [stated]
        names = (layer.get("quant_algo") if isinstance(layer, dict) else layer for layer in each)
        return sorted({str(name).upper() for name in names})

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name, tensor in stored.items():
            is_codes = tensor.dtype.name in (E4M3.name, "uint8") and len(tensor.shape) > 1
            if is_codes and not name.endswith(("_scale", "_scale_inv")):
                scales = f"{name}_scale" if name.endswith(".weight") else f"{name}_weight_scale"
                if scales not in stored and f"{name}_scale_inv" in stored:
                    scales = f"{name}_scale_inv"
                two_levels = scales in stored and stored[scales].dtype == E4M3
                yield name, (name, scales, f"{scales}_2") if two_levels else (name, scales)

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        element = FP8 if parts[0].dtype == E4M3 else FP4

        def matrix(codes: LazyTensor, scales: LazyTensor, *overall: LazyTensor) -> LazyTensor:
            factor = overall[0] if overall else None
            return decoded_matrix(name, element, codes, scales, _BLOCKS[element], overall=factor)

        return each_matrix(matrix, *parts)
