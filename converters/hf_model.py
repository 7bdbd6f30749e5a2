"""The seam of the engine: a lazy Hugging Face model, whatever checkpoint it came from.

`build_model` makes one. Everything that casts, quantises, writes, compares or streams a model
starts from it, and needs to know nothing about shards, ranks or formats.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unshard.arch import Link, Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.spec import HeadKind
from unshard.converters.configs.hf_config import Config, class_of
from unshard.converters.findings import Findings
from unshard.converters.gather.hf_names import HfNames
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.sources.catalogue import Replica
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import SideFile
from unshard.converters.storage.paths import Version, path_of, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Tensors
from unshard.converters.tensors.packed_pieces import files_of

BESIDE = f"{hf_files.ADAPTER_FOLDER}/"
"""The prefix that `HfModel.all_tensors` gives the tensors of an adapter beside the model."""


class Share(NamedTuple):
    """One of the checkpoints that a model is the average of."""

    format: str
    iteration: int | None
    weight: float
    """Its weight, before the weights are normalised."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a model came from."""

    format: str = "live"
    path: StoragePath | None = None
    """The checkpoint's folder. A running model has none."""
    iteration: int | None = None
    architecture: str | None = None
    """The name of the family that the checkpoint was read as, if it is a registered one."""
    producers: tuple[str, ...] = ()
    """The producers whose names the checkpoint has. Only a Megatron model has any."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The run's own settings, under megatron-core's names."""
    parallel_sizes: Mapping[str, int] = field(default_factory=dict)
    dtypes: Mapping[str, int] = field(default_factory=dict)
    """How many of the checkpoint's tensors have each type."""
    adapted: int = 0
    """How many matrices the checkpoint has LoRA adapters for."""
    dequantised: tuple[str, ...] = ()
    """A sentence for each source whose quantised tensors were decoded."""
    shares: tuple[Share, ...] = ()
    """The sources of an average. The other fields then describe the last of them."""
    config_folder: StoragePath | None = None
    config_derived: bool = False
    """Whether the config was worked out from the run's settings."""
    inputs: tuple[StoragePath, ...] = ()
    """The files and folders that are read, and that writing must therefore not touch."""
    versions: Mapping[StoragePath, Version] = field(default_factory=dict)
    """The version that each input file had when it was listed."""


@dataclass(frozen=True, kw_only=True)
class HfModel:
    """A model under Hugging Face's names, with its config. No tensor has been read yet."""

    tensors: Tensors
    config: Config
    spec: Spec | None
    """The family. A model of a class that no spec describes has none."""
    head: HeadKind
    roles: Mapping[str, str]
    """The names of the embedding and the heads: `embedding`, `lm_head`, `score`, `score_bias`."""
    names: HfNames
    link_table: LinkTable | None = None
    is_adapter: bool = False
    """Whether `tensors` and `config` are those of a PEFT adapter, not of a whole model."""
    adapter: "HfModel | None" = None
    """A PEFT adapter that goes beside the model, and that has not been folded into it."""
    value_head: Tensors = field(default_factory=dict)
    """The value head of a policy that also has a language head, under TRL's names."""
    replicas: tuple[Replica, ...] = ()
    """The stored tensors that are taken for copies of those in use."""
    side_files: Mapping[str, SideFile] = field(default_factory=dict)
    """The tokenizer, templates and code that go with the model, by their names in its folder."""
    origin: Origin = field(default_factory=Origin)
    findings: Findings = field(default_factory=Findings)

    @property
    def hf_class(self) -> str | None:
        """The class that loads the model. An adapter has none."""
        return class_of(self.config) or None

    @property
    def all_tensors(self) -> Tensors:
        """The model's tensors, with those of its value head and of an adapter beside it."""
        beside = self.adapter.tensors if self.adapter else {}
        return self.tensors | self.value_head | {BESIDE + n: t for n, t in beside.items()}

    @property
    def size(self) -> int:
        """The bytes of all tensors."""
        return sum(tensor.nbytes for tensor in self.all_tensors.values())

    def link(self, name: str) -> Link | None:
        """Return the first of the spec's links that fill a tensor, if the spec has any."""
        links = self.link_table.by_hf.get(name) if self.link_table else None
        return links[0] if links else None

    def files_read(self) -> list[StoragePath]:
        """Return the files that hold the tensors' bytes."""
        return [path_of(path) for path in sorted(files_of(self.all_tensors.values()))]

    def require_unchanged(self) -> None:
        """Refuse if a source file has changed since it was listed.

        A trainer may save over a checkpoint, and the result would then be a mixture of two saves.
        """
        paths = self.files_read()
        now = versions(paths)
        if changed := [path for path in paths if now.get(path) != self.origin.versions.get(path)]:
            raise UnshardError(
                f"{listing(changed, 2)} changed while it was read, so nothing is written or "
                "deleted. Wait for whatever is saving there, and run again."
            )
