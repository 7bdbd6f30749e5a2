"""One offline conversion: a source and a request, read, checked and planned."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.catalogue import Catalogue, Hints
from unshard.converters.checks.copies import check_replicas, differing
from unshard.converters.collector import no_collection
from unshard.converters.plan.plan import Plan
from unshard.converters.plan.planner import make_plan
from unshard.converters.plan.request import Request, Weights
from unshard.converters.plan.run import cut_tokens, disagreements
from unshard.converters.problems import Problems
from unshard.converters.sources.names import EMBEDDING
from unshard.converters.sources.settings import TIED
from unshard.converters.sources.source import Source
from unshard.converters.team import Team
from unshard.converters.tensors import Blob
from unshard.converters.workers import Progress
from unshard.converters.writers.destination import Destination
from unshard.converters.writers.executor import write_shards
from unshard.converters.writers.folder import Folder, check_shared, publishing


@dataclass(kw_only=True)
class Job:
    source: Source
    base: Source | None
    request: Request
    allow_mismatch: bool = False
    derived: bool = False
    """The config was derived from the run's arguments."""
    weights: list[Weights] = field(default_factory=list)
    """The checkpoint's, then its base's, as far as they could be read."""
    plan: Plan | None = None
    problems: Problems = field(default_factory=Problems)
    notes: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    """Where the config or a flag contradicts the run; problems, unless `allow_mismatch`."""
    _checked: bool = False

    def prepare(self) -> None:
        """Reads metadata alone. Whatever would stop the conversion is in `problems` afterwards."""
        with no_collection():
            with self.problems.noted():
                self.weights.append(self._read(self.source))
                self._check_vocabulary(self.weights[0].catalogue)
                if self.base:
                    self.weights.append(self._read(self.base))
                self.plan = self._plan()
            with self.problems.noted():
                self._compare_with_run()

    def _plan(self) -> Plan:
        own, *base = self.weights
        return make_plan(own, base[0] if base else None, self.request)

    def mismatch(self, text: str) -> None:
        self.mismatches.append(text)
        if self.allow_mismatch:
            self.notes.append(f"Going on although {text}.")
        else:
            self.problems.append(f"{text}. Correct it, or go on with --allow-mismatch.")

    def _compare_with_run(self) -> None:
        spec, config = self.request.spec, self.request.config
        # A critic's config keeps the tying of the language model that it came from.
        critic = self.plan is not None and self.plan.head != "lm"
        for source in filter(None, (self.source, self.base)):
            for found in disagreements(spec, config, source.settings) if spec else ():
                if found.customary:
                    self.notes.append(f"The run routed unlike its config: {found.text}.")
                elif not (critic and found.setting == TIED):
                    self.mismatch(found.text)

    def _read(self, source: Source) -> Weights:
        catalogue = source.read(Hints(self.request.spec, self.request.config))
        self.problems += catalogue.problems
        if catalogue.others:
            self.notes.append(f"Left out, as not the model's: {listing(catalogue.others)}.")
        return Weights(catalogue, source.settings)

    def _check_vocabulary(self, catalogue: Catalogue) -> None:
        embedding, config = catalogue.tensors.get(EMBEDDING), self.request.config
        unknown = self.derived and not self.source.settings.get("vocab_size")
        if unknown and embedding and embedding.shape:
            rows = embedding.shape[0]
            self.request = replace(self.request, config=config | {"vocab_size": rows})
            self.notes.append(
                f"The run has no vocab_size, so the vocabulary stays padded to {rows}."
            )
        elif text := cut_tokens(catalogue, config):
            self.mismatch(text)

    def check_data(self, workers: int | None) -> Plan:
        """Compares what should be copies, and returns the final plan."""
        self.problems.refuse()
        assert self.plan is not None
        if self._checked:
            return self.plan
        self._checked = True
        replicas = [replica for found in self.weights for replica in found.catalogue.replicas]
        drifted = check_replicas(replicas, workers)
        if self.plan.tied_copy and differing([self.plan.tied_copy], workers):
            self.request = replace(self.request, untie=True)
            self.plan = self._plan()
        if drifted:
            self.notes.append(
                f"The ranks' copies of {listing(drifted, 4)} have drifted apart; the first is used."
            )
        if left_out := [*drifted, *self.weights[0].catalogue.others]:
            self.plan.losses.append(f"other values of {listing(left_out, 2)} are left out")
        return self.plan

    def blobs(self) -> set[Blob]:
        """The byte ranges that the plan reads."""
        outputs = self.plan.outputs if self.plan else []
        tensors = [output.tensor for output in outputs]
        tensors += (t for output in outputs for update in output.updates for t in update.operands)
        return {p.store for tensor in tensors for p in tensor.pieces if isinstance(p.store, Blob)}

    def inputs(self) -> tuple[Path, ...]:
        """The files and folders that writing must not touch."""
        sources = [source for source in (self.source, self.base) if source]
        folders = [c.path for s in sources for c in (s.checkpoint, s.adapters) if c]
        files = {*(blob.path for blob in self.blobs()), *map(str, self.source.checkpoint.files())}
        return (*folders, *map(Path, sorted(files)))


def write(
    folder: Folder,
    destination: Destination,
    team: Team,
    workers: int | None,
    progress: Progress | None,
) -> None:
    if len(set(team.gather(folder.fingerprint))) > 1:
        raise UnshardError("the ranks see different checkpoints or options. Give all the same.")
    owners = folder.owners(team.size)
    own = [shard for shard, owner in zip(folder.shards, owners) if owner == team.rank]
    with publishing(folder, destination, team) as stage, team.together():
        check_shared(stage)
        write_shards(stage, own, workers=workers, fsync=destination.fsync, progress=progress)
