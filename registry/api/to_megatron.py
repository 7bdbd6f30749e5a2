"""`to_megatron`: writing a Hugging Face model as a `torch_dist` checkpoint."""

from functools import partial
from typing import Literal, get_args

from unshard.arch import Spec, UnshardError
from unshard.converters.checks.copies import equal
from unshard.converters.configs.hf_config import read_config
from unshard.converters.gather.dist_keys import LayerKeys
from unshard.converters.gather.producers import producer_named
from unshard.converters.options import ReadOptions
from unshard.converters.reading.workers import Progress
from unshard.converters.storage import hub
from unshard.converters.storage.paths import Location, place
from unshard.converters.writers.megatron_folder import FolderLayout, write_megatron
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.report import Report
from unshard.registry.api.open import open_model, open_save
from unshard.registry.api.resolve import one_of
from unshard.registry.lookup import spec_for


def to_megatron(
    src: Location,
    dst: Location,
    *,
    arch: str | Spec | None = None,
    producer: str | None = None,
    layout: Literal["all", "release", "bare"] = "all",
    layer_keys: Literal["auto", "stacked", "per-layer"] = "auto",
    overwrite: bool = False,
    fsync: bool = True,
    allow_lossy: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a Hugging Face model as a `torch_dist` checkpoint, and return a report of it.

    Args:
        src: The model's folder, on a disk or at a URL, or its Hub id.
        dst: A new or empty folder, on a disk or at a URL.
        arch: The architecture, by name or as a `Spec`. The default is the config's.
        producer: The library that will build the Megatron model, such as "bridge". The default
            is the first one that the architecture's spec names.
        layout: "all" gives a folder that Megatron-LM, Megatron-Bridge and verl load. "release"
            leaves out the files for verl, and "bare" those for Megatron-LM and Megatron-Bridge.
        layer_keys: "stacked" stores all layers under one key, and "per-layer" each under its own.
            "auto" stacks them if they are alike.
        overwrite: Replace a model, or an earlier result of this function, at `dst`.
        fsync: Put the files on the disk before publishing them.
        allow_lossy: Go on although Megatron's model has no place for some weights.
        workers: The number of threads. The default is one for each core.
        progress: A function that worker threads call with the bytes written and the total.

    Example:
        report = to_megatron("Qwen/Qwen3-8B", "start")
    """
    destination = Destination(path=place(dst), overwrite=overwrite, fsync=fsync)
    source = open_save(hub.local_path(src, "the model", weights=True))
    if source.checkpoint.adapter or not source.checkpoint.exported:
        raise UnshardError(f"{src} is not a Hugging Face model. Run `unshard convert` on it first.")
    options = ReadOptions(
        arch=arch or spec_for(read_config(source.checkpoint.path)[1]),
        quantize="none",
        allow_lossy=allow_lossy,
        workers=workers,
    )
    return write_megatron(
        open_model(source, options),
        options,
        destination,
        producer_named(producer),
        one_of("layout", layout, get_args(FolderLayout)),
        one_of("layer_keys", layer_keys, get_args(LayerKeys)),
        partial(equal, workers=workers),
        progress,
    )
