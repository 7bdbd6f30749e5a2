"""`verify`: a converted model beside its checkpoint, or beside another model."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.megatron.settings import TIED
from unshard.converters.checks import folders
from unshard.converters.checks.compare import Comparison, Tolerance, compare, failed_checksums
from unshard.converters.checks.copies import equal
from unshard.converters.checks.folders import Tensors, planned_tensors, stored_tensors
from unshard.converters.checks.logits import LogitCheck, check_logits
from unshard.converters.configs.hf_config import read_config
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.job import Job
from unshard.converters.lora import Update
from unshard.converters.quant.dequantise import Stated, decoded_tensors, quantization_of
from unshard.converters.reading.workers import Progress
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Location, place, same_place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import cast, operations
from unshard.converters.writers.folder import config_digest
from unshard.registry.api.open import Options, open_job, open_save, strictness
from unshard.registry.record import as_made, read_record


@dataclass
class Verification:
    """What `unshard verify --json` prints."""

    tensors: Comparison | None = None
    """`None` with `logits` alone."""
    problems: list[str] = field(default_factory=list)
    """Differences other than in tensors: configs, and the source's checksums."""
    logits: LogitCheck | None = None
    losses: list[str] = field(default_factory=list)
    """Ways in which the model holds less than the checkpoint."""
    notes: list[str] = field(default_factory=list)
    unproven: list[str] = field(default_factory=list)
    """What could be wrong although it passes."""

    @property
    def ok(self) -> bool:
        failed = self.problems or (self.logits and self.logits.problems)
        return not failed and (self.tensors is None or self.tensors.ok)


def verify(
    model: Location,
    *,
    source: Location | None = None,
    against: Location | None = None,
    logits: bool = False,
    atol: float = 0.0,
    rtol: float = 0.0,
    logits_atol: float = 1e-3,
    arch: str | Spec | None = None,
    hf_config: Location | None = None,
    producer: str | None = None,
    base: Location | None = None,
    lora_alpha: float | None = None,
    allow_mismatch: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Compares a model with its checkpoint or another. A difference is returned, not raised."""
    if not (source or against or logits):
        raise UnshardError(
            "there is nothing to verify it by. Give --source, --against or --logits."
        )
    if source and against:
        raise UnshardError("give --source or --against, not both.")
    options = Options(
        arch=arch,
        hf_config=hf_config,
        producer=producer,
        base=base,
        lora_alpha=lora_alpha,
        strictness=strictness(allow_mismatch),
    )
    folder, reference, tolerance = (
        place(model),
        place(against) if against else None,
        Tolerance(atol, rtol),
    )
    if logits and reference:
        for side in (folder, reference):
            if side.is_dir() and not _is_export(side):
                raise UnshardError(
                    f"--logits runs Hugging Face folders, and {side} is none. Convert it first, "
                    "or leave out --logits."
                )
    if source:
        result, _ = against_source(folder, source, options, tolerance, workers, progress)
    elif reference:
        result = _against_model(folder, reference, options, tolerance, workers, progress)
    else:
        result = Verification(
            unproven=[f"Its {len(stored_tensors(folder))} tensors were compared with nothing."]
        )
    if logits:
        result.logits = check_logits(folder, reference, logits_atol)
    elif source:
        result.unproven.append(
            "That transformers runs it as the trainer did: --logits shows its loss."
        )
    return result


def _against_model(
    model: StoragePath,
    reference: StoragePath,
    options: Options,
    tolerance: Tolerance,
    workers: int | None,
    progress: Progress | None,
) -> Verification:
    result = Verification()
    got, wanted = (
        _tensors_of(one, other, options, workers, result.notes)
        for one, other in ((model, reference), (reference, model))
    )
    result.tensors = compare(
        got, wanted, same_dtypes=False, tolerance=tolerance, workers=workers, progress=progress
    )
    return result


def _tensors_of(
    folder: StoragePath, other: StoragePath, options: Options, workers: int | None, notes: list[str]
) -> Tensors:
    """A model's own, dequantised, or what converting a checkpoint would give."""
    if _is_export(folder):
        tensors, stated = stored_tensors(folder), _quantization(folder)
        # Two models in a scheme that unshard lacks can still be compared code for code.
        if not (stated and is_quantised(tensors)) or stated == _quantization(other):
            return tensors
        tensors, note = decoded_tensors(tensors, stated)
        notes.append(f"In {folder}, {note}")
        return tensors
    options = replace(options, fallback_config=other, any_head=True, quantize="none")
    job = open_job(open_save(folder), options, partial(equal, workers=workers))
    return planned_tensors(job.check_copies(workers))


def _is_export(folder: StoragePath) -> bool:
    return any(kind.detect(folder, names_in(folder)) for kind in (HfFolder, PeftFolder))


def _quantization(folder: StoragePath) -> Stated:
    return quantization_of(read_config(folder)[1]) if (folder / hf_files.CONFIG).exists() else {}


def against_source(
    model: StoragePath,
    source: Location,
    options: Options,
    tolerance: Tolerance,
    workers: int | None,
    progress: Progress | None,
) -> tuple[Verification, Job]:
    """Plans the conversion again, as the model's own files say that it was made."""
    stored, made, origin = stored_tensors(model), read_record(model), open_save(source)
    if origin.checkpoint.exported and same_place(origin.checkpoint.path, model):
        raise UnshardError(
            f"{source} holds no weights but those of {model} itself, so there is nothing to "
            "compare them with. Give a checkpoint that has its shards."
        )
    job = open_job(origin, as_made(model, stored, made, options), partial(equal, workers=workers))
    expected, findings = planned_tensors(job.check_copies(workers, thorough=True)), job.findings
    if "dtype" not in made:
        expected = _in_dtypes_of(stored, expected, job)
    result = Verification(losses=findings.lost, unproven=list(findings.unproven))
    result.tensors = compare(
        stored, expected, same_dtypes=True, tolerance=tolerance, workers=workers, progress=progress
    )
    if not (made.get("allow_mismatch") or options.strictness == "allowing"):
        # A drifted head was untied on purpose, and its values were compared above.
        result.problems += (found.text for found in findings.mismatches if found.setting != TIED)
    _check_config(model, made, job, options, result)
    result.problems += folders.file_faults(model, stored)
    blobs = job.blobs()
    result.problems += (
        f"{blob.path}: {blob.size:,} bytes from byte {blob.start:,} fail their checksum, so the "
        "checkpoint itself is damaged"
        for blob in failed_checksums(blobs, workers)
    )
    if not all(blob.crc for blob in blobs):
        result.unproven.append(
            "That the source's bytes are as they were saved: it has no checksums."
        )
    if job.source.checkpoint.needs_spec and not job.source.settings:
        result.unproven.append("That the config is the run's: the checkpoint records no settings.")
    differing = (expected[found.name] for found in result.tensors.findings if found.differing)
    if any(isinstance(step, Update) for tensor in differing for step in operations(tensor)):
        result.notes.append(
            "A LoRA merge may round its last bit differently on another CPU or on a GPU; "
            "--rtol and --atol allow for that."
        )
    job.require_unchanged()
    return result, job


def _in_dtypes_of(stored: Tensors, expected: Tensors, job: Job) -> Tensors:
    """Another tool's output: each tensor may be in any floating dtype."""
    both = [
        n
        for n, t in expected.items()
        if n in stored and t.dtype.castable and stored[n].dtype.castable
    ]
    if not all(stored[name].dtype.holds(expected[name].dtype) for name in both):
        job.findings.lose("It is cast to a narrower dtype.")
    return expected | {name: cast(name, expected[name], stored[name].dtype) for name in both}


def _check_config(
    model: StoragePath, made: dict[str, Any], job: Job, options: Options, result: Verification
) -> None:
    differences = list(folders.config_differences(model, job.checked(), ours="dtype" in made))
    digest = made["config_sha256"]
    edited = digest and digest != config_digest(read_json(model / hf_files.CONFIG))
    if made["format_version"] == 1 and digest and not edited and not options.hf_config:
        result.notes += (f"An earlier release wrote it, and {text}." for text in differences)
    else:
        result.problems += differences
    # A config that is compared with itself has only the record for a witness.
    if (
        edited
        and not options.hf_config
        and job.config_folder
        and same_place(job.config_folder, model)
    ):
        result.problems.append(
            f"{hf_files.CONFIG} has been edited since the conversion; give the config that it "
            "should agree with as --hf-config"
        )
