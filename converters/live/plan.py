"""Plan a running model's export: its `HfModel`, whose pieces lie in the ranks' memory.

Every rank makes the same plan from the same descriptions. A plan holds no tensors, so it can be
kept while the model trains or is offloaded.
"""

import json
import logging
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from unshard.arch.megatron.settings import CONTEXT_LENGTH, EPSILON, ROUTING, TIED
from unshard.arch.names.transformers import STATISTICS
from unshard.converters.build_model import build_model, gather_sources, in_output_form
from unshard.converters.configs.compare_with_run import (
    compare_with_run,
    disagreements,
    following_the_run,
)
from unshard.converters.configs.hf_config import Config, is_tied
from unshard.converters.findings import Findings, Mismatch
from unshard.converters.gather.gatherer import Contents
from unshard.converters.gc_pause import gc_paused
from unshard.converters.hf_model import HfModel
from unshard.converters.live.checksums import Comparisons
from unshard.converters.live.fp8_blocks import with_own_blocks
from unshard.converters.live.local import Survey, read_description
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.passes.tying import COPIES_DIFFER
from unshard.converters.request import Request
from unshard.converters.tensors.computed import Computed
from unshard.converters.tensors.lazy import LazyTensor

log = logging.getLogger(__name__)
Question = tuple[LazyTensor, LazyTensor]
"""Two tensors whose equality decides something, such as whether the head is tied."""


class Copy(NamedTuple):
    """The label of a tensor that several ranks should hold equal copies of."""

    name: str
    inferred: bool = False
    """Whether only the shapes say that these are copies, and not different shards."""

    @property
    def is_statistic(self) -> bool:
        """Whether each rank updates its own copy, so that they differ in a healthy run."""
        return self.name.rpartition(".")[2] in STATISTICS


@dataclass(kw_only=True)
class Plan:
    """What lasts from one call to the next."""

    request: Request
    parameters: Contents
    """The running model's own tensors, with their shards joined."""
    hf: HfModel
    replica_groups: ReplicaGroups
    copies: Comparisons
    questions: Comparisons
    """Labelled with the `Question`s that planning asked."""
    unequal: frozenset[Hashable]
    """The questions that planning answered with no."""
    corrections: list[Mismatch]
    """What `hf.config` corrects. A stream has no config, so its reader would not learn of it."""
    layout: int
    """A number that changes if any tensor changes its name, type, shape or place."""
    fingerprint: int
    """A number that is equal on ranks that made the same plan."""
    announced: bool = False
    """Whether the user has been warned of the plan's notes."""
    schedules: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def has_statistics(self) -> bool:
        """Whether several ranks hold a buffer that each of them updates for itself."""
        return any(isinstance(copy, Copy) and copy.is_statistic for copy in self.copies.labels)


@gc_paused()
def make_plan(
    found: Survey,
    request: Request,
    findings: Findings,
    rank: int,
    unequal: frozenset[Hashable] = frozenset(),
    loading: bool = False,
) -> Plan:
    """Build the model of a survey, or refuse with everything that is wrong.

    No value is read. Tensors are taken to be equal unless their pair is in `unequal`, and the
    caller checks that afterwards. A plan for `loading` keeps every parameter apart instead.
    """
    asked: dict[Question, None] = {}

    def equal(a: LazyTensor, b: LazyTensor) -> bool | None:
        if a == b or loading or (a.shape, a.dtype) != (b.shape, b.dtype):
            return a == b
        stores = [piece.store for piece in (*a.pieces, *b.pieces)]
        if any(isinstance(store, Computed) for store in stores):
            return None
        if None not in stores and not found.trainable.isdisjoint(stores):
            return False  # Equal values would part at the next step.
        asked[a, b] = None
        return (a, b) not in unequal

    given, spec, settings = request.config, request.spec, found.catalogue.settings
    request = replace(request, lora_settings=replace(request.lora_settings, alphas=found.alphas))
    with findings.problems.collecting():
        if spec:
            request = replace(request, config=following_the_run(spec, given, settings, findings))
            compare_with_run(spec, request.config, settings, findings, but=TIED)
        request.lora_settings.refuse_other_methods()
        parameters = gather_sources(found.catalogue, None, request, findings)
        plain = build_model(parameters, request, equal, findings)
        hf = with_own_blocks(in_output_form(plain, request), plain.tensors, found.fp8_blocks)
    if loading:
        # A job may train on a longer context than the config of its weights has. The two copies
        # of a tied weight count as unequal here, and both are about to be replaced.
        harmless = COPIES_DIFFER, *CONTEXT_LENGTH
        findings.mismatches[:] = (m for m in findings.mismatches if m.setting not in harmless)
        findings.dropped.clear()
    findings.refuse()

    replica_groups = ReplicaGroups(found.groups, hf.replicas)
    copies, questions = Comparisons(replica_groups, rank), Comparisons(replica_groups, rank)
    for store, name in found.copied.items():
        copies.add_copies(Copy(name), store)
    for replica in hf.replicas:
        copies.add_pair(Copy(replica.name, replica.inferred), replica.kept, replica.copy)
    for question in asked:
        questions.add_pair(question, *question)
    log.debug(
        "The running model has %d tensors in %d replica groups, and the parallel sizes %s.",
        len(hf.all_tensors),
        len(found.groups),
        hf.origin.parallel_sizes,
    )
    tensors = [(name, t.shape, t.dtype.name, len(t.pieces)) for name, t in hf.all_tensors.items()]
    descriptions = {description for _, description in found.shares}
    entries = sorted({_digest(read_description(each)[0]) for each in descriptions})
    layout = _digest(tensors, entries, found.groups, hf.origin.producers)
    counts = len(copies.labels), len(questions.labels)
    return Plan(
        request=request,
        parameters=parameters,
        hf=hf,
        replica_groups=replica_groups,
        copies=copies,
        questions=questions,
        unequal=unequal.intersection(asked),
        corrections=_corrections(given, hf, _peft_keeps_tying(parameters, request)),
        layout=layout,
        fingerprint=_digest(layout, counts, findings.allow_mismatch, _without_dtypes(hf.config)),
    )


def _peft_keeps_tying(parameters: Contents, request: Request) -> bool:
    """Tell whether the head and the embedding share both their weight and their adapter."""
    embedding = parameters.body.get(parameters.heads.names.get("embedding", ""))
    shared = parameters.heads.tensors.get("lm_head", embedding) == embedding
    return shared and bool(request.lora_settings.fields.get("ensure_weight_tying"))


def _corrections(given: Config, hf: HfModel, peft_keeps_tying: bool) -> list[Mismatch]:
    """Return what a server that was built from the given config would compute wrongly."""
    if hf.is_adapter:
        return []
    found = []
    if hf.spec:
        every = disagreements(hf.spec, given, hf.origin.settings)
        found = [
            mismatch for mismatch in every if mismatch.setting in (*ROUTING, "window_size", EPSILON)
        ]
    if hf.head == "lm" and is_tied(given, hf.spec):
        apart = is_tied(hf.config, hf.spec) is False and not peft_keeps_tying
        if apart or hf.origin.settings.get(TIED) is False:
            text = (
                "the config's tie_word_embeddings is true, but the model's head is not its "
                "embedding, and a server that has this config would ignore the head"
            )
            found.append(Mismatch(text, TIED))
    return found


def _digest(*values: Any) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _without_dtypes(config: Any) -> Any:
    """Leave out a config's dtypes, since building a tower sets them only on the first stage."""
    if not isinstance(config, Mapping):
        return config
    return {k: _without_dtypes(v) for k, v in config.items() if not str(k).endswith("dtype")}
