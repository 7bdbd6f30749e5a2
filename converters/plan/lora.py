"""LoRA factors, from PEFT or Megatron-Bridge, as one adapter for each HF matrix."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from unshard.arch import Link, Spec, UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.plan.body import disk_name
from unshard.converters.plan.contents import Contents
from unshard.converters.plan.lora_settings import LoraSettings
from unshard.converters.plan.plan import Update
from unshard.converters.plan.routes import Routes
from unshard.converters.problems import Problems
from unshard.converters.tensors import LazyTensor, Shape, concat, overlay, rows, zeros

Factors = Mapping[str, LazyTensor]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """`b @ a`, scaled, is added to the HF tensor `name`."""

    name: str
    module: str
    """The module's name in memory, which is what PEFT goes by."""
    a: LazyTensor
    b: LazyTensor
    alpha: float
    slot: int | None = None
    transposed: bool = False
    embedding: bool = False
    magnitude: LazyTensor | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> Shape:
        return (self.b.shape[0], self.a.shape[1])[:: -1 if self.transposed else 1]

    def update(self, settings: LoraSettings) -> Update:
        scale = settings.scale(self.alpha, self.rank)
        if self.transposed:
            return Update(self.a.transposed(), self.b.transposed(), scale, self.slot)
        return Update(self.b, self.a, scale, self.slot, self.magnitude)


def find_adapters(
    contents: Contents,
    spec: Spec | None,
    routes: Routes | None,
    shapes: Mapping[str, Shape],
    settings: LoraSettings,
) -> list[Adapter]:
    """Every factor is used, or this refuses. `shapes` are those of the HF tensors, if known."""
    problems = Problems()
    adapters: list[Adapter] = []
    # One unknown alpha is one problem, not one for each module.
    alpha_problems = Problems()
    for module, factors in contents.factors.items():
        with problems.noted(f"the adapter on {module}"):
            if contents.megatron:
                assert routes is not None
                adapters += _bridge(module, factors, routes)
            else:
                name = f"{module}.weight"
                adapters.append(_peft(module, disk_name(name, spec) if spec else name, factors))
    adapters = _oriented(adapters, shapes, settings) if not contents.megatron else adapters
    for index, adapter in enumerate(adapters):
        with alpha_problems.noted():
            alpha = adapter.alpha * settings.alpha(adapter.module, adapter.a)
            adapters[index] = replace(adapter, alpha=alpha)
        wanted = shapes.get(adapter.name, ())[adapter.slot is not None :]
        if shapes and wanted != adapter.shape:
            has = f"is {list(wanted)}" if wanted else "is not a tensor of this model"
            problems.append(
                f"the adapter on {adapter.module} makes a {list(adapter.shape)} update, but "
                f"{adapter.name} {has}. Check that the base and the config are the run's."
            )
        if adapter.magnitude and adapter.transposed:
            problems.append(
                f"DoRA on {adapter.module}, which is stored transposed, is unsupported."
            )
    Problems([*problems[:8], *alpha_problems]).refuse()
    return adapters


def _pair(factors: Factors, a: str, b: str) -> tuple[LazyTensor, LazyTensor]:
    if a not in factors or b not in factors:
        raise UnshardError(f"it lacks {b if a in factors else a}. The save is incomplete.")
    down, up = factors[a], factors[b]
    fits = len(down.shape) == len(up.shape) == 2 and up.shape[1] == down.shape[0]
    if not fits or not down.pieces or not (down.dtype.castable and up.dtype.castable):
        raise UnshardError(
            f"its factors, {up.dtype} {list(up.shape)} and {down.dtype} {list(down.shape)}, "
            "do not multiply. A rank's file may be missing."
        )
    return down, up


def _peft(module: str, name: str, factors: Factors) -> Adapter:
    embedding = "lora_embedding_A" in factors
    keys = [f"lora_embedding_{side}" if embedding else f"lora_{side}" for side in "AB"]
    a, b = _pair(factors, *keys)
    magnitude = factors.get("lora_magnitude_vector")
    if extra := set(factors) - {*keys, "lora_magnitude_vector"}:
        raise UnshardError(f"it also holds {listing(extra)}, which would not be applied.")
    if magnitude and magnitude.shape != b.shape[:1]:
        raise UnshardError(f"its DoRA magnitude is {list(magnitude.shape)}, not one for each row.")
    return Adapter(
        name=name,
        module=module,
        a=a,
        b=b,
        alpha=1,
        transposed=embedding,
        embedding=embedding,
        magnitude=magnitude,
    )


def _oriented(
    adapters: list[Adapter], shapes: Mapping[str, Shape], settings: LoraSettings
) -> list[Adapter]:
    """GPT-2 style layers are stored `[in, out]`; square ones go the way of the others."""

    def fits_turned(adapter: Adapter) -> bool:
        return not adapter.embedding and shapes.get(adapter.name) == adapter.shape[::-1]

    turned = settings.fields.get("fan_in_fan_out") or any(
        fits_turned(adapter) and len(set(adapter.shape)) > 1 for adapter in adapters
    )
    return [replace(a, transposed=True) if turned and fits_turned(a) else a for a in adapters]


def _bridge(module: str, factors: Factors, routes: Routes) -> Iterator[Adapter]:
    """A fused adapter's B has its base's rows, so it follows the base's links."""
    links = routes.by_megatron.get(f"{module}.weight")
    if any(key.endswith("magnitude") for key in factors):
        raise UnshardError(
            "it is Megatron DoRA, whose row norms depend on the TP size it trained with, so "
            "unshard does not apply it. Merge it with Megatron-Bridge."
        )
    if not links or len(links[0].megatron_shape) != 2 or links[0].role == "embedding":
        raise UnshardError("the spec has no such linear layer, so it would not be applied.")
    parts = {key.rpartition(".")[0] for key in factors}
    if parts != {""} and not parts <= {link.part for link in links if link.part}:
        raise UnshardError(f"its parts ({listing(sorted(factors))}) are not this layer's.")
    targets: dict[tuple[str, int | None], list[Link]] = defaultdict(list)
    for link in links:
        targets[link.hf, link.slot].append(link)
    for (name, slot), shared in targets.items():
        own = sorted(parts if "" in parts else parts & {link.part for link in shared})
        pairs = [_bridge_pair(factors, part, shared, routes) for part in own]
        if len({a.shape for a, _ in pairs}) > 1:
            raise UnshardError("its parts differ in rank but share one HF matrix.")
        if pairs:
            # Adapters side by side are one of their summed rank; alpha grows with it.
            yield Adapter(
                name=name,
                module=name.removesuffix(".weight"),
                a=concat([a for a, _ in pairs]),
                b=concat([b for _, b in pairs], 1),
                alpha=len(pairs),
                slot=slot,
                transposed=shared[0].transposed,
            )


def _bridge_pair(
    factors: Factors, part: str, links: list[Link], routes: Routes
) -> tuple[LazyTensor, LazyTensor]:
    """One adapter's A, and its B in the rows of the HF matrix that `links` fill."""
    prefix = f"{part}." if part else ""
    a, b = _pair(factors, f"{prefix}linear_in", f"{prefix}linear_out")
    placed = []
    for link in links:
        if part and link.part != part:
            placed.append(routes.place(link, zeros((len(link.put), a.shape[0]), b.dtype)))
            continue
        wanted = len(link.put) if part else link.megatron_shape[0]
        if b.shape[0] != wanted and not (link.role == "lm_head" and b.shape[0] > wanted):
            raise UnshardError(f"its B has {b.shape[0]} rows, but the config implies {wanted}.")
        placed.append(routes.place(link, b if part else rows(b, link.take)))
    return a, overlay(placed)
