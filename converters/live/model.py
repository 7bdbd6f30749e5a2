"""A running model's plan: made once by all ranks, and kept for as long as the model lives."""

import json
import warnings
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from unshard.arch import UnshardError
from unshard.converters.catalogue import Hints
from unshard.converters.collector import no_collection
from unshard.converters.live import modules
from unshard.converters.live.schedule import Bucket
from unshard.converters.live.survey import Local, Survey, survey
from unshard.converters.live.team import TorchTeam
from unshard.converters.plan.lora_settings import LoraSettings
from unshard.converters.plan.plan import Plan
from unshard.converters.plan.planner import make_plan
from unshard.converters.plan.request import Request
from unshard.converters.plan.run import cut_tokens, disagreements
from unshard.converters.problems import Problems
from unshard.converters.sources.settings import TIED

_MOST_PLANS = 8


@dataclass
class Planned:
    request: Request
    survey: Survey
    plan: Plan
    fingerprint: int
    schedules: dict[Hashable, list[Bucket]] = field(default_factory=dict)


_plans: WeakKeyDictionary[Any, dict[Hashable, Planned]] = WeakKeyDictionary()


@dataclass(frozen=True)
class LiveModel:
    team: TorchTeam
    local: Local
    planned: Planned

    @property
    def device(self) -> torch.device:
        return self.local.device or self.team.device

    def agree_on(self, choices: object) -> None:
        """Ranks that were asked for different things would wait for messages that never come."""
        least, greatest = self.team.bounds(zlib.crc32(repr(choices).encode()))
        if least != greatest:
            raise UnshardError(
                "the ranks were given different arguments or configs. Give all the same."
            )


@no_collection()
def open_model(models: Any, make_request: Callable[[], Request]) -> LiveModel:
    """Collective. `make_request` runs where its errors reach every rank."""
    team = TorchTeam()
    with team.together():
        request = make_request()
        local = Local.of(models, adapters_only=request.lora == "adapter")
        fields = modules.run_fields(local.chunks[0])
        config = json.dumps([request.config, fields], sort_keys=True)
        key = local.description, config, request.spec, request.dtype, request.head, request.lora
        plans = _plans.setdefault(local.chunks[0], {})
    modules.finish_param_gather(models)
    least, greatest = team.bounds(plans[key].fingerprint if key in plans else -1)
    if least == greatest != -1:
        return LiveModel(team, local, plans[key])
    descriptions = team.gather(local.description)
    with team.together():
        planned = _plan(descriptions, fields, request)
    model = LiveModel(team, local, planned)
    model.agree_on(planned.fingerprint)
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = planned
    say(team, planned.plan.notes)
    return model


def say(team: TorchTeam, notes: list[str]) -> None:
    """Warns on rank 0, where a filter may turn the warning into an error for all."""
    with team.together():
        for note in notes if team.rank == 0 else ():
            warnings.warn(note, stacklevel=2)


def _plan(descriptions: list[bytes], fields: dict[str, Any], request: Request) -> Planned:
    assert request.spec is not None
    found = survey(descriptions, fields, Hints(request.spec, request.config))
    run = found.weights.settings
    differences = [d for d in disagreements(request.spec, request.config, run) if d.setting != TIED]
    Problems(f"{d.text}. Give this model's config." for d in differences if d.structural).refuse()
    if text := cut_tokens(found.weights.catalogue, request.config):
        raise UnshardError(f"{text}. Give this model's config.")
    request = replace(
        request, untie=run.get(TIED) is False, lora_settings=LoraSettings(alphas=found.alphas)
    )
    plan = make_plan(found.weights, None, request)
    if request.lora == "adapter" and not plan.adapter:
        raise UnshardError("lora='adapter' was asked for, but the model has no LoRA adapters.")
    plan.notes += [f"The model and its config differ: {found.text}." for found in differences]
    outputs = [(o.name, o.shape, o.dtype.name, o.shift, len(o.updates)) for o in plan.outputs]
    config = json.dumps(plan.model and plan.model.config, sort_keys=True)
    fingerprint = zlib.crc32(repr((outputs, config, descriptions)).encode())
    return Planned(request, found, plan, fingerprint)
