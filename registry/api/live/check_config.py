"""Refuse a config that contradicts a model before any training is spent. The manager calls this."""

from typing import Any

from unshard.arch import Spec
from unshard.arch.megatron.settings import TIED
from unshard.converters.configs.compare_with_run import compare_with_run, following_the_run
from unshard.converters.configs.hf_config import normalised
from unshard.converters.findings import Findings
from unshard.converters.live import modules
from unshard.converters.live.hf_objects import config_dict
from unshard.converters.live.live_model import Use
from unshard.converters.live.megatron_ranks import settings_of
from unshard.converters.live.torch_group import job_group
from unshard.registry.api.live.opening import LiveOptions, open_live
from unshard.registry.lookup import find_spec_for, spec_for


def check_config(
    models: Any,
    config: Any,
    *,
    arch: str | Spec | None = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
    exports: bool = False,
) -> None:
    """Raise on every rank if the config contradicts a Megatron model's settings.

    Every rank must call this. No parameter is read, so the model may be offloaded. A model of an
    architecture that is not registered passes, unless `exports` says that `save_hf` will be called
    on it. Then everything is refused that `save_hf` would refuse without reading values.
    """
    if exports:
        options = LiveOptions(arch=arch, allow_mismatch=allow_mismatch, allow_lossy=allow_lossy)
        open_live(models, config, options, Use.CHECK, None, None)
        return

    def compare() -> None:
        fields, chunks = normalised(config_dict(config)), modules.unwrap(models)
        if spec := find_spec_for(fields) if arch is None else spec_for(fields, arch):
            run = settings_of(modules.run_fields(chunks[0]), modules.packages(chunks))
            findings = Findings(allow_mismatch=allow_mismatch)
            fields = following_the_run(spec, fields, run, findings)
            compare_with_run(spec, fields, run, findings, but=TIED)
            findings.refuse()

    job_group(None).run_slow(compare)
