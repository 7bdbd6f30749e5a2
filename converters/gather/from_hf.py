"""An HF model as Megatron's tensors: the same links, followed backwards."""

from collections.abc import Mapping

from unshard.arch import Link
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.converters.configs.hf_config import Config
from unshard.converters.findings import Findings
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.tensors.computed import Shift
from unshard.converters.tensors.dtypes import FLOAT32
from unshard.converters.tensors.lazy import Equal, LazyTensor, Tensors, main_dtype


def megatron_tensors(
    tensors: Tensors, config: Config, link_table: LinkTable, equal: Equal, findings: Findings
) -> Tensors:
    """Return a Hugging Face model's tensors as Megatron's, and record those that have no place."""
    spec = link_table.spec
    misfits = [_misfit(name, links[0], tensors) for name, links in link_table.by_hf.items()]
    findings.problems += list(filter(None, misfits))[:8]
    findings.problems.refuse()
    # Megatron's MTP layers use the model's own embedding and head.
    copies, roles = linking.mtp_copies(spec, config), spec.role_names(config)
    for name, role in copies.items():
        original = tensors.get(roles[role]) or tensors[roles["embedding"]]
        if (
            name in tensors
            and tensors[name] != original
            and equal(tensors[name], original) is False
        ):
            findings.drop(f"{name} is left out, though it is not a plain copy.")
    placed = {*link_table.by_hf, *copies, roles.get("lm_head")}
    stored = (name for name, tensor in tensors.items() if any(p.store for p in tensor.pieces))
    if unused := [name for name in stored if name not in placed]:
        findings.leave_out(f"The model has no place for the source's {listing(unused, 4)}.")
    return link_table.to_megatron(tensors, main_dtype(tensors) or FLOAT32)


def _misfit(name: str, link: Link, tensors: Mapping[str, LazyTensor]) -> str | None:
    found = tensors.get(name)
    if found is None or link.padded or found.shape == link.hf_shape:
        return None
    return (
        f"the model's {name} is {list(link.hf_shape)}, but the source has it as "
        f"{list(found.shape)}. Check the path."
    )


def shifted_norms(tensors: Mapping[str, LazyTensor]) -> list[Shift]:
    stores = (tensor.pieces[0].store for tensor in tensors.values() if tensor.pieces)
    return [store for store in stores if isinstance(store, Shift) and store.source.pieces[0].store]
