"""A running model's plan: made once by all ranks, and kept for as long as the model lives."""

import json
import warnings
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from unshard.arch import UnshardError
from unshard.arch.megatron.settings import TIED
from unshard.converters.build_model import build_model, gather_sources, in_output_form
from unshard.converters.configs.compare_with_run import compare_with_run
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents
from unshard.converters.gc_pause import gc_paused
from unshard.converters.hf_model import HfModel
from unshard.converters.live import modules
from unshard.converters.live.describe_ranks import Local, Place, share, survey
from unshard.converters.live.exchange import view
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.schedule import Bucket
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.lora import LoraSettings
from unshard.converters.request import Request
from unshard.converters.tensors.lazy import Piece, Tensors, unread

_MOST_PLANS = 8
_NOT_IN_KEY = "config", "lora_settings", "side_files", "example"


@dataclass
class Prepared:
    """What lasts from one call to the next."""

    request: Request
    parameters: Contents
    """The running model's own tensors, with their shards joined."""
    hf: HfModel
    replica_groups: ReplicaGroups
    fingerprint: int
    schedules: dict[Hashable, list[Bucket]] = field(default_factory=dict)


_prepared: WeakKeyDictionary[Any, dict[Hashable, Prepared]] = WeakKeyDictionary()


@dataclass(frozen=True)
class LiveModel:
    group: TorchGroup
    local: Local
    prepared: Prepared

    @property
    def hf(self) -> HfModel:
        return self.prepared.hf

    @property
    def device(self) -> torch.device:
        return self.local.device or self.group.device

    def views(self, piece: Piece) -> list[torch.Tensor]:
        """Wherever this rank holds the piece."""
        numbers = self.prepared.replica_groups.on(self.group.rank, piece)
        return [view(self.local.tensors[number], piece) for number in numbers]

    def agree_on(self, choices: object) -> None:
        """Ranks that were asked for different things would wait for messages that never come."""
        least, greatest = self.group.bounds(zlib.crc32(repr(choices).encode()))
        if least != greatest:
            raise UnshardError(
                "the ranks were given different arguments, paths or configs. Give all the same."
            )


@gc_paused()
def open_model(
    models: Any,
    make_request: Callable[[], Request],
    read_example: Callable[[], Tensors] = dict,
) -> LiveModel:
    """Collective. The functions run where their errors reach every rank."""
    group = TorchGroup()
    with group.sync_errors():
        request = make_request()
        local = Local.of(models, request.lora)
        fields = modules.run_fields(local.chunks[0])
        config = json.dumps([request.config, fields], sort_keys=True)
        options = tuple(v for k, v in vars(request).items() if k not in _NOT_IN_KEY)
        key = local.description, local.place, config, options
        known = _prepared.setdefault(local.chunks[0], {})
        modules.check_param_gather(models)
    modules.finish_param_gather(models)
    least, greatest = group.bounds(known[key].fingerprint if key in known else -1)
    if least == greatest != -1:
        return LiveModel(group, local, known[key])
    ranks = share(group, local)
    with group.sync_errors():
        prepared = prepare(ranks, fields, replace(request, example=read_example()))
    model = LiveModel(group, local, prepared)
    model.agree_on(prepared.fingerprint)
    if len(known) >= _MOST_PLANS:
        known.clear()
    known[key] = prepared
    say(group, [] if request.any_head else prepared.hf.findings.remarks)
    return model


def say(group: TorchGroup, notes: list[str]) -> None:
    """Warns on rank 0, where a filter may turn the warning into an error for all."""
    with group.sync_errors():
        for note in notes if group.rank == 0 else ():
            warnings.warn(note, stacklevel=2)


def prepare(
    ranks: Sequence[tuple[Place, bytes]], fields: dict[str, Any], request: Request
) -> Prepared:
    assert request.spec is not None
    found, findings = survey(ranks, fields), Findings(allow_mismatch=True, allow_lossy=True)
    compare_with_run(request.spec, request.config, found.catalogue.settings, findings, but=TIED)
    refuse_moved_rows(findings)
    lora = LoraSettings(alphas=found.alphas, base_name=request.lora_settings.base_name)
    request = replace(request, lora_settings=lora)
    parameters = gather_sources(found.catalogue, None, request, findings)
    hf = in_output_form(build_model(parameters, request, unread, findings), request)
    refuse_moved_rows(findings)
    tensors = [(name, t.shape, t.dtype.name, len(t.pieces)) for name, t in hf.all_tensors.items()]
    config = json.dumps(_without_dtypes(hf.config), sort_keys=True)
    texts = sorted({zlib.crc32(text) for text in {text for _, text in ranks}})
    fingerprint = zlib.crc32(repr((tensors, config, texts, hf.origin.producers)).encode())
    return Prepared(request, parameters, hf, ReplicaGroups(found.groups, hf.replicas), fingerprint)


def refuse_moved_rows(findings: Findings) -> None:
    """Refuse the problems, and the mismatches that would put rows in the wrong place."""
    wrong = (mismatch.text for mismatch in findings.mismatches if mismatch.moves_rows)
    findings.problems += (f"{text}. Give this model's config and weights." for text in wrong)
    findings.refuse()


def _without_dtypes(config: Any) -> Any:
    """Building a tower writes its dtype into the caller's config, but only on the first stage."""
    if not isinstance(config, Mapping):
        return config
    return {k: _without_dtypes(v) for k, v in config.items() if not str(k).endswith("dtype")}
