"""A model as a Megatron checkpoint: its `torch_dist` files, and what trainers want around them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from unshard.arch.language.variants import variants
from unshard.arch.megatron.modules import DECODER
from unshard.arch.megatron.settings import ZERO_CENTERED
from unshard.converters.checks.copies import equal
from unshard.converters.configs.flags import advice
from unshard.converters.configs.to_run import as_arguments, run_settings
from unshard.converters.findings import Findings
from unshard.converters.gather.dist_keys import Entry, LayerKeys, to_keys
from unshard.converters.gather.from_hf import megatron_tensors, shifted_norms
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.gather.producers import producer_spec_for
from unshard.converters.gather.to_hf import whole_links
from unshard.converters.gc_pause import gc_paused
from unshard.converters.group import Group
from unshard.converters.job import Job
from unshard.converters.plan import Output, Plan
from unshard.converters.reading.workers import Progress
from unshard.converters.request import Equal
from unshard.converters.runs.folder_names import TRACKER
from unshard.converters.storage import hf_files
from unshard.converters.tensors.computed import shifted
from unshard.converters.writers.folder import Folder, record
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.report import Report
from unshard.converters.writers.torch_dist import BACKENDS, torch_dist_files

FolderLayout = Literal["bare", "release"]


def write_megatron(
    job: Job,
    destination: Destination,
    producer: str | None,
    layout: FolderLayout,
    keys: LayerKeys,
    workers: int | None,
    progress: Progress | None,
) -> Report:
    plan, findings = job.checked(), job.findings
    assert plan.model and plan.source.spec
    link_table, producer = _link_table(plan, plan.model, producer, findings)
    entries = _entries(plan.model, link_table, keys, partial(equal, workers=workers), findings)
    # No tensor shows these, and `convert` needs them to read the folder back.
    conventions = {
        ZERO_CENTERED: link_table.zero_centered,
        "rotary_interleaved": link_table.spec.language.rotary_interleaved,
    }
    inside = "release/" if layout == "release" else ""
    made = record(
        plan, job.request, {"producer": producer}, source_format=job.source.checkpoint.format
    )
    args = _arguments(link_table, plan.model, entries, conventions, findings) if inside else None
    folder = Folder(
        shards=torch_dist_files(entries, args, inside),
        texts={
            f"{inside}metadata.json": BACKENDS,
            f"{inside}transformer_config.json": conventions | {"producer": producer},
            f"huggingface/{hf_files.CONFIG}": plan.model.config,
            hf_files.RECORD: made,
            **({TRACKER: "release"} if inside else {}),
        },
        copies={f"huggingface/{name}": path for name, path in job.side_files.items()},
    )
    if not inside:
        findings.notes.append(
            "This folder suits verl and dist_checkpointing.load. Megatron-LM's --load and "
            "Megatron-Bridge's pretrained_checkpoint need `--layout release`."
        )
    parts = [part for entry in entries.values() for part in entry.parts.values()]
    job.write(folder, replace(destination, inputs=job.inputs()), Group(), workers, progress)
    return Report(
        source=job.source.checkpoint.path,
        format=job.source.checkpoint.format,
        output=destination.path,
        architecture=link_table.spec.hf_class(plan.source.head),
        tensors=len(entries),
        size=sum(part.nbytes for part in parts),
        dtypes=tuple(sorted({part.dtype.name for part in parts})),
        files=tuple(destination.entries()),
        notes=tuple(findings.remarks),
        losses=tuple(findings.lost),
    )


@gc_paused()
def _link_table(
    plan: Plan, model: Output, producer: str | None, findings: Findings
) -> tuple[LinkTable, str]:
    assert plan.source.spec is not None
    spec, config = plan.source.spec, model.config
    findings.problems += spec.unmet_needs(config)
    findings.problems.refuse()
    chosen = producer_spec_for(spec, config, producer)
    if producer is None and len(variants(spec)) > 1:
        findings.notes.append(
            f"Producers build {spec.name} differently. This is for "
            f"{' or '.join(chosen.producers)}; "
            "--producer chooses another."
        )
    links = chosen.spec.links(
        config | {"num_labels": len(config.get("id2label") or ())}, plan.source.head
    )
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    link_table = LinkTable(chosen.spec, [*links, *whole_links(chosen.spec, config, shapes)], {})
    return link_table, producer or chosen.producers[0]


@gc_paused()
def _entries(
    model: Output, link_table: LinkTable, keys: LayerKeys, same: Equal, findings: Findings
) -> Mapping[str, Entry]:
    tensors = megatron_tensors(model, link_table, same, findings)
    if link_table.zero_centered:
        findings.notes.append(
            "Its norms are zero-centred: build the model with layernorm_zero_centered_gamma."
        )
    back = ((s, shifted(s.name, tensors[s.name], -s.by)) for s in shifted_norms(tensors))
    if not all(same(again, shift.source) for shift, again in back):
        findings.lose("The norms that HF stores as plain scales are rounded by subtracting one.")
    return to_keys(
        tensors, {name: links[0] for name, links in link_table.by_megatron.items()}, keys
    )


def _arguments(
    link_table: LinkTable,
    model: Output,
    entries: Mapping[str, Entry],
    conventions: dict[str, bool],
    findings: Findings,
) -> dict[str, Any]:
    links = [found[0] for found in link_table.by_megatron.values()]
    stacked = not any(f"{DECODER}.0." in key for key in entries)
    args = as_arguments(run_settings(link_table.spec, model.config, links, stacked) | conventions)
    if told := advice(args, links):
        findings.notes.append(told)
    return args
