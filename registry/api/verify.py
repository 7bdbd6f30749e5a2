"""`verify`: comparing a converted model with its checkpoint, or with another model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.megatron.settings import TIED
from unshard.converters.checks import folders
from unshard.converters.checks.compare import Comparison, Tolerance, compare
from unshard.converters.checks.folders import stored_model, stored_tensors
from unshard.converters.checks.logits import LogitCheck, check_logits
from unshard.converters.checks.side_files import side_file_faults, vocabulary_faults
from unshard.converters.configs.hf_config import read_config
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.hf_model import HfModel
from unshard.converters.loading.decoded import for_transformers
from unshard.converters.lora import Update
from unshard.converters.options import ReadOptions, SourceOptions, takes
from unshard.converters.quant.dequantise import decoded_tensors, quantization_of
from unshard.converters.quant.scheme import Stated
from unshard.converters.reading.checksums import Checksums
from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.reading.workers import Progress, finish_checksums
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Location, place, same_place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import blobs_of, cast, operations
from unshard.converters.tensors.lazy import Tensors
from unshard.converters.writers.record import config_digest
from unshard.registry.api.open import as_list, open_model, open_save
from unshard.registry.as_recorded import open_as_recorded
from unshard.registry.plugins import registry
from unshard.registry.record import Record, read_record

_PLAIN_LIST = re.compile(r"quantization_config\.(ignore|ignored_layers|modules_to_not_convert) =")


@dataclass
class Verification:
    """The result of `verify`, which `unshard verify --json` prints."""

    tensors: Comparison | None = None
    """The comparison of the tensors; `None` if only `logits` was asked for."""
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
        """Whether every check passed."""
        failed = self.problems or (self.logits and self.logits.problems)
        return not failed and (self.tensors is None or self.tensors.ok)


@takes(SourceOptions)
def verify(
    model: Location,
    *,
    source: Location | Sequence[Location] | None = None,
    against: Location | None = None,
    logits: bool = False,
    text: str | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    logits_atol: float = 1e-3,
    progress: Progress | None = None,
    **options: Any,
) -> Verification:
    """Compare a model with its checkpoint or with another model, and return what differs.

    Args:
        model: The Hugging Face folder to check. Without `source`, any checkpoint will do.
        source: The checkpoint that the model was made from, or for an average all of them. Every
            byte is compared.
        against: Another model or checkpoint to compare values with, in any dtype.
        logits: Whether to run the model in transformers as well.
        text: The text to run it on (default: three lines of English).
        atol: The absolute tolerance for values.
        rtol: The relative tolerance for values.
        logits_atol: The tolerance for the logits, beside those of `against`.
        progress: A function that worker threads call with the bytes compared and the total.

    Example:
        assert verify("model", source="run/iter_0001000").ok
    """
    if not (source or against or logits):
        raise UnshardError(
            "there is nothing to verify it by. Give --source, --against or --logits."
        )
    if source and against:
        raise UnshardError("give --source or --against, not both.")
    if text is not None and not logits:
        raise UnshardError("--text is for --logits. Give both, or neither.")
    given, tolerance = SourceOptions(**options), Tolerance(atol, rtol)
    folder, reference = place(model), place(against) if against else None
    # These come first, since they refuse what cannot be run before any time is spent.
    to_run = _to_run(folder, reference, given) if logits else None
    other = _to_run(reference, folder, given) if logits and reference else None
    if source:
        result, _ = against_source(folder, as_list(source), given, tolerance, progress)
    elif reference:
        result = _against_model(folder, reference, given, tolerance, progress)
    else:
        count = len(to_run.tensors) if to_run else 0
        result = Verification(unproven=[f"Its {count} tensors were compared with nothing."])
    if not source:
        result.problems += side_file_faults(folder, None)
    if to_run:
        result.unproven += to_run.findings.unproven
        result.logits = check_logits(
            to_run,
            other,
            text=text,
            atol=logits_atol,
            allow_guessing=given.allow_mismatch,
            workers=given.workers,
            progress=progress,
        )
    elif source:
        result.unproven.append(
            "That transformers runs it as the trainer did: --logits shows its loss."
        )
    return result


def _to_run(folder: StoragePath, other: StoragePath | None, options: SourceOptions) -> HfModel:
    """Return a folder's model as it is stored, or the one that a checkpoint would convert to."""
    is_adapter = options.base and PeftFolder.detect(folder, names_in(folder))
    if _is_export(folder) and not (is_adapter or (folder / hf_files.ADAPTER_FOLDER).is_dir()):
        model = stored_model(folder)
    else:
        model = open_model(open_save(folder), ReadOptions(**vars(options)), fallback_config=other)
    to_run = for_transformers(model, registry().schemes, lazily=True)
    if to_run is not model:
        model.findings.unproven.append(
            "That transformers decodes the weights as unshard did for it."
        )
    return to_run


def _against_model(
    model: StoragePath,
    reference: StoragePath,
    options: SourceOptions,
    tolerance: Tolerance,
    progress: Progress | None,
) -> Verification:
    result = Verification()
    got = _tensors_of(model, reference, options, result.notes)
    wanted = _tensors_of(reference, model, options, result.notes)
    result.tensors = compare(
        got,
        wanted,
        same_dtypes=False,
        tolerance=tolerance,
        workers=options.workers,
        progress=progress,
    )
    return result


def _tensors_of(
    folder: StoragePath, other: StoragePath, options: SourceOptions, notes: list[str]
) -> Tensors:
    """Return a model's own tensors, dequantised, or those that a checkpoint would convert to."""
    if _is_export(folder):
        tensors, stated = stored_tensors(folder), _quantization(folder)
        # Two models in a scheme that unshard lacks can still be compared code for code.
        if not (stated and is_quantised(tensors)) or stated == _quantization(other):
            return tensors
        config = read_config(folder)[1]
        tensors, note = decoded_tensors(tensors, stated, config, registry().schemes)
        notes.append(f"In {folder}, {note}")
        return tensors
    reading = ReadOptions(**vars(options), quantize="none")
    return open_model(open_save(folder), reading, fallback_config=other, any_head=True).all_tensors


def _is_export(folder: StoragePath) -> bool:
    return any(kind.detect(folder, names_in(folder)) for kind in (HfFolder, PeftFolder))


def _quantization(folder: StoragePath) -> Stated:
    if not (folder / hf_files.CONFIG).exists():
        return {}
    return quantization_of(read_config(folder)[1], folder)


def against_source(
    folder: StoragePath,
    sources: Sequence[Location],
    options: SourceOptions,
    tolerance: Tolerance,
    progress: Progress | None,
) -> tuple[Verification, HfModel]:
    """Compare a folder with the model that its checkpoint gives, opened as its record says."""
    stored, record = stored_tensors(folder), read_record(folder)
    model = open_as_recorded(sources, folder, record, options)
    if (
        model.origin.path
        and _is_export(model.origin.path)
        and same_place(model.origin.path, folder)
    ):
        raise UnshardError(
            f"{sources[-1]} holds no weights but those of {folder} itself, so there is nothing to "
            "compare them with. Give a checkpoint that has its shards."
        )
    findings, expected = model.findings, model.all_tensors
    # Before version 3, a cast also rounded some tensors that transformers keeps in fp32.
    if not record.is_ours or (record.options["dtype"] != "keep" and (record.version or 0) < 3):
        expected = _in_dtypes_of(stored, expected, model)
    result = Verification(losses=findings.losses, unproven=list(findings.unproven))
    checksums = Checksums()
    with closing(OpenFiles(checksums)) as files:
        result.tensors = compare(
            stored,
            expected,
            same_dtypes=True,
            tolerance=tolerance,
            workers=options.workers,
            progress=progress,
            files=files,
        )
        finish_checksums(files, options.workers)
    result.problems += checksums.failures()
    _report_mismatches(model, record, options, result)
    _check_config(folder, record, model, options, result)
    result.problems += folders.file_faults(folder, stored)
    faults = list(side_file_faults(folder, model))
    if record.version == 1:  # That release said in its summary that it wrote no token ids.
        result.notes += (f"An earlier release wrote it, and {text}." for text in faults)
    else:
        result.problems += faults
    if (record.version or 0) >= 3:  # Earlier versions chose among tokenizers by other rules.
        result.problems += vocabulary_faults(folder, model)
    result.unproven += _unproven_by_source(model)
    differing = (expected[found.name] for found in result.tensors.findings if found.differing)
    if any(isinstance(step, Update) for tensor in differing for step in operations(tensor)):
        result.notes.append(
            "A LoRA merge may round its last bit differently on another CPU or on a GPU; "
            "--rtol and --atol allow for that."
        )
    model.require_unchanged()
    return result, model


def _report_mismatches(
    model: HfModel, record: Record, options: SourceOptions, result: Verification
) -> None:
    """Report the source's contradictions. One that the conversion accepted still stops `prune`."""
    # A drifted head was untied on purpose, and its values have been compared.
    texts = [found.text for found in model.findings.mismatches if found.setting != TIED]
    if options.allow_mismatch:
        result.unproven += (f"That the model is right although {text}." for text in texts)
    elif record.options.get("allow_mismatch"):
        result.losses += (f"It was converted although {text}." for text in texts)
    else:
        result.problems += texts


def _in_dtypes_of(stored: Tensors, expected: Tensors, model: HfModel) -> Tensors:
    """Cast the expected tensors to the floating-point types that the output has."""
    both = [
        name
        for name, tensor in expected.items()
        if name in stored and tensor.dtype.castable and stored[name].dtype.castable
    ]
    if not all(stored[name].dtype.holds(expected[name].dtype) for name in both):
        model.findings.changed("It is cast to a narrower dtype.")
    return expected | {name: cast(name, expected[name], stored[name].dtype) for name in both}


def _unproven_by_source(model: HfModel) -> Iterator[str]:
    if not all(blob.crc for blob in blobs_of(model.all_tensors.values())):
        yield "That the source's bytes are as they were saved: it has no checksums."
    if model.origin.producers and not model.origin.settings:
        yield "That the config is the run's: the checkpoint records no settings."


def _check_config(
    folder: StoragePath,
    record: Record,
    model: HfModel,
    options: SourceOptions,
    result: Verification,
) -> None:
    differences = list(folders.config_differences(folder, model, ours=record.is_ours))
    digest = record.config_sha256
    edited = digest and digest != config_digest(read_json(folder / hf_files.CONFIG))
    if record.version == 1 and digest and not edited and not options.hf_config:
        result.notes += (f"An earlier release wrote it, and {text}." for text in differences)
    else:
        # Releases differ in how many names they list for each module that stays plain.
        lists = [text for text in differences if digest and not edited and _PLAIN_LIST.search(text)]
        result.problems += (text for text in differences if text not in lists)
        if lists:
            result.notes.append(
                "Its config lists the plain modules otherwise than this release would. Convert it "
                "again before you serve it with SGLang."
            )
    # If the model was opened with the output's own config, only the record can show an edit.
    used = model.origin.config_folder
    if edited and not options.hf_config and used and same_place(used, folder):
        result.problems.append(
            f"{hf_files.CONFIG} has been edited since the conversion; give the config that it "
            "should agree with as --hf-config"
        )
