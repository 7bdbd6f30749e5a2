"""Norm weights that one side stores as the scale, and the other as the scale minus one."""

from unshard.arch.errors import listing
from unshard.arch.megatron.settings import ZERO_CENTERED
from unshard.converters.findings import Findings
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.tensors.computed import Shift, shifted
from unshard.converters.tensors.lazy import Equal, Tensors


def with_norm_offsets(tensors: Tensors, link_table: LinkTable) -> Tensors:
    """Add or subtract one in each norm that the Megatron run and Hugging Face store differently."""
    return {
        name: shifted(name, tensor, link_table.shift(link_table.by_hf[name][0]))
        for name, tensor in tensors.items()
    }


def report_conventions(
    tensors: Tensors, link_table: LinkTable, equal: Equal, findings: Findings
) -> None:
    """Tell the user where values were changed or reordered to follow Hugging Face's conventions."""
    if link_table.reorders_rotary:
        findings.notes.append(
            "The run's rotary_interleaved is not HF's, so Q and K rows are put in HF's order."
        )
    stores = {tensor: tensor.pieces[0].store for tensor in tensors.values() if tensor.pieces}
    shifts = {tensor: store for tensor, store in stores.items() if isinstance(store, Shift)}
    if not shifts:
        return
    first, names = next(iter(shifts.values())), listing((s.name for s in shifts.values()), 1)
    centred, plain = "zero-centred", "plain scales"
    ours, theirs = (centred, plain) if first.by > 0 else (plain, centred)
    text = f"The run's norms are {ours} and HF's {theirs}, so {first.by:+g} is added to {names}."
    if link_table.settings.get(ZERO_CENTERED) is None:
        findings.assume(f"{text} The run does not record {ZERO_CENTERED}; that is the family's.")
    else:
        findings.notes.append(text)
    undone = ((shifted(s.name, tensor, -s.by), s.source) for tensor, s in shifts.items())
    if not all(equal(again, stored) for again, stored in undone):
        findings.changed("The zero-centred norms are rounded.")
