"""Comparing a folder's configs and files with the model that it should hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.configs.differences import differences
from unshard.converters.configs.hf_config import Config, finished, read_config
from unshard.converters.files.safetensors import read_metadata
from unshard.converters.gather.hf_names import HfNames
from unshard.converters.hf_model import BESIDE, HfModel, Origin
from unshard.converters.runs.local_paths import without_local_paths
from unshard.converters.runs.model_files import files_in
from unshard.converters.sources.catalogue import Hints
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder, read_tensors
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import path_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import blobs_of, cast
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Tensors
from unshard.converters.writers.record import FREE_FIELDS


def stored_tensors(folder: StoragePath) -> Tensors:
    """Return a folder's tensors, under the names that `HfModel.all_tensors` gives them."""
    if not folder.is_dir():
        raise UnshardError(f"{folder} is not a folder. Give a Hugging Face model's folder.")
    found: Tensors = {}
    for prefix, kind in ("", HfFolder), ("", PeftFolder), (BESIDE, PeftFolder):
        if kind.detect(folder / prefix, names_in(folder / prefix)):
            tensors = kind(folder / prefix).read(Hints(None, {})).tensors
            found |= {prefix + name: tensor for name, tensor in tensors.items()}
    if not found:
        raise UnshardError(
            f"{folder} holds no weights. Give one Hugging Face model's folder; after "
            "`convert --all`, that is one of the folders inside the destination."
        )
    if (folder / hf_files.VALUE_HEAD).exists():
        found |= read_tensors(folder / hf_files.VALUE_HEAD)
    return found


def stored_model(folder: StoragePath) -> HfModel:
    """Return a Hugging Face folder's model exactly as it is stored, with no spec applied to it."""
    if not HfFolder.detect(folder, names_in(folder)):
        stored_tensors(folder)  # This names the fault, unless the folder holds an adapter.
        raise UnshardError(
            f"{folder} is an adapter, and --logits needs a whole model. Convert with "
            "`--lora merge`, and check that."
        )
    read_config(folder)  # This refuses a config that is absent or malformed.
    return HfModel(
        tensors=HfFolder(folder).read(Hints(None, {})).tensors,
        config=read_json(folder / hf_files.CONFIG),
        spec=None,
        head="lm",
        roles={},
        names=HfNames(),
        side_files=files_in(folder).files,
        origin=Origin(format=HfFolder.format, path=folder, config_folder=folder),
    )


def as_dtype(tensors: Tensors, dtype: DType) -> Tensors:
    """Cast every floating-point tensor, with no exception."""
    return {n: cast(n, t, dtype) if t.dtype.castable else t for n, t in tensors.items()}


def config_differences(folder: StoragePath, model: HfModel, ours: bool) -> Iterator[str]:
    """Describe each field in which a folder's configs differ from the model's.

    The right bytes under the wrong config are a wrong model. `ours` says that unshard wrote the
    folder, so that the fields are spelt as the model's are.
    """
    if not model.is_adapter:
        spec = model.spec
        actual = without_local_paths(read_config(folder)[1], hf_files.CONFIG)
        if not ours:
            actual = finished(actual, spec, None)  # Another tool writes a field under one name.
        defaults = spec.defaults if spec else {}
        yield from _unlike(hf_files.CONFIG, actual, model.config, defaults, ours)
    if adapter := model if model.is_adapter else model.adapter:
        name = (BESIDE if model.adapter else "") + hf_files.ADAPTER_CONFIG
        actual, wanted = read_json(folder / name), dict(adapter.config)
        if not ours:
            del wanted["target_modules"]  # Each tool spells them its own way.
        yield from _unlike(name, actual, wanted, {}, ours)


def _unlike(
    name: str, actual: Config, wanted: Config, defaults: Mapping[str, Any], ours: bool
) -> Iterator[str]:
    for key, got, value in differences(actual, wanted, defaults, FREE_FIELDS, ours):
        yield f"{name} has {key} = {got!r}, but the source implies {value!r}"


def file_faults(model: StoragePath, stored: Tensors) -> Iterator[str]:
    """Describe what would stop or mislead a loader although every tensor is right."""
    files = {path_of(blob.path) for blob in blobs_of(stored.values())}
    for file in sorted(file for file in files if file.suffix == ".safetensors"):
        about = read_metadata(file)
        if about is not None and (not isinstance(about, dict) or about.get("format") != "pt"):
            yield f"{file.name} is not marked as PyTorch's format, which transformers requires"
    named = (n for n in names_in(model) if n.startswith("model") and n.endswith(".safetensors"))
    if strays := sorted(set(named) - {file.name for file in files}):
        yield f"{listing(strays, 4)} is no part of the model, but some loaders would read it"
