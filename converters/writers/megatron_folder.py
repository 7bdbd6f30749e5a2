"""Write a model as a Megatron checkpoint, in a folder that trainers can start from.

Megatron-LM follows a tracker file to a subfolder, while verl and `dist_checkpointing.load` read the
folder that they are given. The default layout serves both:

    latest_checkpointed_iteration.txt       says "release"
    release/                                the checkpoint
    .metadata, metadata.json, common.pt     the same checkpoint, with paths into release/
    huggingface/                            the config and the tokenizer
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from unshard.arch.language.variants import own_form, variants
from unshard.arch.megatron.modules import DECODER
from unshard.arch.megatron.settings import ZERO_CENTERED
from unshard.converters.configs.flags import advice
from unshard.converters.configs.to_run import as_arguments, run_settings
from unshard.converters.findings import Findings
from unshard.converters.gather.dist_keys import Entry, LayerKeys, to_keys
from unshard.converters.gather.from_hf import check_mtp_copies, megatron_tensors, shifted_norms
from unshard.converters.gather.hf_forms import form_of, in_form, recorded_form
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.gather.producers import producer_spec_for
from unshard.converters.gather.to_hf import link_table_for_hf
from unshard.converters.gc_pause import gc_paused
from unshard.converters.group import Group
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions
from unshard.converters.reading.workers import Progress
from unshard.converters.runs.folder_names import RELEASE, TRACKER
from unshard.converters.storage import hf_files
from unshard.converters.tensors.computed import shifted
from unshard.converters.tensors.lazy import Equal
from unshard.converters.writers.folder import Folder, write_folder
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.record import record
from unshard.converters.writers.report import Report
from unshard.converters.writers.torch_dist import BACKENDS, torch_dist_files

FolderLayout = Literal["all", "release", "bare"]

log = logging.getLogger(__name__)


def write_megatron(
    model: HfModel,
    options: ReadOptions,
    destination: Destination,
    producer: str | None,
    layout: FolderLayout,
    keys: LayerKeys,
    equal: Equal,
    progress: Progress | None,
) -> Report:
    """Write a model as a `torch_dist` checkpoint, in the form that `producer` builds it."""
    findings = model.findings
    if model.value_head:
        findings.drop("Megatron's language model has no place for this policy's value head.")
    link_table, producer = _link_table(model, producer, findings)
    entries = _entries(model, link_table, keys, equal, findings)
    findings.refuse()
    # No tensor shows these, and `convert` needs them to read the folder back.
    conventions = {
        ZERO_CENTERED: link_table.zero_centered,
        "rotary_interleaved": link_table.spec.language.rotary_interleaved,
    }
    for_convert = {"producer": producer, **recorded_form(link_table.spec)}
    inside = "" if layout == "bare" else f"{RELEASE}/"
    args = _arguments(link_table, model, entries, conventions, findings) if inside else None
    folder = Folder(
        shards=torch_dist_files(entries, args, inside, at_top=layout == "all"),
        texts={
            f"{inside}metadata.json": BACKENDS,
            f"{inside}transformer_config.json": conventions | for_convert,
            f"huggingface/{hf_files.CONFIG}": model.config,
            hf_files.RECORD: record(model, replace(options, producer=producer)),
        },
        copies={f"huggingface/{name}": path for name, path in model.side_files.items()},
    )
    if layout == "all":
        folder.texts["metadata.json"] = BACKENDS
    if inside:
        folder.texts[TRACKER] = RELEASE
    else:
        findings.notes.append(
            "This folder is only for verl and dist_checkpointing.load. Megatron-LM would ignore "
            "it and train from random weights: for that, leave out `--layout bare`."
        )
    log.debug("Writing %d keys for %s, in the layout %r", len(entries), producer, layout)
    parts = [part for entry in entries.values() for part in entry.parts.values()]

    def check_copies() -> None:
        check_mtp_copies(model.tensors, link_table.spec, model.config, equal, findings)
        findings.refuse()

    write_folder(model, folder, destination, Group(), options.workers, progress, check_copies)
    return Report(
        source=model.origin.path,
        format=model.origin.format,
        output=destination.path,
        architecture=link_table.spec.hf_class(model.head),
        tensors=len(entries),
        size=sum(part.nbytes for part in parts),
        dtypes=tuple(sorted({part.dtype.name for part in parts})),
        files=tuple(destination.entries()),
        notes=tuple(findings.remarks),
        losses=tuple(findings.losses),
    )


@gc_paused()
def _link_table(model: HfModel, producer: str | None, findings: Findings) -> tuple[LinkTable, str]:
    """Return the links of the model as the producer builds it, and the producer's name."""
    assert model.spec and model.link_table
    spec, config, hf_form = model.spec, model.config, form_of(model.link_table.spec)
    findings.problems += spec.unmet_needs(config)
    findings.problems.refuse()
    chosen = producer_spec_for(spec, config, producer)
    if producer is None and len(variants(spec)) > 1:
        findings.notes.append(
            f"Libraries build {spec.name} in different ways. This checkpoint is for "
            f"{' or '.join(chosen.producers)}, and --producer chooses another."
        )
    # The model was read by the spec's own rules. Most producers build exactly that form.
    link_table = model.link_table
    if chosen.spec is not own_form(spec):
        shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
        link_table = link_table_for_hf(in_form(chosen.spec, hf_form), config, model.head, shapes)
    return link_table, producer or chosen.producers[0]


@gc_paused()
def _entries(
    model: HfModel, link_table: LinkTable, keys: LayerKeys, same: Equal, findings: Findings
) -> Mapping[str, Entry]:
    """Return the model's tensors in Megatron's form, under the keys of `torch_dist`."""
    assert model.spec is not None
    tensors = megatron_tensors(model.tensors, model.spec, model.config, link_table, findings)
    if link_table.zero_centered:
        findings.notes.append(
            "The norms are zero-centred: build the model with layernorm_zero_centered_gamma."
        )
    back = ((s, shifted(s.name, tensors[s.name], -s.by)) for s in shifted_norms(tensors))
    if not all(same(again, shift.source) for shift, again in back):
        findings.leave_out(
            "The norms that HF stores as plain scales are rounded by subtracting one."
        )
    return to_keys(
        tensors, {name: links[0] for name, links in link_table.by_megatron.items()}, keys
    )


def _arguments(
    link_table: LinkTable,
    model: HfModel,
    entries: Mapping[str, Entry],
    conventions: dict[str, bool],
    findings: Findings,
) -> dict[str, Any]:
    """Return the arguments to record, and note the flags that Megatron-LM needs besides."""
    links = [found[0] for found in link_table.by_megatron.values()]
    stacked = not any(f"{DECODER}.0." in key for key in entries)
    args = as_arguments(run_settings(link_table.spec, model.config, links, stacked) | conventions)
    if told := advice(args, links):
        findings.notes.append(told)
    return args
