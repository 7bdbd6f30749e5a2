"""FP8 as DeepSeek, Qwen, Mistral and MiniMax publish it: codes in `X`, times scales beside `X`.

There is a scale for each block, each row or each matrix. DeepSeek-V4's routed experts may have four
bits instead, with two codes in each int8 and a power of two for every 32 of them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names import servers
from unshard.converters.configs.hf_config import language_config
from unshard.converters.quant.chunks import chunked, from_chunks, in_chunks
from unshard.converters.quant.decoding import BY_MATRIX, BY_ROW, decoded_matrix, each_matrix
from unshard.converters.quant.elements import FLOAT8_ELEMENTS, FP4, FP8
from unshard.converters.quant.encoding import Recipe, encoded_matrix, encoded_stack
from unshard.converters.quant.scheme import (
    Matrix,
    Scheme,
    Stated,
    needs_calibration,
    require_published_shape,
    unreadable,
)
from unshard.converters.tensors.dtypes import DTYPES, E4M3, E8M0, FLOAT32
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors

_INT8, _UINT8 = DTYPES["int8"], DTYPES["uint8"]
_MICRO_BLOCK = 1, 32
_SCALES = "weight_scale_inv", "weight_scale", "scale", "qscale_weight"
"""What publishers call the scales of a module's weight. All are multipliers."""


@dataclass(frozen=True)
class Fp8(Scheme):
    """The scheme of a config whose `quant_method` is `fp8`, or one of its variants."""

    title: ClassVar[str] = "FP8"
    methods: ClassVar[tuple[str, ...]] = "fp8", "mxfp8", "fbgemm_fp8"
    presets: ClassVar[Mapping[str, Stated]] = {
        "fp8": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    }
    lists: ClassVar[tuple[str, ...]] = "modules_to_not_convert", "ignored_layers"

    def __post_init__(self) -> None:
        block = self.stated.get("weight_block_size") or [1, 1]
        sizes = block if isinstance(block, list | tuple) else []
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise unreadable(f"FP8 with the weight_block_size {block!r}")

    @property
    def block(self) -> Shape | None:
        """The rows and columns of a block, if the config has blocks."""
        if self.stated.get("quant_method") == "mxfp8":
            return _MICRO_BLOCK
        return tuple(self.stated.get("weight_block_size") or ()) or None

    # Reading

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name, tensor in stored.items():
            if len(tensor.shape) > 1 and tensor.dtype in (*FLOAT8_ELEMENTS, _INT8):
                yield name, (name, _scales_of(name, stored))

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        if parts[0].dtype == _INT8:
            return each_matrix(partial(decoded_matrix, name, FP4, blocks=[_MICRO_BLOCK]), *parts)
        blocks = [self.block, BY_MATRIX] if self.block else [BY_MATRIX, BY_ROW]
        element = FLOAT8_ELEMENTS[parts[0].dtype]
        return each_matrix(partial(decoded_matrix, name, element, blocks=blocks), *parts)

    def decoded(self, stored: Tensors) -> Tensors:
        rest = dict(stored)
        made: Tensors = {}
        for names in self._chunked(stored):
            scales = [rest.pop(_scales_of(name, stored)) for name in names]
            codes = [rest.pop(name) for name in names]
            pairs = zip(in_chunks(codes, self._chunks), in_chunks(scales, self._chunks))
            made |= dict(zip(names, from_chunks([self.decode(names[0], *p) for p in pairs], codes)))
        return super().decoded(rest) | made

    def transformers_reads(self, stored: Tensors) -> bool:
        def is_usual(codes: LazyTensor, scales: str) -> bool:
            whole_blocks = self.block and not _is_ragged(codes.shape, self.block)
            return bool(whole_blocks and len(codes.shape) == 2 and scales.endswith("_scale_inv"))

        usual = all(is_usual(stored[name], scales) for name, (_, scales) in self.groups(stored))
        return usual and self.stated.get("quant_method") == "fp8" and not self._chunked(stored)

    @property
    def _chunks(self) -> int:
        """How many ranks the attention was cut over, if it was quantised in chunks."""
        heads = language_config(self.config).get("num_key_value_heads")
        return heads if type(heads) is int and 0 < heads <= 256 else 1

    def _chunked(self, stored: Tensors) -> list[list[str]]:
        if not self.block:
            return []
        pairs = {
            name: (stored[name], stored[scales])
            for name, (_, scales) in self.groups(stored)
            if stored[name].dtype == E4M3 and scales in stored and "attn." in name
        }
        return chunked(pairs, self.block, self._chunks)

    # Writing

    def misread(self, shapes: Sequence[Shape]) -> str | None:
        assert self.block is not None
        if any(_is_ragged(shape, self.block) for shape in shapes):
            return (
                f"transformers misreads a last block of fewer than {self.block[0]} rows or "
                "columns. `--quantize fp8-rows` has no blocks"
            )
        rows = [shape[0] for shape in shapes]
        if min(rows) < self.block[0] <= max(rows):
            return f"servers do not join a matrix of fewer than {self.block[0]} rows with others"
        return None

    def takes_stack(self, name: str) -> bool:
        return name.endswith(".weight")  # Servers take the scales of such a stack as a stack.

    def transformers_reads_stacks(self) -> bool:
        return self.config.get("model_type") in servers.EXPERTS_APART

    def remarks(self, matrices: Mapping[str, Matrix]) -> Iterable[str]:
        block = self.block or _MICRO_BLOCK
        if ragged := [n for n, each in matrices.items() if _is_ragged(each.tensor.shape, block)]:
            yield (
                f"The last blocks of {listing(ragged, 1)} are short, as in the published model. "
                "transformers 5.27 cannot dequantise such blocks, in that model or in this one."
            )

    def config_fields(self) -> dict[str, Any]:
        if self.config.get("model_type") not in servers.NEED_EXPERT_DTYPE:
            return {}
        return {servers.EXPERT_DTYPE: "fp4" if self._fp4_experts else "fp8"}

    def encode(self, matrix: Matrix) -> Tensors:
        self._require_writable()
        name, published = matrix.name, self.published
        recipe, scales_name = self._form_of(matrix)
        if names := next((names for names in self._published_chunks if name in names), None):
            codes, scales = self._encode_chunks(matrix, recipe, names)
        else:
            codes, scales = encoded_stack(matrix, recipe, published.get(scales_name))
        require_published_shape(scales_name, scales, published)
        return {name: codes, scales_name: scales}

    def _require_writable(self) -> None:
        if self.stated.get("activation_scheme", "dynamic") != "dynamic":
            raise needs_calibration("static activations", "fp8 or fp8-rows")
        spelling = str(self.stated.get("fmt") or "e4m3").lower()
        if not self.block or "e4m3" not in spelling or spelling.endswith("uz"):
            raise UnshardError(
                "unshard writes this method only in blocks of e4m3. Use --quantize fp8 or fp8-rows."
            )

    def _form_of(self, matrix: Matrix) -> tuple[Recipe, str]:
        """Return how to store a matrix, and the name of its scales."""
        assert self.block is not None
        name, published = matrix.name, self.published
        fp4, scales_name = matrix.is_expert and self._fp4_experts, _scales_of(name, published)
        if scales_name in published:
            fp4, dtype = published[name].dtype == _INT8, published[scales_name].dtype
        elif self._fp4_experts:
            scales_name, dtype = name.removesuffix("weight") + "scale", E8M0
        else:
            dtype = _UINT8 if self.block == _MICRO_BLOCK else FLOAT32
        if fp4:
            return Recipe(FP4, _MICRO_BLOCK, _INT8, dtype, powers_of_two=True), scales_name
        powers = dtype.size == 1 or self.stated.get("scale_fmt") == "ue8m0"
        return Recipe(FP8, self.block, E4M3, dtype, powers), scales_name

    @cached_property
    def _fp4_experts(self) -> bool:
        if self.published:
            return any(tensor.dtype == _INT8 for tensor in self.published.values())
        if self.stated is self.presets["fp8"]:
            return False
        return "fp4" in (each.get(servers.EXPERT_DTYPE) for each in (self.config, self.stated))

    @cached_property
    def _published_chunks(self) -> list[list[str]]:
        return self._chunked(self.published)

    def _encode_chunks(
        self, matrix: Matrix, recipe: Recipe, names: list[str]
    ) -> tuple[LazyTensor, LazyTensor]:
        plain = [matrix.fused[name] for name in names]
        old = [self.published[_scales_of(name, self.published)] for name in names]
        chunks = zip(in_chunks(plain, self._chunks), in_chunks(old, self._chunks))
        made = [encoded_matrix(replace(matrix, tensor=own), recipe, was) for own, was in chunks]
        codes, scales = zip(*made)
        own = names.index(matrix.name)
        return from_chunks(codes, plain)[own], from_chunks(scales, old)[own]


def _scales_of(name: str, stored: Tensors) -> str:
    """Return the name of a matrix's scales, or their usual name if they are absent."""
    usual, module = f"{name}_scale_inv", name.removesuffix("weight")
    if usual in stored:
        return usual
    # The shards of a large embedding table share the one scale of the module above them.
    table = module.removesuffix(".").rpartition(".")[0]
    others = *(module + suffix for suffix in _SCALES), f"{name}_scale", f"{table}.weight_scale"
    return next((other for other in others if other in stored), usual)


def _is_ragged(shape: Shape, block: Shape) -> bool:
    return any(size > step and size % step for size, step in zip(shape[-2:], block))
