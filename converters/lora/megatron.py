"""Split the adapters of a Megatron model along the same rows as the layers that they adapt."""

from collections import defaultdict
from collections.abc import Iterator

from unshard.arch import Link, UnshardError
from unshard.arch.errors import listing
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter, pair
from unshard.converters.tensors.lazy import LazyTensor, Tensors, concat, overlay, rows, zeros


def megatron_adapters(module: str, factors: Tensors, model: HfModel) -> Iterator[Adapter]:
    """Yield an adapter for each Hugging Face matrix that a Megatron module's factors change.

    The B of a fused layer's adapter has the rows of the layer's weight, so it follows the same
    links. Megatron-Bridge's canonical adapters have one pair of factors for each part instead.
    """
    assert model.link_table is not None
    link_table = model.link_table
    links = link_table.by_megatron.get(f"{module}.weight")
    if any(key.endswith("magnitude") for key in factors):
        raise UnshardError(
            "it is Megatron DoRA, whose row norms depend on the TP size it trained with, so "
            "unshard does not apply it. Merge it with Megatron-Bridge."
        )
    if not links or len(links[0].megatron_shape) < 2 or links[0].role == "embedding":
        raise UnshardError("the spec has no such linear layer, so it would not be applied.")
    if any(link.put_columns for link in links):
        raise UnshardError(
            f"Hugging Face joins {module} with another matrix, so its adapter cannot be converted. "
            "Merge the adapter in the trainer, or leave this module out of its targets."
        )
    if any(link.trained_apart for link in links):
        model.findings.drop(
            f"The adapter on {module} trains rows apart that Hugging Face's model stores once, so "
            "only the first of each is kept."
        )
    parts = {key.rpartition(".")[0] for key in factors}
    if parts != {""} and not parts <= {link.part for link in links if link.part}:
        raise UnshardError(f"its parts ({listing(sorted(factors))}) are not this layer's.")
    targets: dict[tuple[str, int | None], list[Link]] = defaultdict(list)
    for link in links:
        if link.hf and not link.repeats:
            targets[link.hf, link.slot].append(link)
    for (name, slot), shared in targets.items():
        own = sorted(parts if "" in parts else parts & {link.part for link in shared})
        pairs = [_placed_pair(factors, part, shared, link_table) for part in own]
        if len({a.shape for a, _ in pairs}) > 1:
            raise UnshardError("its parts differ in rank but share one HF matrix.")
        if pairs:
            # Adapters side by side make one adapter whose rank and alpha are their sums.
            yield Adapter(
                name=name,
                module=model.names.in_memory(name).removesuffix(".weight"),
                a=concat([a for a, _ in pairs]),
                b=concat([b for _, b in pairs], 1),
                joined=len(pairs),
                slot=slot,
                transposed=shared[0].transposed,
            )


def _placed_pair(
    factors: Tensors, part: str, links: list[Link], link_table: LinkTable
) -> tuple[LazyTensor, LazyTensor]:
    """Return one adapter's A, and its B in the rows of the HF matrix that `links` fill."""
    prefix = f"{part}." if part else ""
    a, b = pair(factors, f"{prefix}A", f"{prefix}B")
    placed = []
    for link in links:
        if part and link.part != part:
            placed.append(link_table.place(link, zeros((len(link.put), a.shape[0]), b.dtype)))
            continue
        own = [k for k in links if k.part == part]
        wanted = sum(len(k.put) for k in own) if part else link.megatron_shape[0]
        if b.shape[0] != wanted and not (link.role == "lm_head" and b.shape[0] > wanted):
            raise UnshardError(f"its B has {b.shape[0]} rows, but the config implies {wanted}.")
        start = own.index(link) * len(link.put) if part else 0
        taken = (range(start, start + len(link.put)),) if part else link.take
        placed.append(link_table.place(link, rows(b, taken)))
    return rows(a, links[0].columns, axis=1) if links[0].columns else a, overlay(placed)
