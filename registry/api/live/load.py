"""`load_hf`: fill a running model from a Hugging Face folder or a checkpoint."""

from typing import TYPE_CHECKING, Any

from unshard.arch import Spec
from unshard.arch.megatron.settings import CONTEXT_LENGTH, ROUTING, TIED
from unshard.converters.configs.compare_with_run import disagreements, following_the_run
from unshard.converters.findings import Findings, Mismatch
from unshard.converters.hf_model import HfModel
from unshard.converters.live.hf_objects import config_disagreements
from unshard.converters.options import ReadOptions
from unshard.converters.read_model import read_model
from unshard.converters.storage.paths import Location, text_of
from unshard.registry.api.live.opening import LiveOptions, open_live
from unshard.registry.api.open import check_values, findings_for, open_save, with_inner_adapter
from unshard.registry.api.resolve import resolve

if TYPE_CHECKING:
    from unshard.converters.live.live_model import LiveModel


def load_hf(
    models: Any,
    config: Any,
    path: Location,
    *,
    arch: str | Spec | None = None,
    producer: str | None = None,
    group: Any = None,
    optimizer: Any = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
) -> None:
    """Fill a running model from a Hugging Face folder, or from any checkpoint that `convert` reads.

    Every rank must call this, and reads its own share. A source that does not fit is refused
    before any parameter changes. LoRA adapters in the model stay as they are.

    Args:
        path: The source, which every rank must be able to read.
        optimizer: Megatron's optimizer, if it exists already. Its fp32 weights are reloaded too.
        allow_mismatch: Go on although `config`, or the source's own, contradicts the model.
        allow_lossy: Go on although the source holds trained weights that would be lost.

    The other arguments are those of `iter_hf_weights`.

    Example:
        load_hf(models, config, "out/step-100", optimizer=optimizer)
    """
    from unshard.converters.live.live_model import Use
    from unshard.converters.live.load import from_files
    from unshard.converters.live.main_params import refresh_main_params

    options = LiveOptions(
        arch=arch,
        producer=producer,
        lora="base",
        allow_mismatch=allow_mismatch,
        allow_lossy=allow_lossy,
    )
    model = open_live(models, config, options, Use.LOAD, group, optimizer)
    from_files(model, model.group.run_slow(lambda: _open_source(path, model, options)))
    refresh_main_params(models, optimizer, model.group)


def _open_source(path: Location, model: "LiveModel", options: LiveOptions) -> HfModel:
    """Do as `open_model` does, except that only the first rank compares whole tensors."""
    from unshard.converters.live.load import keeping_heads, source_config

    reading = ReadOptions(
        arch=model.hf.spec,
        quantize="none",
        allow_mismatch=options.allow_mismatch,
        allow_lossy=options.allow_lossy,
    )
    findings = findings_for(reading)
    save, reading = with_inner_adapter(open_save(path), reading)
    request = resolve(save, reading, findings, fallback_config=source_config(model))
    for found in _disagreements(model, request.config):
        # A job may train on a longer context than its first weights had, or untie their head.
        if found.setting not in (TIED, *CONTEXT_LENGTH):
            findings.mismatch(
                f"{text_of(path)} is another model than the running one: {found.text}"
            )
    source = read_model(save, request, keeping_heads, findings)
    findings.refuse()
    if model.group.rank == 0:
        check_values(source, None)
    return source


def _disagreements(model: "LiveModel", config: dict[str, Any]) -> list[Mismatch]:
    """Return the ways in which a source's config describes another model than the running one."""
    spec, settings = model.hf.spec, model.hf.origin.settings
    if not model.local.is_megatron:
        return list(config_disagreements(model.local.chunks[0], config, spec))
    assert spec is not None
    # The bridge that built the model may route unlike the config, and so unlike its own source.
    routing = [m for m in disagreements(spec, config, settings) if m.setting in ROUTING]
    followed = following_the_run(spec, config, settings, Findings())
    return [
        *disagreements(spec, followed, settings),
        *(mismatch for mismatch in routing if mismatch not in model.plan.corrections),
    ]
