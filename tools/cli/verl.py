"""`unshard merge` and `unshard test`: `convert` and the comparison, under verl's flags."""

import time
from argparse import Namespace
from dataclasses import replace
from functools import partial

from unshard.arch import UnshardError
from unshard.converters.checks.compare import Tolerance, compare
from unshard.converters.checks.copies import equal
from unshard.converters.checks.folders import BESIDE, as_dtype, planned_tensors, stored_tensors
from unshard.converters.group import Group
from unshard.converters.job import Job
from unshard.converters.storage import hf_files, hub
from unshard.converters.storage.paths import place
from unshard.converters.tensors.dtypes import BFLOAT16
from unshard.converters.writers.output_files import parse_size
from unshard.converters.writers.publish.destination import Destination
from unshard.registry import Verification
from unshard.registry.api import convert
from unshard.registry.api.open import Options, open_job, open_save
from unshard.tools.cli.convert import summarise
from unshard.tools.cli.options import options
from unshard.tools.cli.terminal import progress_bar
from unshard.tools.cli.verify import show


def merge(args: Namespace) -> int:
    start, target = time.monotonic(), place(args.target_dir)
    if args.hf_upload_path:
        hub.check_can_push(args.hf_upload_path)
    job, chosen = _open(args)
    # verl's scripts run again into the same folder, but only a model from this run or tool goes.
    own = job.source.config_folder
    again = (target / hf_files.RECORD).exists() or (own and own.resolve() == target.resolve())
    destination = Destination(
        path=target, overwrite=args.overwrite or bool(again), fsync=args.fsync
    )
    with progress_bar("Merging") as progress:
        report = convert.run(
            job, chosen, destination, parse_size("2GB"), args.workers, progress, Group()
        )
    if job.plan and job.plan.adapter:
        folded = (
            "As from verl, these are the base weights, with the adapter in "
            f"{hf_files.ADAPTER_FOLDER}/. `unshard convert` folds it in."
        )
        report = replace(report, notes=(*report.notes, folded))
    if args.hf_upload_path:
        report = replace(report, url=convert.upload(report, args.hf_upload_path, not args.private))
    summarise(report, start)
    return 0


def test(args: Namespace) -> int:
    reference = as_dtype(stored_tensors(place(args.test_hf_dir)), BFLOAT16)
    plan = _open(args)[0].check_copies(args.workers)
    planned, notes = as_dtype(planned_tensors(plan), BFLOAT16), []
    if plan.adapter and not any(name.startswith(BESIDE) for name in reference):
        planned = {name: tensor for name, tensor in planned.items() if not name.startswith(BESIDE)}
        notes.append("The reference has no lora_adapter/, so only the base weights are compared.")
    # verl's own merger stores a tied head as well.
    embedding, head = (plan.source.roles.get(role, "") for role in ("embedding", "lm_head"))
    if plan.source.head == "lm" and head in reference and embedding in planned:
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


def _open(args: Namespace) -> tuple[Job, Options]:
    chosen = replace(options(args), dtype="bfloat16", lora="beside")
    chosen = replace(chosen, hf_config=chosen.hf_config or args.hf_model_path)
    job = open_job(open_save(args.local_dir), chosen, partial(equal, workers=args.workers))
    checkpoint = job.source.checkpoint
    if checkpoint.needs_spec != (args.backend == "megatron") and not checkpoint.exported:
        other = "megatron" if checkpoint.needs_spec else "fsdp"
        raise UnshardError(
            f"--backend is {args.backend}, but {checkpoint.path} is in the {checkpoint.format} "
            f"format. Use --backend {other}."
        )
    if job.plan and job.plan.model and job.plan.source.head == "lm":
        problems = job.findings.problems
        if args.is_value_model:
            problems.append(
                "--is-value-model is set, but the model has no value head. Leave it out."
            )
        if (
            args.tie_word_embedding
            and job.plan.source.roles.get("lm_head") in job.plan.model.tensors
        ):
            problems.append(
                "--tie-word-embedding is set, but the model has its own head. Leave it out."
            )
    return job, chosen
