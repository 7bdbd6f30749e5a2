"""Decide from a spec's links which matrices may be quantised."""

from unshard.arch.language.links import Link
from unshard.arch.megatron.modules import MTP, MTP_LAYER

_ONE_ROW_A_HEAD = ".beta", ".alpha"
"""The sections of a gated delta net that set its decay, which compounds over a sequence."""


def is_projection(link: Link) -> bool:
    """Return whether a link is of one of a layer's large matrices, which TP cuts over its ranks.

    This leaves out embeddings, heads, norms, biases, convolutions, routers and gates, and the
    matrix that feeds a multi-token-prediction layer.
    """
    if not (link.layer and link.hf and len(link.megatron_shape) == 2):
        return False
    if link.layer.stack.endswith(MTP) and f".{MTP_LAYER}." not in link.megatron:
        return False
    if "embedding" in link.megatron:  # A lookup table within a layer.
        return False
    if link.transposed and link.expert is None:  # A Conv1D, which no loader quantises.
        return False
    return not link.cut or (link.cut.axis is not None and _section(link) not in _ONE_ROW_A_HEAD)


def is_interleaved(link: Link) -> bool:
    """Return whether gate and up columns alternate in a stack of experts, as in GPT-OSS."""
    return link.slot is not None and link.transposed and link.put.step == 2


def _section(link: Link) -> str:
    """Return the key of the section that the link's rows start in, if the sections have keys."""
    assert link.cut is not None
    end = 0
    for key, rows in zip(link.cut.keys, link.cut.sections):
        if link.take[0].start < (end := end + rows):
            return key
    return ""
