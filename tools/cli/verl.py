"""`unshard merge` and `unshard test`: `convert` and the comparison, under verl's flags."""

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters import hub
from unshard.converters.checks.compare import Tolerance, compare
from unshard.converters.dtypes import BFLOAT16
from unshard.converters.job import Job
from unshard.converters.plan.config import is_tied
from unshard.converters.plan.plan import Output, Plan
from unshard.converters.team import Team
from unshard.converters.writers import hf_files
from unshard.converters.writers.destination import Destination
from unshard.converters.writers.shards import parse_size
from unshard.registry import converting
from unshard.registry.opening import Opened, Options
from unshard.registry.verifying import Verification, planned_outputs, stored_outputs
from unshard.tools.cli.convert import summarise
from unshard.tools.cli.options import reading
from unshard.tools.cli.terminal import progress_bar
from unshard.tools.cli.verify import show


def merge(args: Namespace) -> int:
    start, target = time.monotonic(), Path(args.target_dir)
    if args.hf_upload_path:
        hub.check_can_push(args.hf_upload_path)
    opened, options = _open(args)
    # verl's scripts run again into the same folder, but only a model from this run or tool goes.
    own = opened.job.source.config_folder
    again = (target / hf_files.RECORD).exists() or (own and own.resolve() == target.resolve())
    destination = Destination(
        path=target, overwrite=args.overwrite or bool(again), fsync=args.fsync
    )
    with progress_bar("Merging") as progress:
        report = converting.run(
            opened, options, destination, parse_size("2GB"), args.workers, progress, Team()
        )
    if opened.job.plan and opened.job.plan.adapter:
        folded = (
            "As from verl, these are the base weights, with the adapter in "
            f"{hf_files.ADAPTER_FOLDER}/. `unshard convert` folds it in."
        )
        report = replace(report, notes=(*report.notes, folded))
    if args.hf_upload_path:
        report = replace(
            report, url=converting.upload(report, args.hf_upload_path, not args.private)
        )
    summarise(report, start)
    return 0


def test(args: Namespace) -> int:
    reference = stored_outputs(Path(args.test_hf_dir), BFLOAT16)
    job = _open(args)[0].job
    plan = job.check_data(args.workers)
    planned, notes = planned_outputs(plan, BFLOAT16), []
    inside = f"{hf_files.ADAPTER_FOLDER}/"
    if plan.adapter and not any(name.startswith(inside) for name in reference):
        planned = {name: output for name, output in planned.items() if not name.startswith(inside)}
        notes.append("The reference has no lora_adapter/, so only the base weights are compared.")
    # verl's own merger stores a tied head as well.
    planned |= {head.name: head for head in _tied_head(plan, job) if head.name in reference}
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


def _tied_head(plan: Plan, job: Job) -> Iterator[Output]:
    """The head that the plan leaves out, if it does."""
    spec, model = job.request.spec, plan.model
    if plan.tied_copy:
        yield Output(plan.tied_copy.name, plan.tied_copy.kept, BFLOAT16)
    elif spec and model and plan.head == "lm" and is_tied(model.config, spec):
        names = spec.role_names(model.config)
        for output in model.outputs:
            if output.name == names.get("embedding") and "lm_head" in names:
                yield replace(output, name=names["lm_head"])


def _open(args: Namespace) -> tuple[Opened, Options]:
    options = replace(reading(args), dtype="bfloat16", lora="beside")
    options = replace(options, hf_config=options.hf_config or args.hf_model_path)
    opened = converting.open_checkpoint(args.local_dir, options)
    job = opened.job
    checkpoint = job.source.checkpoint
    if checkpoint.needs_spec != (args.backend == "megatron") and not checkpoint.exported:
        other = "megatron" if checkpoint.needs_spec else "fsdp"
        raise UnshardError(
            f"--backend is {args.backend}, but {checkpoint.path} is in the {checkpoint.format} "
            f"format. Use --backend {other}."
        )
    if job.plan and job.plan.head == "lm":
        if args.is_value_model:
            job.problems.append(
                "--is-value-model is set, but the model has no value head. Leave it out."
            )
        if args.tie_word_embedding and not job.problems:
            model = job.check_data(args.workers).model
            if model and not is_tied(model.config, job.request.spec):
                job.problems.append(
                    "--tie-word-embedding is set, but the model has its own head. Leave it out."
                )
    return opened, options
