"""The list of a checkpoint's tensors, without their data, which every format produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from unshard.arch import Scope, Spec, UnshardError
from unshard.arch.language import linking
from unshard.arch.megatron.modules import first_expert
from unshard.arch.names import transformers
from unshard.arch.names.rewrites import renamed
from unshard.converters.configs.hf_config import class_of, language_config
from unshard.converters.files.dcp import Dcp
from unshard.converters.findings import Problems
from unshard.converters.tensors.lazy import LazyTensor, Shape

MOST_TENSORS = 500_000


class Replica(NamedTuple):
    """A second copy of the tensor `name`, or of a shard of it, which should equal the first."""

    name: str
    kept: LazyTensor
    copy: LazyTensor
    inferred: bool = False
    """Whether only the shapes say that this is a copy, and not another shard."""
    statistic: bool = False
    """Whether each rank keeps its own value, so that copies may differ in a healthy run."""


@dataclass(frozen=True, kw_only=True)
class ModelChunk:
    """One Megatron rank's shards of one virtual stage, with its own layer and expert numbers."""

    tensors: dict[str, LazyTensor]
    tp: int = 0
    pp: int = 0
    vpp: int = 0
    ep: int = 0
    etp: int | None = None
    """Files are named by TP rank, so only a live model knows this."""

    @property
    def stage(self) -> tuple[int, int]:
        return self.vpp, self.pp


@dataclass(kw_only=True)
class Catalogue:
    """A checkpoint's tensors, under HF's names or under megatron-core's with global numbers."""

    naming: Literal["megatron", "hf"]
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    parallel_sizes: dict[str, int] = field(default_factory=dict)
    """The parallel sizes of the run, as far as the files show them."""
    replicas: list[Replica] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    """Damage that stops a conversion but not the listing."""
    others: list[str] = field(default_factory=list)
    """Stored weights that are not the model's, such as an EMA copy. They need `--allow-lossy`."""
    mismatches: list[str] = field(default_factory=list)
    """Clauses that say why the tensors may not be the whole model. They need `--allow-mismatch`."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user, about things that cannot make the model wrong."""
    chunks: list[ModelChunk] = field(default_factory=list)
    """Each rank's shards, in place of `tensors`, where only a spec can say how they join."""
    adapters: "Catalogue | None" = None
    """Adapters that were saved beside the checkpoint, in another format."""
    pp_may_be_ep: bool = False
    """Whether the files' names leave open if the chunks' `pp` counts PP ranks or EP ranks."""
    keyed: bool = False
    """Whether the names are `torch_dist`'s keys, which hold the sections of a tensor apart."""
    frozen: set[str] = field(default_factory=set)
    """Tensors that the save names, but left out because they were not trained."""
    trained: set[str] | None = None
    """The tensors that the optimizer updated, if the save lists them."""
    beside: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """The tensors of each file that lies beside an adapter, by the file's name."""
    only_trained: bool = False
    """Whether the save is proven to hold all trained tensors, and may have left out the rest."""
    excludes_frozen: bool = False
    """Whether the trainer was told to leave out the frozen tensors."""
    doubt: str = ""
    """Why a tensor that the save lacks may be in a lost file, and so must not come from a base."""
    in_rank_order: bool = False
    """Whether the TP ranks' rows follow each other, even in a tensor that has several sections."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The run's own settings. This field and those after it are not for a format to fill."""
    producer: str | None = None
    """The library that built the Megatron model, if the run's files say."""
    exported: bool = False
    """Whether a library wrote the tensors for others to load, and did not just dump its memory."""
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """The `quantization_config` that the tensors came with."""
    dequantised: list[str] = field(default_factory=list)
    """A sentence that says how quantised tensors were decoded, if any were."""

    def add(self, name: str, tensor: LazyTensor) -> None:
        """Add a tensor. A second tensor of the same name is taken as a copy, which must agree."""
        if len(self.tensors) >= MOST_TENSORS:
            raise UnshardError(f"the checkpoint holds over {MOST_TENSORS:,} tensors, the limit.")
        kept = self.tensors.setdefault(name, tensor)
        if kept is not tensor and kept != tensor:
            self.replicas.append(Replica(name, kept, tensor, inferred=True))

    def add_from_dcp(self, dcp: Dcp, names: Mapping[str, str]) -> None:
        """Add tensors of a distributed checkpoint. `names` maps each key to the tensor's name."""
        tensors, copies = dcp.tensors(names, self.problems)
        for key, tensor in tensors.items():
            self.add(names[key], tensor)
        self.replicas += (Replica(names[key], a, b, inferred=True) for key, a, b in copies)

    @property
    def names(self) -> set[str]:
        """The names of all tensors, whole or in chunks."""
        return set(self.tensors).union(*(chunk.tensors for chunk in self.chunks))


class Hints:
    """What the config implies, for formats that do not record how their tensors were cut."""

    def __init__(self, spec: Spec | None, config: Mapping[str, Any]) -> None:
        self._spec, self.config, self.has_spec = spec, config, spec is not None

    @cached_property
    def scope(self) -> Scope:
        return self._spec.scope(self.config) if self._spec else Scope(self.config, {})

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        links = linking.sample(self._spec, self.config) if self._spec else []
        return {link.megatron: link.megatron_shape for link in links}

    def shape(self, name: str) -> Shape:
        """Return a Megatron tensor's whole shape, or `()` if the spec has no such tensor."""
        return self._shapes.get(first_expert(name), ())

    def size(self, field: str) -> int:
        """Return a size that the language model's config states, or 0."""
        levels = language_config(self.config, self._spec), self.config
        found = (level.get(field) for level in levels)
        return next((size for size in found if type(size) is int), 0)

    @cached_property
    def embeddings(self) -> list[str]:
        """How the name of the class's embedding begins, in memory and on the Hub, if known."""
        name = self._spec.hf_class() if self._spec else class_of(dict(self.config))
        facts = transformers.facts(name, self.config.get("model_type"))
        if not (facts and facts.embedding):
            return []
        rewrites = transformers.rewrites(name, self.config)
        names = facts.embedding, renamed(facts.embedding, rewrites.renames if rewrites else ())
        return [name.removesuffix("weight") for name in dict.fromkeys(names)]
