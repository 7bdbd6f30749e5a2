"""MXFP4 as GPT-OSS is published: stacks of `[in, out]` matrices, stored as `[out, in]`.

X_blocks  uint8 [experts, out, in / 32, 16]   two e2m1 codes in each byte
X_scales  uint8 [experts, out, in / 32]       exponents
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from unshard.arch import Link, UnshardError
from unshard.arch.megatron.precision import is_interleaved
from unshard.converters.quant.decoding import decoded_matrix, each_matrix
from unshard.converters.quant.elements import FP4
from unshard.converters.quant.encoding import Recipe, encoded_stack
from unshard.converters.quant.scheme import Matrix, Scheme, Stated, require_shape
from unshard.converters.tensors.dtypes import DTYPES, E8M0
from unshard.converters.tensors.lazy import LazyTensor, Piece, Tensors

_BYTES, _UINT8 = 16, DTYPES["uint8"]
_RECIPE = Recipe(FP4, (1, 32), _UINT8, _UINT8, powers_of_two=True)


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """The scheme of a config whose `quant_method` is `mxfp4`."""

    title: ClassVar[str] = "MXFP4"
    methods: ClassVar[tuple[str, ...]] = ("mxfp4",)
    presets: ClassVar[Mapping[str, Stated]] = {"mxfp4": {"quant_method": "mxfp4"}}

    def transformers_reads(self, stored: Tensors) -> bool:
        return True

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name in (n.removesuffix("_blocks") for n in stored if n.endswith("_blocks")):
            yield name, (f"{name}_blocks", f"{name}_scales")

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        codes, scales = parts
        if len(codes.shape) != 4:
            raise UnshardError(
                f"its blocks are {list(codes.shape)}, which is no stack of experts. Check that the "
                "config is this model's."
            )
        require_shape("blocks", codes, (*codes.shape[:-1], _BYTES), ["uint8"])
        require_shape("scales", scales, codes.shape[:-1], ["uint8", E8M0.name])

        def expert(codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
            return decoded_matrix(name, FP4, codes, scales, [_RECIPE.block]).transposed()

        return each_matrix(expert, codes, scales, axes=3)

    def preferred(self, projections: Mapping[str, Link]) -> Collection[str]:
        if not any(map(is_interleaved, projections.values())):
            raise UnshardError(
                "loaders take MXFP4 only for interleaved experts, as GPT-OSS has them, and this "
                "model has none. For four bits, use --quantize nvfp4 or int4."
            )
        return [name for name, link in projections.items() if link.expert is not None]

    def leaves(self, module: str) -> bool:
        return not module.endswith("experts") or super().leaves(module)

    def takes_stack(self, name: str) -> bool:
        return True

    def encode(self, matrix: Matrix) -> Tensors:
        name, turned = matrix.name, replace(matrix, tensor=matrix.tensor.permuted((0, 2, 1)))
        codes, scales = encoded_stack(turned, _RECIPE, self.published.get(f"{name}_scales"))
        return {f"{name}_blocks": each_matrix(_in_groups, codes), f"{name}_scales": scales}


def _in_groups(codes: LazyTensor) -> LazyTensor:
    """Return `[rows, bytes]` as `[rows, groups, 16]`."""
    pieces = tuple(
        Piece(
            (rows, range(columns.start // _BYTES, columns.stop // _BYTES), range(_BYTES)),
            store,
            offset,
            (strides[0], _BYTES, 1),
        )
        for (rows, columns), store, offset, strides in codes.pieces
    )
    return LazyTensor((codes.shape[0], codes.shape[1] // _BYTES, _BYTES), codes.dtype, pieces)
