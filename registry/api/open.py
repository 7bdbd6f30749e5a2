"""Opening a checkpoint as a model: from the paths and names that a user gives to an `HfModel`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unshard.converters.checks.copies import check_copies, equal
from unshard.converters.checks.divergence import note_divergence
from unshard.converters.checks.duplicates import check_duplicates
from unshard.converters.findings import Findings
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, flag_name
from unshard.converters.read_model import read_model
from unshard.converters.runs.locate import locate
from unshard.converters.runs.save import Save
from unshard.converters.storage import hf_files, hub
from unshard.converters.storage.paths import Location, place, text_of
from unshard.registry.api.resolve import Fallback, one_of, resolve
from unshard.registry.plugins import registry


def open_save(path: Location) -> Save:
    """Find the save that a user means by a run's folder, a save's folder, a file or a Hub id."""
    # A name whose first step is a local folder is a mistyped path, and is not sent to the Hub.
    if hub.is_hub_id(path) and not os.path.exists(text_of(path).partition("/")[0]):
        path = hub.local_path(path, "the checkpoint", weights=True)
    return locate(place(path), registry().formats)


def as_list(given: Location | Sequence[Location]) -> list[Location]:
    """Return an argument that may be one path or several as a list."""
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def open_model(save: Save, options: ReadOptions, **context: Any) -> HfModel:
    """Return a save's model, once every check that comes before copying has passed.

    This is where a command gets its model from. The keywords are those of `plan_model`.
    """
    model = plan_model(save, options, **context)
    check_values(model, options.workers)
    return model


def plan_model(
    save: Save,
    options: ReadOptions,
    *,
    fallback_config: Fallback = None,
    any_head: bool = False,
    use_spec: bool = True,
    hub_names: bool = True,
    for_servers: bool | None = None,
    is_one_of_several: bool = False,
) -> HfModel:
    """Return a save's model, without the costlier checks of `check_values`.

    Of the values, only a few are read, such as a tied head that must equal its embedding.
    `hub_names` and `for_servers` are fields of `Request`, and the other keywords are `resolve`'s.
    If the save `is_one_of_several`, the options that describe adapters may be meant for another.
    """
    findings = findings_for(options)
    save, options = with_inner_adapter(save, options)
    request = resolve(
        save,
        options,
        findings,
        fallback_config=fallback_config,
        any_head=any_head,
        use_spec=use_spec,
    )
    request = replace(request, hub_names=hub_names, for_servers=for_servers)
    model = read_model(save, request, partial(equal, workers=options.workers), findings)
    check_lora_options(model, ReadOptions(qlora=options.qlora) if is_one_of_several else options)
    findings.refuse()
    return model


def check_values(model: HfModel, workers: int | None) -> None:
    """Refuse shards that are equal to each other, and copies that are not."""
    check_duplicates(model)
    note_divergence(model)
    check_copies(model.replicas, workers, model.findings)
    model.findings.refuse()


def findings_for(options: ReadOptions) -> Findings:
    """Return empty findings that let pass what the options allow."""
    return Findings(allow_mismatch=options.allow_mismatch, allow_lossy=options.allow_lossy)


def with_inner_adapter(save: Save, options: ReadOptions) -> tuple[Save, ReadOptions]:
    """Read verl's form of a LoRA run, base weights around `lora_adapter/`, as adapter and base."""
    folder = save.checkpoint.path
    whole_export = save.checkpoint.exported and not save.checkpoint.adapter
    if whole_export and (folder / hf_files.ADAPTER_FOLDER).is_dir():
        adapter = open_save(folder / hf_files.ADAPTER_FOLDER)
        return adapter, replace(options, base=options.base or folder)
    return save, options


def check_lora_mode(options: ReadOptions, whole_model: bool = False) -> None:
    """Refuse a value of `lora` that users cannot give, or that gives no `whole_model`."""
    one_of("lora", options.lora, (None, "merge") if whole_model else (None, "merge", "adapter"))


def check_lora_options(model: HfModel, options: ReadOptions) -> None:
    """Record a problem if an option for LoRA was given and the checkpoint has no adapters."""
    names = "lora_alpha", "lora_experts", "qlora"
    flags = [flag_name(name) for name in names if getattr(options, name) is not None]
    flags += ["--lora"] if options.lora == "merge" else []
    if flags and not model.origin.adapted:
        model.findings.problems.append(
            f"{' and '.join(flags)} is for LoRA, but {model.origin.path} holds no adapters. "
            "Leave it out, or give the checkpoint that has them."
        )
