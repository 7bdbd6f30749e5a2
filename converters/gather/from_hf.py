"""Turn a Hugging Face model's tensors into Megatron's, by following the same links backwards."""

from collections.abc import Mapping

from unshard.arch import Spec
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.converters.configs.hf_config import Config
from unshard.converters.findings import Findings
from unshard.converters.gather.hf_forms import optional_tensors
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.gather.to_hf import as_linked
from unshard.converters.tensors.computed import Shift, operations
from unshard.converters.tensors.dtypes import FLOAT32
from unshard.converters.tensors.lazy import Equal, LazyTensor, Tensors, main_dtype

_SHOWN = 8


def megatron_tensors(
    tensors: Tensors, spec: Spec, config: Config, link_table: LinkTable, findings: Findings
) -> Tensors:
    """Return a Hugging Face model's tensors as Megatron's, and record those that have no place.

    `spec` is the model's family, and `link_table` has the links of one producer's form of it.
    """
    if any(name not in tensors for name in link_table.by_hf):
        tensors = as_linked(tensors, link_table)
    _check_shapes(tensors, link_table, findings)
    _report_unplaced(tensors, spec, config, link_table, findings)
    return link_table.to_megatron(tensors, main_dtype(tensors) or FLOAT32)


def _check_shapes(tensors: Tensors, link_table: LinkTable, findings: Findings) -> None:
    misfits = [
        f"the model's {name} is {list(links[0].hf_shape)}, but the source has it as "
        f"{list(tensors[name].shape)}. Check the path."
        for name, links in link_table.by_hf.items()
        if name in tensors and not links[0].padded and tensors[name].shape != links[0].hf_shape
    ]
    findings.problems += misfits[:_SHOWN]
    findings.problems.refuse()


def check_mtp_copies(
    tensors: Tensors, spec: Spec, config: Config, equal: Equal, findings: Findings
) -> None:
    """Check that nothing is lost when the MTP layers use the model's own embedding and head."""
    roles = spec.role_names(config)
    for name, role in linking.mtp_copies(spec, config).items():
        copy, original = tensors.get(name), tensors.get(roles[role]) or tensors[roles["embedding"]]
        # A copy that was published quantised, beside a plain original, differs by its rounding.
        rounded = copy and len(list(operations(copy))) > len(list(operations(original)))
        if copy and not rounded and copy != original and equal(copy, original) is False:
            findings.drop(
                f"{name} differs from the model's own {role}, but Megatron has one tensor for both."
            )


def _report_unplaced(
    tensors: Tensors, spec: Spec, config: Config, link_table: LinkTable, findings: Findings
) -> None:
    lm_head = spec.role_names(config).get("lm_head")
    # A tensor with no store is zeros that an earlier step made up, such as a value head's bias.
    unplaced = [
        name
        for name, tensor in tensors.items()
        if name not in link_table.by_hf and name != lm_head
        if any(piece.store for piece in tensor.pieces)
    ]
    if unplaced:
        never_read = optional_tensors(spec, config)
        if lost := [name for name in unplaced if name not in never_read]:
            findings.leave_out(f"The model has no place for the source's {listing(lost, 4)}.")


def shifted_norms(tensors: Mapping[str, LazyTensor]) -> list[Shift]:
    """Return the operation of each stored norm that gains or loses one on the way to Megatron."""
    stores = (tensor.pieces[0].store for tensor in tensors.values() if tensor.pieces)
    return [store for store in stores if isinstance(store, Shift) and store.source.pieces[0].store]
