"""`to-megatron`: a Hugging Face folder as a `torch_dist` checkpoint."""

from pathlib import Path

from unshard.arch import Spec, UnshardError
from unshard.converters import hub
from unshard.converters.catalogue import Replica
from unshard.converters.checks.copies import differing
from unshard.converters.plan.config import read_config
from unshard.converters.plan.plan import Plan
from unshard.converters.plan.promises import mtp_copies
from unshard.converters.plan.reverse import LayerKeys, megatron_entries
from unshard.converters.sources import HfFolder
from unshard.converters.team import Team
from unshard.converters.workers import Progress
from unshard.converters.writers import hf_files
from unshard.converters.writers.destination import Destination
from unshard.converters.writers.folder import Folder, publishing, record
from unshard.registry.converting import Report
from unshard.registry.lookup import get_spec, spec_for
from unshard.registry.opening import Location, Options, open_job, open_source

_CHUNK_HEADERS = 4096


def to_megatron(
    src: Location,
    dst: Location,
    *,
    arch: str | Spec | None,
    layer_keys: LayerKeys,
    overwrite: bool,
    fsync: bool,
    workers: int | None,
    progress: Progress | None,
) -> Report:
    source = open_source(hub.local_path(src, "the model", weights=True))
    if type(source.checkpoint) is not HfFolder:
        raise UnshardError(f"{src} is not a Hugging Face model. Run `unshard convert` on it first.")
    config = read_config(source.checkpoint.path)[1]
    if quantised := config.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else None
        raise UnshardError(
            f"{src} is quantised ({method or 'see its quantization_config'}), and Megatron trains "
            "unquantised weights. Dequantise it first, or use the model's bf16 release."
        )
    spec = spec_for(config) if arch is None else get_spec(arch)
    opened = open_job(source, Options(arch=arch or spec))
    plan = opened.job.check_data(workers)
    assert plan.model is not None
    entries = megatron_entries(plan, spec, layer_keys)
    try:
        from unshard.converters.writers.torch_dist import BACKENDS, write_torch_dist
    except ImportError:
        raise UnshardError("to-megatron needs torch (a CPU build will do). Install it.") from None
    folder = Folder(
        texts={
            "metadata.json": BACKENDS,
            f"huggingface/{hf_files.CONFIG}": plan.model.config,
            hf_files.RECORD: record(plan, opened.job.request, source_format=HfFolder.format),
        },
        copies={f"huggingface/{name}": path for name, path in opened.copies.items()},
    )
    parts = [part for entry in entries.values() for part in entry.parts.values()]
    size = sum(part.nbytes for part in parts)
    destination = Destination(
        path=Path(dst), overwrite=overwrite, fsync=fsync, inputs=opened.job.inputs()
    )
    with publishing(folder, destination, Team(), size + _CHUNK_HEADERS * len(parts)) as stage:
        write_torch_dist(stage, entries, workers=workers, fsync=fsync, progress=progress)
    return Report(
        source=source.checkpoint.path,
        format=HfFolder.format,
        output=destination.path,
        architecture=spec.hf_class(plan.head),
        tensors=len(entries),
        size=size,
        dtypes=tuple(sorted({part.dtype.name for part in parts})),
        files=tuple(destination.entries()),
        notes=(*opened.job.notes, *plan.notes, *_dropped_copies(plan, spec, workers)),
    )


def _dropped_copies(plan: Plan, spec: Spec, workers: int | None) -> list[str]:
    """Megatron's MTP layers use the model's own embedding and head."""
    assert plan.model is not None
    tensors = {output.name: output.tensor for output in plan.outputs}
    names = spec.role_names(plan.model.config)
    copies = [
        Replica(name, tensors.get(names[role], tensors[names["embedding"]]), tensors[name])
        for name, role in mtp_copies(plan.model.config, spec).items()
        if name in tensors
    ]
    return [
        f"{name} is left out, though it is not a plain copy." for name in differing(copies, workers)
    ]
