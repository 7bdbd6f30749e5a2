"""`unshard merge` and `unshard test`: `convert` and the comparison, under verl's flags."""

import time
from argparse import Namespace
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.converters.checks.compare import Tolerance, compare
from unshard.converters.checks.folders import as_dtype, stored_tensors
from unshard.converters.group import Group
from unshard.converters.hf_model import BESIDE, HfModel
from unshard.converters.options import LoraMode, ReadOptions, SourceOptions, WriteOptions
from unshard.converters.storage.paths import place
from unshard.converters.tensors.dtypes import BFLOAT16
from unshard.converters.writers.record import record
from unshard.registry import Verification
from unshard.registry.api.convert import check_writing, write
from unshard.registry.api.open import open_model, open_save
from unshard.tools.cli.options import keywords
from unshard.tools.cli.summary import summarise
from unshard.tools.cli.terminal import progress_bar
from unshard.tools.cli.verify import show


def merge(args: Namespace) -> int:
    """Run `unshard merge`, which writes a checkpoint as a model in bfloat16."""
    start, target = time.monotonic(), place(args.target_dir)
    if args.public and not args.hf_upload_path:
        raise UnshardError("--public is about an upload. Give --hf_upload_path, or leave it out.")
    writing = WriteOptions(**keywords(args, WriteOptions), push=args.hf_upload_path)
    check_writing(target, writing)
    model, reading = _open(args, args.lora)
    if model.adapter:
        model.findings.notes.append(
            f"These are the base weights. The trained adapter is in {BESIDE}, and "
            "`unshard convert` folds it in."
        )
    with progress_bar("Merging") as progress:
        made = record(model, reading)
        report = write(model, made, target, writing, Group(), args.workers, progress)
    summarise(report, start)
    return 0


def test(args: Namespace) -> int:
    """Run `unshard test`, which compares a checkpoint with a model in bfloat16."""
    reference = as_dtype(stored_tensors(place(args.test_hf_dir)), BFLOAT16)
    has_adapter = any(name.startswith(BESIDE) for name in reference)
    model, _ = _open(args, args.lora or ("beside" if has_adapter else None))
    planned, notes = as_dtype(model.all_tensors, BFLOAT16), []
    if model.adapter and not has_adapter:
        planned = {name: tensor for name, tensor in planned.items() if not name.startswith(BESIDE)}
        notes.append("The reference has no lora_adapter/, so only the base weights are compared.")
    # verl's own merger stores a tied head as well.
    embedding, head = (model.roles.get(role, "") for role in ("embedding", "lm_head"))
    if model.head == "lm" and head in reference and embedding in planned:
        planned.setdefault(head, planned[embedding])
    with progress_bar("Comparing") as progress:
        tensors = compare(
            planned,
            reference,
            same_dtypes=False,
            tolerance=Tolerance(),
            workers=args.workers,
            progress=progress,
        )
    result = Verification(tensors, notes=notes)
    show(result)
    return 0 if result.ok else 1


def _open(args: Namespace, lora: LoraMode | None) -> tuple[HfModel, ReadOptions]:
    """Open the checkpoint, and refuse any of verl's flags that contradicts it."""
    given = keywords(args, SourceOptions) | {"hf_config": args.hf_config or args.hf_model_path}
    options = ReadOptions(**given, dtype="bfloat16", lora=lora)
    save = open_save(args.local_dir)
    checkpoint = save.checkpoint
    if checkpoint.needs_spec != (args.backend == "megatron") and not checkpoint.exported:
        other = "megatron" if checkpoint.needs_spec else "fsdp"
        raise UnshardError(
            f"--backend is {args.backend}, but {checkpoint.path} is in the {checkpoint.format} "
            f"format. Use --backend {other}."
        )
    model = open_model(save, options)
    if args.is_value_model and model.value_head:
        options = replace(options, head="token")
        model = open_model(save, options)
    if model.head == "lm" and args.is_value_model:
        raise UnshardError(
            "--is-value-model is set, but the model has no value head. Leave it out."
        )
    if model.head == "lm" and args.tie_word_embedding and model.roles["lm_head"] in model.tensors:
        raise UnshardError(
            "--tie-word-embedding is set, but the model has its own head. Leave it out."
        )
    return model, options
