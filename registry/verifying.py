"""`verify`: a converted model beside its checkpoint, or beside another model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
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
from unshard.converters.files.disk import names_in, read_json
from unshard.converters.job import Job
from unshard.converters.plan.config import Config, read_config, scaling_of
from unshard.converters.plan.heads import head_of_class
from unshard.converters.plan.plan import LoraMode, Output, Plan
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.workers import Progress
from unshard.converters.writers import hf_files
from unshard.registry.lookup import class_of, find_spec, find_spec_for
from unshard.registry.opening import Location, Options, open_job, open_source

_BESIDE = f"{hf_files.ADAPTER_FOLDER}/"
# Fields that say nothing about the weights, or that each tool writes its own way.
_FREE_FIELDS = (
    *("transformers_version", "use_cache", "dtype", "torch_dtype", "rope_parameters"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"),
    *("base_model_name_or_path", "inference_mode", "lora_dropout", "target_modules"),
)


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
    stored, made = stored_outputs(model), _record(model)
    opened = open_job(open_source(source), _as_made(model, stored, made, options))
    job, plan = opened.job, opened.job.check_data(workers)
    expected, result = planned_outputs(plan), Verification(losses=plan.losses)
    if "dtype" not in made:
        # Another tool's output: each tensor may be in any floating dtype.
        for name, output in expected.items():
            if name in stored and output.dtype.castable and stored[name].dtype.castable:
                expected[name] = replace(output, dtype=stored[name].dtype)
    if any(not output.dtype.holds(output.tensor.dtype) for output in expected.values()):
        result.losses += [] if job.request.dtype else ["it is cast to a narrower dtype"]
    result.tensors = compare(
        stored, expected, same_dtypes=True, tolerance=tolerance, workers=workers, progress=progress
    )
    if not (made.get("allow_mismatch") or options.allow_mismatch):
        # A drifted head was untied on purpose, and its values were compared above.
        result.problems += (text for text in job.mismatches if "tie_word_embeddings" not in text)
    result.problems += _config_differences(model, plan)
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
        "architecture": record.get("architecture"),
        **(options if isinstance(options, dict) else {}),
    }


def _as_made(
    model: Path, stored: dict[str, Output], made: dict[str, Any], given: Options
) -> Options:
    config = read_config(model)[1] if (model / hf_files.CONFIG).exists() else {}
    lora: LoraMode | None = "base" if made.get("lora") == "base" else None
    if PeftFolder.detect(model, names_in(model)):
        lora = "adapter"
    elif any(name.startswith(_BESIDE) for name in stored):
        lora = "beside"
    named = find_spec(made["architecture"])
    alpha = made.get("lora_alpha") if isinstance(made.get("lora_alpha"), int | float) else None
    own_config = config and made.get("config") in ("given", "derived")
    return replace(
        given,
        arch=given.arch or (named if named != find_spec_for(config) else None),
        hf_config=given.hf_config or (model if own_config else None),
        dtype=made.get("dtype", "keep"),
        head=made.get("head") or head_of_class(class_of(config) or "") or "auto",
        lora=lora,
        lora_alpha=given.lora_alpha or alpha,
        allow_mismatch=True,
        spare_config=model,
    )


def _config_differences(model: Path, plan: Plan) -> list[str]:
    """The right bytes under the wrong config are a wrong model."""
    pairs: list[tuple[str, Config, Config]] = []
    if plan.model:
        pairs.append((hf_files.CONFIG, read_config(model)[1], plan.model.config))
    if plan.adapter:
        name = f"{_BESIDE if plan.model else ''}adapter_config.json"
        pairs.append((name, read_json(model / name), plan.adapter.config))
    found = []
    for name, actual, wanted in pairs:
        for key in sorted({*wanted, "rope_scaling"} - {*_FREE_FIELDS}):
            got, value = actual.get(key), wanted.get(key)
            if key == "rope_scaling":
                got, value = scaling_of(got), scaling_of(value)
            if got != value and (got or value) and (key in actual or key.startswith("rope")):
                found.append(f"{name} has {key} = {got!r}, but the source implies {value!r}")
    return found
