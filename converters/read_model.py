"""Reading a save's files as a Hugging Face model."""

import logging
from dataclasses import replace

from unshard.arch.megatron.settings import TIED
from unshard.converters.build_model import (
    build_model,
    gather_sources,
    in_output_form,
    request_to_copy_quantised,
)
from unshard.converters.configs.compare_with_run import compare_with_run
from unshard.converters.configs.hf_config import read_config
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents, is_quantised
from unshard.converters.gc_pause import gc_paused
from unshard.converters.hf_model import HfModel
from unshard.converters.quant.dequantise import decoded, quantization_of
from unshard.converters.request import Request
from unshard.converters.runs.folder_names import LORA_SETTINGS
from unshard.converters.runs.save import Save
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Version, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Equal, unread

log = logging.getLogger(__name__)


def read_model(save: Save, request: Request, equal: Equal, findings: Findings) -> HfModel:
    """List a save's tensors, build its model, and compare the config with the run's settings.

    If no model can be built, everything that was found is raised. Otherwise mismatches and drops
    stay in `findings`, for the caller to refuse.
    """
    saves = [save, request.base] if request.base else [save]
    model = None
    with gc_paused(), findings.problems.collecting():
        # The versions are taken before anything is read, so that any later change shows.
        listed = versions({path for each in saves for path in _files_around(each)})
        catalogue = _catalogue(save, request, findings)
        base = _catalogue(request.base, request, findings) if request.base else None
        if findings.problems:  # The save will be refused, and its values may not be readable.
            equal = unread
        model = _model_of(catalogue, base, request, equal, findings)
        _require_recorded_adapters(model, save)
        model = _with_origin(_with_files(model, save, request), saves, request, listed)
    with findings.problems.collecting():
        _compare_with_runs(model, saves, request, findings)
    if findings.problems:
        findings.refuse()
    assert model is not None
    return model


def _files_around(save: Save) -> list[StoragePath]:
    folder = save.checkpoint.path
    return [*save.checkpoint.files(), *(folder / name for name in names_in(folder))]


def _catalogue(save: Save, request: Request, findings: Findings) -> Catalogue:
    """List a save's tensors, with what the files around them say about the run."""
    catalogue = save.read(Hints(request.spec, request.config))
    findings.problems += catalogue.problems
    catalogue.others = [name for name in catalogue.others if name not in request.side_files]
    for text in catalogue.mismatches:
        findings.mismatch(text)
    # Only a save's own config can say how the save is quantised, unless it has no config.
    config = read_config(save.config_folder)[1] if save.config_folder else request.config
    catalogue.quantization = quantization_of(config, save.config_folder)
    log.debug(
        "%s is in the %s format, with the parallel sizes %s.",
        save.checkpoint.path,
        save.checkpoint.format,
        catalogue.parallel_sizes,
    )
    return catalogue


def _model_of(
    catalogue: Catalogue, base: Catalogue | None, request: Request, equal: Equal, findings: Findings
) -> HfModel:
    """Take a save's catalogue through the three steps of `build_model.py`."""
    request.lora_settings.refuse_other_methods()
    if copying := request_to_copy_quantised(catalogue, request, findings):
        request = copying
    else:
        catalogue = decoded(catalogue, request)
    contents = gather_sources(catalogue, base, request, findings)
    model = build_model(contents, request, equal, findings)
    _note_unused_base(model, contents)
    return in_output_form(model, request)


def _require_recorded_adapters(model: HfModel, save: Save) -> None:
    """Refuse a LoRA run's save whose adapters are absent, since it would give the base model."""
    recorded = (path for path, _ in save.lora_records if path.name == LORA_SETTINGS)
    if not (model.origin.adapted or save.checkpoint.exported) and (path := next(recorded, None)):
        model.findings.mismatch(
            f"{path} shows a LoRA run, but the save holds no adapters, so it seems unfinished or "
            "copied only in part, and the model would be the untrained base"
        )


def _note_unused_base(model: HfModel, contents: Contents) -> None:
    if not contents.base or model.origin.adapted:
        return
    supplied = contents.base.hf_tensors.items()
    if not any(model.tensors.get(name) is tensor for name, tensor in supplied):
        model.findings.notes.append(
            "The checkpoint holds no adapters and is whole, so it takes no weights from --base."
        )


def _with_files(model: HfModel, save: Save, request: Request) -> HfModel:
    """Give a model its side files. A quantiser's files go only with the codes that it wrote."""
    files, folder = dict(request.side_files), save.config_folder
    if folder and request.quantize == "keep" and is_quantised(model.tensors):
        files |= {name: folder / name for name in names_in(folder) if name in hf_files.QUANTISERS}
    return replace(model, side_files=files)


def _with_origin(
    model: HfModel, saves: list[Save], request: Request, listed: dict[StoragePath, Version]
) -> HfModel:
    save, read = saves[0], model.files_read()
    folders = [part.path for each in saves for part in (each.checkpoint, each.adapters) if part]
    origin = replace(
        model.origin,
        format=save.checkpoint.format,
        path=save.checkpoint.path,
        iteration=save.iteration,
        architecture=request.spec.name if request.spec else None,
        config_folder=request.config_folder,
        config_derived=request.config_derived,
        inputs=tuple(dict.fromkeys([*folders, *read, *save.checkpoint.files()])),
        versions=listed | versions({path for path in read if path not in listed}),
    )
    return replace(model, origin=origin)


def _compare_with_runs(
    model: HfModel | None, saves: list[Save], request: Request, findings: Findings
) -> None:
    """Compare the config with the settings of the run, and of the base's run."""
    if request.spec is None:
        return
    config = request.config
    if model and "vocab_size" in model.config:
        config = config | {"vocab_size": model.config["vocab_size"]}
    # A critic's config keeps the tying of the language model that the critic was made from.
    exempt = TIED if model and model.head != "lm" else ""
    for save in saves:
        compare_with_run(request.spec, config, save.settings, findings, but=exempt)
