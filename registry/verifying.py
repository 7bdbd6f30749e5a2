"""`verify`: a converted model beside its checkpoint, or beside another model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.catalogue import Hints
from unshard.converters.checks.compare import (
    Comparison,
    Tolerance,
    as_outputs,
    compare,
    failed_checksums,
)
from unshard.converters.checks.logits import LogitCheck
from unshard.converters.dtypes import DType
from unshard.converters.files.disk import names_in, opened, parse_json, read_at, read_json
from unshard.converters.job import Job
from unshard.converters.plan.config import Config, class_of, read_config, scaling_of
from unshard.converters.plan.heads import head_of_class
from unshard.converters.plan.plan import LoraMode, Output, Plan
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.tensors import Blob
from unshard.converters.workers import Progress
from unshard.converters.writers import hf_files
from unshard.converters.writers.folder import FREE_FIELDS, config_digest
from unshard.registry.lookup import find_spec
from unshard.registry.opening import Location, Options, open_job, open_source

_BESIDE = f"{hf_files.ADAPTER_FOLDER}/"


@dataclass
class Verification:
    tensors: Comparison | None = None
    problems: list[str] = field(default_factory=list)
    """Differences other than in tensors: configs, and the source's checksums."""
    logits: LogitCheck | None = None
    losses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        failed = self.problems or (self.logits and self.logits.problems)
        return not failed and (self.tensors is None or self.tensors.ok)


def stored_outputs(folder: Path, dtype: DType | None = None) -> dict[str, Output]:
    """The tensors of a model, of an adapter, or of a model with `lora_adapter/` in it."""
    if not folder.is_dir():
        raise UnshardError(f"{folder} is not a folder. Give a Hugging Face model's folder.")
    outputs: dict[str, Output] = {}
    for prefix, kind in ("", HfFolder), ("", PeftFolder), (_BESIDE, PeftFolder):
        if kind.detect(folder / prefix, names_in(folder / prefix)):
            tensors = kind(folder / prefix).read(Hints(None, {})).tensors
            outputs |= as_outputs(
                [Output(n, t, t.dtype) for n, t in tensors.items()], prefix, dtype
            )
    if not outputs:
        raise UnshardError(f"{folder} holds no weights. Give a Hugging Face model's folder.")
    return outputs


def planned_outputs(plan: Plan, dtype: DType | None = None) -> dict[str, Output]:
    outputs = as_outputs(plan.model.outputs if plan.model else [], "", dtype)
    inside = _BESIDE if plan.model else ""
    return outputs | as_outputs(plan.adapter.outputs if plan.adapter else [], inside, dtype)


def against_model(
    model: Path,
    reference: Path,
    tolerance: Tolerance,
    workers: int | None,
    progress: Progress | None,
) -> Verification:
    tensors = compare(
        stored_outputs(model),
        stored_outputs(reference),
        same_dtypes=False,
        tolerance=tolerance,
        workers=workers,
        progress=progress,
    )
    return Verification(tensors)


def against_source(
    model: Path,
    source: Location,
    options: Options,
    tolerance: Tolerance,
    workers: int | None,
    progress: Progress | None,
) -> tuple[Verification, Job]:
    """Plans the conversion again, as the model's own files say that it was made."""
    stored, made, origin = stored_outputs(model), _record(model), open_source(source)
    if origin.checkpoint.exported and origin.checkpoint.path.samefile(model):
        raise UnshardError(
            f"{source} holds no weights but those of {model} itself, so there is nothing to "
            "compare them with. Give a checkpoint that has its shards."
        )
    planned = open_job(origin, _as_made(model, stored, made, options))
    job, plan = planned.job, planned.job.check_data(workers)
    expected, result = planned_outputs(plan), Verification(losses=list(plan.losses))
    if "dtype" not in made:
        # Another tool's output: each tensor may be in any floating dtype.
        for name, output in expected.items():
            if name in stored and output.dtype.castable and stored[name].dtype.castable:
                expected[name] = replace(output, dtype=stored[name].dtype)
    narrowed = any(not output.dtype.holds(output.tensor.dtype) for output in expected.values())
    if narrowed and not any("cast" in loss for loss in result.losses):
        result.losses.append("it is cast to a narrower dtype")
    result.tensors = compare(
        stored, expected, same_dtypes=True, tolerance=tolerance, workers=workers, progress=progress
    )
    if not (made.get("allow_mismatch") or options.allow_mismatch):
        # A drifted head was untied on purpose, and its values were compared above.
        result.problems += (text for text in job.mismatches if "tie_word_embeddings" not in text)
    result.problems += _config_differences(model, job, plan, ours="dtype" in made)
    # A config that is compared with itself has only the record for a witness.
    folder, digest = planned.config_folder, made["config_sha256"]
    alone = not options.hf_config and folder and folder.samefile(model)
    if alone and digest and digest != config_digest(read_json(model / hf_files.CONFIG)):
        result.problems.append(
            f"{hf_files.CONFIG} has been edited since the conversion; give the config that it "
            "should agree with as --hf-config"
        )
    result.problems += _file_faults(model, stored)
    result.problems += (
        f"{blob.path}: {blob.size:,} bytes from byte {blob.start:,} fail their checksum, so the "
        "checkpoint itself is damaged"
        for blob in failed_checksums(job.blobs(), workers)
    )
    if any(expected[found.name].updates for found in result.tensors.findings if found.differing):
        result.notes.append(
            "A LoRA merge may round its last bit differently on another CPU or on a GPU; "
            "--rtol and --atol allow for that."
        )
    return result, job


def _record(model: Path) -> dict[str, Any]:
    record = read_json(model / hf_files.RECORD) if (model / hf_files.RECORD).exists() else {}
    options = record.get("options")
    return {
        **{name: record.get(name) for name in ("architecture", "config_sha256")},
        **(options if isinstance(options, dict) else {}),
    }


def _as_made(
    model: Path, stored: dict[str, Output], made: dict[str, Any], given: Options
) -> Options:
    config = read_config(model)[1] if (model / hf_files.CONFIG).exists() else {}
    lora: LoraMode | None = None
    if PeftFolder.detect(model, names_in(model)):
        lora = "adapter"
    elif any(name.startswith(_BESIDE) for name in stored):
        lora = "beside"
    alpha = made.get("lora_alpha") if isinstance(made.get("lora_alpha"), int | float) else None
    own_config = config and made.get("config") in ("given", "derived")
    return replace(
        given,
        arch=given.arch or find_spec(made["architecture"]),
        hf_config=given.hf_config or (model if own_config else None),
        dtype=made.get("dtype", "keep"),
        head=made.get("head") or head_of_class(class_of(config)) or "auto",
        lora=lora,
        lora_alpha=given.lora_alpha or alpha,
        allow_mismatch=True,
        spare_config=model,
    )


def _config_differences(model: Path, job: Job, plan: Plan, ours: bool) -> Iterator[str]:
    """The right bytes under the wrong config are a wrong model."""
    if plan.model:
        defaults = job.request.spec.defaults if job.request.spec else {}
        actual = read_config(model)[1]
        yield from _unlike(hf_files.CONFIG, actual, plan.model.config, defaults, ours)
    if plan.adapter:
        name = (_BESIDE if plan.model else "") + hf_files.ADAPTER_CONFIG
        actual, wanted = read_json(model / name), dict(plan.adapter.config)
        if not ours:
            del wanted["target_modules"]  # Each tool spells them its own way.
        yield from _unlike(name, actual, wanted, {}, ours)


def _unlike(
    name: str, actual: Config, wanted: Config, defaults: Mapping[str, Any], ours: bool
) -> Iterator[str]:
    """Another tool may add or drop a field whose default we do not know; we never do."""
    for key in sorted({*wanted, *defaults, "rope_scaling"} - {*FREE_FIELDS}):
        got, value = (config.get(key, defaults.get(key)) for config in (actual, wanted))
        unknown = not (key in actual and key in wanted) and None in (got, value)
        if unknown and not ours and not key.startswith("rope"):
            continue
        if key == "rope_scaling":
            got, value = scaling_of(got), scaling_of(value)
        elif key == "rope_parameters" and wanted.get("rope_theta"):
            continue  # Its contents are compared under their older names.
        if isinstance(got, dict) and isinstance(value, dict) and key.endswith("_config"):
            yield from _unlike(f"{name}'s {key}", got, value, {}, ours)
        elif got != value and (got or value):
            yield f"{name} has {key} = {got!r}, but the source implies {value!r}"


def _file_faults(model: Path, stored: dict[str, Output]) -> Iterator[str]:
    """What would stop or mislead a loader, though every tensor is right."""
    stores = (piece.store for output in stored.values() for piece in output.tensor.pieces)
    files = {Path(store.path) for store in stores if isinstance(store, Blob)}
    for file in sorted(file for file in files if file.suffix == ".safetensors"):
        with opened(file) as (fd, _):
            header = parse_json(read_at(fd, 8, int.from_bytes(read_at(fd, 0, 8), "little")))
        if (about := header.get("__metadata__")) is not None and (
            not isinstance(about, dict) or about.get("format") != "pt"
        ):
            yield f"{file.name} is not marked as PyTorch's format, which transformers requires"
    read = {file.name for file in files}
    if strays := sorted({file.name for file in model.glob("model*.safetensors")} - read):
        yield f"{listing(strays, 4)} is no part of the model, but some loaders would read it"
