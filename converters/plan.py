"""A plan: for each output tensor, the boxes that fill it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from unshard.converters.configs.hf_config import Config
from unshard.converters.hf_model import Model
from unshard.converters.quant.operations import RoundingErrors
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class Output:
    """The tensors of one folder, and the config that describes them."""

    tensors: Mapping[str, LazyTensor]
    config: Config


@dataclass(frozen=True, kw_only=True)
class Plan:
    source: Model
    """As it was read, with its tying settled."""
    model: Output | None = None
    adapter: Output | None = None
    adapters: int = 0
    """How many matrices the source has LoRA adapters for."""
    replicas: tuple[Replica, ...] = ()
    """What the plan takes for copies of tensors that it uses."""
    reading_notes: tuple[str, ...] = ()
    """How the stored values were changed on their way in, which whoever loads them should know."""
    errors: RoundingErrors = field(default_factory=RoundingErrors)
    """Filled as the quantised tensors are computed."""

    @property
    def tensors(self) -> list[tuple[str, LazyTensor]]:
        outputs = filter(None, (self.model, self.adapter))
        return [item for output in outputs for item in output.tensors.items()]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors)

    @property
    def producers(self) -> tuple[str, ...]:
        """Those whose naming the source has; none unless it is a Megatron model."""
        layout = self.source.own.layout
        return layout.producers if layout else ()
