"""A whole model under HF's names. Each pass of the planner takes one and returns another."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from unshard.arch import Link, Spec
from unshard.arch.language.spec import HeadKind
from unshard.converters.configs.hf_config import Config
from unshard.converters.gather.gatherer import Contents
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.tensors.lazy import LazyTensor


@dataclass(frozen=True, kw_only=True)
class Model:
    spec: Spec | None
    config: Config
    head: HeadKind
    tensors: Mapping[str, LazyTensor]
    """The checkpoint's own, and its base's for the rest."""
    roles: Mapping[str, str]
    """The names of the embedding and the heads."""
    own: Contents
    link_table: LinkTable | None = None
    from_own: Mapping[str, LazyTensor] = field(default_factory=dict)
    from_base: Mapping[str, LazyTensor] | None = None
    present: frozenset[str] = frozenset()
    """The names that the sources hold, including those of tensors that were found faulty."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """For an unknown class: the checkpoint's names that the base has in another form."""

    @property
    def lacks_base(self) -> bool:
        return self.own.adapter_only and self.from_base is None

    def link(self, name: str) -> Link | None:
        links = self.link_table.by_hf.get(name) if self.link_table else None
        return links[0] if links else None

    def on_hub(self, name: str) -> str:
        """The output's name for what transformers holds under `name`."""
        return self.renamed.get(name) or self.own.hub.on_hub(name)

    def in_memory(self, name: str) -> str:
        """The reverse of `on_hub`."""
        own = (own for own, base in self.renamed.items() if base == name)
        return next(own, None) or self.own.hub.in_memory(name)
