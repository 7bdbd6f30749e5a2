"""Open a running model for one call: find its plan, and make sure of the values behind the plan."""

import json
import logging
import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from unshard.arch.errors import listing
from unshard.converters.findings import Findings
from unshard.converters.hf_model import HfModel
from unshard.converters.live import megatron_ranks, modules, transformers_ranks
from unshard.converters.live.local import Local, Share, gather_shares
from unshard.converters.live.param_gather import check_param_gather, finish_param_gather
from unshard.converters.live.plan import Copy, Plan, make_plan
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.live.torch_tensors import view
from unshard.converters.options import LoraMode
from unshard.converters.request import Request
from unshard.converters.tensors.lazy import Piece

log = logging.getLogger(__name__)
Resolve = Callable[[Local], tuple[Request, Findings]]
"""Turns the user's arguments into a request, and fresh findings. It may read files."""
_MOST_PLANS = 8
_plans: WeakKeyDictionary[Any, dict[Hashable, Plan]] = WeakKeyDictionary()
"""The plans of each model, which are kept for as long as the model lives."""


class Use(Enum):
    """What a model is opened for."""

    SAVE = auto()
    """To write its tensors together with a config."""
    STREAM = auto()
    """To hand its tensors to a reader that has the config which the user gave."""
    LIST = auto()
    """To tell what a stream would hold. The parameters may be offloaded."""
    CHECK = auto()
    """To learn early whether it can be saved. No value is read."""
    LOAD = auto()


@dataclass(frozen=True)
class LiveModel:
    """A running model, as one rank sees it during one call."""

    group: TorchGroup
    local: Local
    plan: Plan
    copies_differ: bool = False
    """Whether some copies are unequal, so that only the first of each may be read."""

    @property
    def hf(self) -> HfModel:
        return self.plan.hf

    @property
    def device(self) -> torch.device:
        return self.local.device or self.group.device

    @property
    def sources(self) -> ReplicaGroups:
        """The ranks that each piece may be read from."""
        groups = self.plan.replica_groups
        return groups.first_copies() if self.copies_differ else groups

    def views(self, piece: Piece) -> list[torch.Tensor]:
        """Return every place where this rank holds a piece, to write into."""
        numbers = self.plan.replica_groups.numbers_on(self.group.rank, piece)
        return [view(self.local.tensors[number], piece) for number in numbers]


def open_model(
    models: Any,
    group: TorchGroup,
    use: Use,
    *,
    lora: LoraMode,
    optimizer: Any,
    key: Hashable,
    resolve: Resolve,
) -> LiveModel:
    """Return a model that is ready for its use, or raise the same refusal on every rank.

    `key` stands for all that `resolve` depends on. A plan is made only if its key is new.
    """
    with group.sync_errors():
        chunks = modules.unwrap(models)
        kind = megatron_ranks if modules.is_megatron(chunks) else transformers_ranks
        local: Local = kind.local_share(chunks, lora)
        if use not in (Use.LIST, Use.CHECK):
            local.require_present(writing=use is Use.LOAD)
            check_param_gather(models, optimizer)
        settings = json.dumps([local.fields, local.adapter_fields], sort_keys=True)
        key = key, use is Use.LOAD, tuple(group.global_ranks), local.description, settings
        known = _plans.setdefault(chunks[0], {})
        plan = known.get((key, local.place))
    replan = partial(_new_plan, group, local, resolve, use is Use.LOAD)
    least, greatest = group.bounds(plan.fingerprint if plan else -1)
    if plan is None or least != greatest:
        plan = replan(frozenset())

    reads = use in (Use.SAVE, Use.STREAM)
    if use is Use.LIST and plan.questions.labels:
        reads = bool(group.bounds(local.is_present)[0])
        with group.sync_errors():
            check_param_gather(models, optimizer)
    if reads or use is Use.LOAD:
        finish_param_gather(models, optimizer, loading=use is Use.LOAD)
    findings, differ = Findings(allow_mismatch=plan.hf.findings.allow_mismatch), False
    if reads and use is not Use.LIST:
        differ = _compare_copies(plan, group, local, findings)
    if reads:
        plan = _with_true_answers(plan, group, local, replan)
    if len(known) >= _MOST_PLANS:
        known.clear()
    known[key, local.place] = plan

    if use in (Use.STREAM, Use.LIST):
        findings.mismatches += plan.corrections
    with group.sync_errors():
        findings.refuse()
        if not plan.announced and use not in (Use.LOAD, Use.CHECK):
            plan.announced = True
            warn(group, plan.hf.findings.remarks)
        warn(group, findings.remarks)
    return LiveModel(group, local, plan, differ)


def warn(group: TorchGroup, notes: Iterable[str]) -> None:
    """Warn on the first rank. Call it inside `sync_errors`, since a filter may make it raise."""
    if group.rank == 0:
        for note in notes:
            warnings.warn(note, stacklevel=2)


def _new_plan(
    group: TorchGroup, local: Local, resolve: Resolve, loading: bool, unequal: frozenset[Hashable]
) -> Plan:
    def planned(shares: list[Share]) -> Plan:
        request, findings = resolve(local)
        if local.is_megatron:
            found = megatron_ranks.survey(shares, local.fields)
        else:
            found = transformers_ranks.survey(shares)
        return make_plan(found, request, findings, group.rank, unequal, loading)

    log.debug("Planning a %s model.", "Megatron" if local.is_megatron else "transformers")
    plan = group.run_slow(partial(planned, gather_shares(group, local)))
    group.require_same(plan.fingerprint)
    return plan


def _compare_copies(plan: Plan, group: TorchGroup, local: Local, findings: Findings) -> bool:
    """Refuse copies that differ, unless the user allows them. Return whether any differ."""
    unequal = [copy for copy in plan.copies.unequal(group, local) if isinstance(copy, Copy)]
    weights = [copy for copy in unequal if not copy.is_statistic]
    if shards := dict.fromkeys(copy.name for copy in weights if copy.inferred):
        findings.problems.append(
            f"ranks hold different values for {listing(shards, 4)}, which by their shapes are "
            "copies of each other. Check that the config is this model's."
        )
    elif weights:
        findings.mismatch(
            f"the ranks' copies of {listing(dict.fromkeys(copy.name for copy in weights), 4)} "
            "differ, so they drifted apart in training, or an overlapped parameter gather is "
            "pending and needs the wrapped model or optimizer= (going on uses the first copy)"
        )
    findings.refuse()
    return bool(unequal)


def _with_true_answers(
    plan: Plan, group: TorchGroup, local: Local, replan: Callable[[frozenset[Hashable]], Plan]
) -> Plan:
    """Plan again until every equality that the plan rests on is true of the present values."""
    answers: frozenset[Hashable] = frozenset()
    while (unequal := frozenset(plan.questions.unequal(group, local))) != plan.unequal:
        answers |= unequal
        plan = replan(answers)
    return plan
