"""One offline conversion: a source and a request, read, planned and checked."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.settings import TIED
from unshard.converters.build_model import make_plan
from unshard.converters.checks.copies import check_copies
from unshard.converters.configs.compare_with_run import compare_with_run
from unshard.converters.findings import Findings, Strictness
from unshard.converters.gather.gatherer import Stored
from unshard.converters.gc_pause import gc_paused
from unshard.converters.group import Group
from unshard.converters.plan import Plan
from unshard.converters.reading.workers import Progress
from unshard.converters.request import Equal, Request, unread
from unshard.converters.runs.save import Save
from unshard.converters.sources.catalogue import Hints
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Version, path_of, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import blobs_of
from unshard.converters.tensors.lazy import Blob
from unshard.converters.tensors.packed_pieces import files_of
from unshard.converters.writers.executor import write_missing
from unshard.converters.writers.folder import Folder, check_shared, staging
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.resume import PlanDigest


@dataclass(kw_only=True)
class Job:
    source: Save
    base: Save | None
    request: Request
    strictness: Strictness = "strict"
    derived: bool = False
    """The config was derived from the run's arguments."""
    config_folder: StoragePath | None = None
    side_files: dict[str, StoragePath] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    stored: list[Stored] = field(default_factory=list)
    """The checkpoint's tensors, then its base's, as far as they could be read."""
    plan: Plan | None = None
    _versions: dict[StoragePath, Version] = field(default_factory=dict)

    def prepare(self, equal: Equal) -> None:
        """Whatever would stop the conversion is among the findings' problems afterwards."""
        findings = self.findings
        with gc_paused(), findings.problems.noted():
            for source in self._sources:
                self.stored.append(self._read(source))
            own, base = self.stored[0], next(iter(self.stored[1:]), None)
            self.plan = make_plan(
                own, base, self.request, unread if findings.problems else equal, findings
            )
            self._note_versions(self._files_read())
        with findings.problems.noted():
            self._compare_with_run()
        findings.settle(self.strictness)

    def check_copies(self, workers: int | None, thorough: bool = False) -> Plan:
        """Compares what should be copies; if `thorough`, every byte of it."""
        check_copies(self.checked().replicas, workers, self.findings, whole=thorough)
        self.findings.settle(self.strictness)
        return self.checked()

    def checked(self) -> Plan:
        self.findings.problems.refuse()
        assert self.plan is not None
        return self.plan

    @property
    def _sources(self) -> list[Save]:
        return [source for source in (self.source, self.base) if source]

    def _read(self, source: Save) -> Stored:
        folder = source.checkpoint.path
        self._note_versions((*source.checkpoint.files(), *(folder / n for n in names_in(folder))))
        catalogue = source.read(Hints(self.request.spec, self.request.config))
        self.findings.problems += catalogue.problems
        return Stored(catalogue, source.settings, source.producer, source.checkpoint.exported)

    def _compare_with_run(self) -> None:
        spec, config = self.request.spec, self.request.config
        if self.plan and self.plan.model:
            config = config | {k: v for k, v in self.plan.model.config.items() if k == "vocab_size"}
        # A critic's config keeps the tying of the language model that it came from.
        critic = self.plan is not None and self.plan.source.head != "lm"
        for source in self._sources if spec else ():
            assert spec is not None
            compare_with_run(
                spec, config, source.settings, self.findings, but=TIED if critic else ""
            )

    def _note_versions(self, paths: Iterable[StoragePath]) -> None:
        self._versions |= versions({path for path in paths if path not in self._versions})

    def _files_read(self) -> list[StoragePath]:
        tensors = (tensor for _, tensor in self.plan.tensors) if self.plan else ()
        return [path_of(path) for path in sorted(files_of(tensors))]

    def require_unchanged(self) -> None:
        """A trainer may save over a checkpoint, and the output would then mix two saves."""
        now = versions(paths := self._files_read())
        if changed := [path for path in paths if now.get(path) != self._versions.get(path)]:
            raise UnshardError(
                f"{listing(changed, 2)} changed while it was read, so nothing is written or "
                "deleted. Wait for whatever is saving there, and run again."
            )

    def blobs(self) -> set[Blob]:
        """The byte ranges that the plan reads."""
        return blobs_of(tensor for _, tensor in self.plan.tensors) if self.plan else set()

    def inputs(self) -> tuple[StoragePath, ...]:
        """The files and folders that writing must not touch."""
        folders = [c.path for s in self._sources for c in (s.checkpoint, s.adapters) if c]
        return tuple(
            dict.fromkeys([*folders, *self._files_read(), *self.source.checkpoint.files()])
        )

    def write(
        self,
        folder: Folder,
        destination: Destination,
        group: Group,
        workers: int | None,
        progress: Progress | None,
    ) -> None:
        if len(set(group.gather((folder.fingerprint, destination.name)))) > 1:
            raise UnshardError(
                "the ranks see different checkpoints, options or destinations. Give all the same."
            )
        owners = folder.owners(group.size)
        own = [shard for shard, owner in zip(folder.shards, owners) if owner == group.rank]
        with staging(folder, destination, group) as stage:
            with group.sync_errors_slow():
                check_shared(stage.folder)
                digests = PlanDigest(versions(self._files_read(), strict=True))
                kept = write_missing(stage, own, digests, destination, workers, progress)
                self.require_unchanged()
            if kept := sum(group.gather(kept)):
                note = f"{kept} of {len(folder.shards)} files were kept from an earlier run."
                if self.request.quantize not in ("keep", "none"):
                    note += " Their error of quantising is not measured again."
                self.findings.notes.append(note)
