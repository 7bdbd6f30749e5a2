"""Export TransformerEngine's FP8 blocks with their own codes and scales.

Rounding the dequantised values again would choose other scales. The server's weights would then
differ from the trainer's by as much as FP8 differs from bf16.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from unshard.arch.errors import listing
from unshard.converters.configs.hf_config import levels
from unshard.converters.hf_model import HfModel
from unshard.converters.tensors.dtypes import E4M3, FLOAT32
from unshard.converters.tensors.lazy import Held, LazyTensor, Piece, Store, Tensors

BLOCK = 128


class Blocks(NamedTuple):
    """Where a parameter's codes and scales are among a rank's tensors."""

    codes: int
    scales: int
    columns: int
    scale_stride: int
    """The distance between rows of scales, which TransformerEngine pads."""
    powers_of_two: bool


def codes_and_scales(tensor: Any) -> tuple[torch.Tensor, torch.Tensor, bool] | None:
    """Return a parameter's e4m3 codes and scales if it has square blocks, or else `None`.

    The third value says whether the scales are powers of two.
    """
    if not getattr(tensor, "_is_2D_scaled", False) or tensor.ndim != 2:
        return None
    codes, scales, element = tensor._rowwise_data, tensor._rowwise_scale_inv, tensor._fp8_dtype
    if codes is None or "E4M3" not in str(getattr(element, "name", element)).upper():
        return None
    powers = bool(getattr(getattr(tensor, "_quantizer", None), "force_pow_2_scales", False))
    return codes.view(torch.float8_e4m3fn).view(tensor.shape), scales, powers


def with_own_blocks(model: HfModel, plain: Tensors, blocks: Mapping[Store, Blocks]) -> HfModel:
    """Replace each matrix that would be rounded to FP8 again by its parameter's own blocks.

    `plain` has the model's tensors from before they were quantised.
    """
    schemes = (level.get("quantization_config") for level in levels(model.config))
    scheme: Mapping[str, Any] = next(filter(None, schemes), {})
    if not blocks or list(scheme.get("weight_block_size") or ()) != [BLOCK, BLOCK]:
        return model
    needs_powers = scheme.get("scale_fmt") == "ue8m0"
    tensors, rounded = dict(model.tensors), []
    for name, tensor in plain.items():
        codes, scales = tensors.get(name), tensors.get(f"{name}_scale_inv")
        own = [blocks.get(piece.store) for piece in tensor.pieces]
        if not (codes and scales and codes.dtype == E4M3 and any(own)):
            continue
        pairs = [
            _in_blocks(piece, tensor, found)
            for piece, found in zip(tensor.pieces, own)
            if found and (found.powers_of_two or not needs_powers)
        ]
        whole = [pair for pair in pairs if pair]
        grid = (*tensor.shape[:-2], *(-(-size // BLOCK) for size in tensor.shape[-2:]))
        if len(whole) < len(own) or (scales.shape, scales.dtype) != (grid, FLOAT32):
            rounded.append(name)
            continue
        tensors[name] = replace(codes, pieces=tuple(piece for piece, _ in whole))
        tensors[f"{name}_scale_inv"] = replace(scales, pieces=tuple(piece for _, piece in whole))
    if rounded:
        model.findings.notes.append(
            f"The trainer's FP8 blocks do not fit the exported ones in {listing(rounded, 2)}, so "
            "those weights are rounded a second time."
        )
    return replace(model, tensors=tensors)


def _in_blocks(piece: Piece, tensor: LazyTensor, blocks: Blocks) -> tuple[Piece, Piece] | None:
    """Return a piece's codes and its scales, if it is whole blocks of both of the matrices."""
    assert isinstance(piece.store, Held)
    if piece.strides[-2:] != (blocks.columns, 1) or any(size > 1 for size in piece.shape[:-2]):
        return None
    corner = divmod(piece.offset, blocks.columns)
    for side, start, size in zip(piece.box[-2:], corner, tensor.shape[-2:]):
        # Only the last block of the exported matrix may be short. Its scale serves it as it is.
        short = len(side) % BLOCK and side.stop != size
        if side.step != 1 or side.start % BLOCK or start % BLOCK or short:
            return None
    box = (*piece.box[:-2], *(range(s.start // BLOCK, -(-s.stop // BLOCK)) for s in piece.box[-2:]))
    offset = corner[0] // BLOCK * blocks.scale_stride + corner[1] // BLOCK
    strides = (*(0 for _ in piece.box[:-2]), blocks.scale_stride, 1)
    group = piece.store.group
    return (
        piece._replace(store=Held(group, blocks.codes)),
        Piece(box, Held(group, blocks.scales), offset, strides),
    )
