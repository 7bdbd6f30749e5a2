"""Opening checkpoints again as they were opened for an output, by what its record says."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.configs.hf_config import class_of, head_of_class, read_config
from unshard.converters.hf_model import HfModel
from unshard.converters.options import HeadChoice, LoraMode, ReadOptions, SourceOptions, flags_of
from unshard.converters.runs.folder_names import step_of
from unshard.converters.runs.save import Save
from unshard.converters.sources.hf_folder import PeftFolder
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Location, place
from unshard.converters.storage.protocol import StoragePath
from unshard.registry.api.average import open_average, open_in_run, saves_in
from unshard.registry.api.open import open_model, open_save
from unshard.registry.lookup import find_spec
from unshard.registry.record import Record


def open_as_recorded(
    sources: Sequence[Location], folder: StoragePath, record: Record, given: SourceOptions
) -> HfModel:
    """Open the sources with the options that the output in `folder` was made with.

    What the user gives now wins over the record. Mismatches and drops are let pass, and stay in
    the model's findings for the caller to judge.
    """
    made = record.options
    config = read_config(folder)[1] if (folder / hf_files.CONFIG).exists() else {}
    has_own_config = config and made.get("config") in ("given", "derived")
    unregistered = bool(record.version) and record.architecture is None and not given.arch
    fields: dict[str, Any] = {
        "arch": None if given.arch else find_spec(record.architecture),
        "hf_config": folder if has_own_config else None,
        "head": _head_of(folder, class_of(config)),
    }
    for field, flag in flags_of(ReadOptions):
        value = made.get(field.name)
        is_usable = isinstance(value, int | float) if flag.parse else value is not None
        if flag.recorded and is_usable:
            fields[field.name] = value
    fields |= {name: value for name, value in vars(given).items() if value}
    fields |= {"lora": _lora_mode(folder), "allow_mismatch": True, "allow_lossy": True}
    options, for_servers = ReadOptions(**fields), bool(made.get("allow_mismatch"))
    if record.sources:
        weights = [share.weight for share in record.sources]
        saves = _averaged_saves(sources, record, options.head)
        return open_average(saves, weights, options, folder, for_servers)
    if len(sources) > 1:
        raise UnshardError(
            f"{folder} is not an average. Give only the checkpoint it was made from."
        )
    return open_model(
        open_save(sources[0]),
        options,
        fallback_config=folder,
        use_spec=not unregistered,
        hub_names=not (unregistered and record.version == 1),
        for_servers=for_servers,
    )


def _averaged_saves(
    sources: Sequence[Location], record: Record, head: HeadChoice | None
) -> list[Save]:
    """Open the saves of an average, which are named one by one, or by their run's folder."""
    steps = [share.iteration for share in record.sources]
    if len(sources) == len(steps):
        saves = [open_save(source) for source in sources]
        by_step = {save.iteration: save for save in saves}
        in_any_order = len(by_step) == len(steps) and by_step.keys() == set(steps)
        return [by_step[step] for step in steps] if in_any_order else saves
    if len(sources) == 1 and None not in steps and len(set(steps)) == len(steps):
        run = place(sources[0])
        with suppress(KeyError, UnshardError):
            paths = {step_of(path.name): path for path in saves_in(run)}
            return [open_in_run(paths[step], run, head) for step in steps]
    described = (
        f"{s.format} at step {s.iteration}" if s.iteration else s.format for s in record.sources
    )
    raise UnshardError(
        f"the model is the average of {len(steps)} checkpoints ({listing(described)}). Give "
        "--source once for each, in that order, or once for the run that holds them all."
    )


def _head_of(folder: StoragePath, hf_class: str) -> HeadChoice:
    has_both = (folder / hf_files.VALUE_HEAD).exists()
    return "auto" if has_both else head_of_class(hf_class) or "auto"


def _lora_mode(folder: StoragePath) -> LoraMode | None:
    if PeftFolder.detect(folder, names_in(folder)):
        return "adapter"
    inner = folder / hf_files.ADAPTER_FOLDER
    return "beside" if PeftFolder.detect(inner, names_in(inner)) else None
