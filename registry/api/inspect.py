"""`inspect`: what a checkpoint holds and what it would become, from its metadata alone."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from unshard.arch import Spec
from unshard.arch.megatron.settings import PARALLEL_SIZES, SIZES
from unshard.converters.findings import Findings, Problems
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, flag_name, flags_of, takes
from unshard.converters.read_model import read_model
from unshard.converters.request import Request
from unshard.converters.runs.save import Save
from unshard.converters.sources.catalogue import Hints
from unshard.converters.storage.paths import Location, text_of
from unshard.converters.tensors.computed import Computed, window
from unshard.converters.tensors.lazy import Blob, LazyTensor, unread
from unshard.converters.writers.new_files import size_of
from unshard.registry.api import open as opening
from unshard.registry.api.resolve import resolve
from unshard.registry.detect_family import fitting_families

Facts = dict[str, Any]
_UNKNOWN = (
    *("format", "iteration", "producer", "base_model", "architecture", "class", "head"),
    *("adapters", "tensors", "size", "command", "command_to_fill_in"),
)


@takes(ReadOptions)
def inspect(src: Location, *, pieces: str | None = None, **options: Any) -> Facts:
    """Describe a checkpoint and the model that it would give, without reading a weight.

    The result is what `unshard inspect --json` prints. Whatever would stop a conversion is listed
    under `problems`, and is not raised.

    Args:
        src: A run's folder, one save, or the folder with the shards.
        pieces: A glob of output tensors. For each match, the byte ranges that fill it are listed.

    Example:
        facts = inspect("run/iter_0001000")
        print(facts["layout"], facts["problems"])
    """
    given, problems = ReadOptions(**options), Problems()
    facts: Facts = {"path": text_of(src), **dict.fromkeys(_UNKNOWN)}
    facts |= {"layout": {}, "sizes": {}, "dtypes": {}, "families": [], "notes": [], "losses": []}
    findings = opening.findings_for(given)
    with problems.collecting():
        save = opening.open_save(src)
        facts |= _of_run(save)
        request = model = None
        with problems.collecting():
            save, reading = opening.with_inner_adapter(save, _with_family(save, given, facts))
            request = resolve(save, reading, findings)
            spec = request.spec
            facts["architecture"] = spec.name if spec else request.config.get("model_type")
            _check_readable(request, findings)
            model = read_model(save, request, unread, findings)
        if request and model:
            facts |= _of_model(model, request.producer or save.producer, facts["layout"], pieces)
            opening.check_lora_options(model, given)
            findings.refuse()
            facts["command"] = _command(src, given, request)
        else:
            facts |= _as_stored(save, request, facts["layout"], problems)
            if lacking := _lacking(save, given, request):
                facts["command_to_fill_in"] = f"{_command(src, given, request)} {lacking}"
    facts |= {"notes": findings.remarks, "losses": findings.losses}
    facts["command"] = None if problems else facts["command"]
    return facts | {"problems": list(dict.fromkeys(problems))}


def _of_run(save: Save) -> Facts:
    run = save.settings
    sizes = {axis: run[name] for axis, name in PARALLEL_SIZES.items() if type(run.get(name)) is int}
    return {
        "path": str(save.checkpoint.path),
        "format": save.checkpoint.format,
        "iteration": save.iteration,
        "producer": save.producer,
        "base_model": save.base_model,
        "layout": sizes,
        "sizes": {name: run[name] for name in SIZES if type(run.get(name)) is int and run[name]},
    }


def _with_family(save: Save, options: ReadOptions, facts: Facts) -> ReadOptions:
    """Read a run that has no config as the family that fits it best, and list all that fit."""
    if options.arch or options.hf_config or options.base or save.config_folder:
        return options
    fitting = fitting_families(save)
    facts["families"] = [spec.name for spec in fitting]
    return replace(options, arch=next(iter(fitting), None))


def _check_readable(request: Request, findings: Findings) -> None:
    for path in request.side_files.values():
        with findings.problems.collecting():
            size_of(path)


def _of_model(
    model: HfModel, named: str | None, recorded: dict[str, int], pieces: str | None
) -> Facts:
    """Describe a model. `named` is the producer that the user or the run's files name."""
    origin, tensors = model.origin, model.all_tensors
    several = " or ".join(origin.producers) if 0 < len(origin.producers) < 4 else None
    facts: Facts = {
        "layout": {**recorded, **origin.parallel_sizes},
        "dtypes": dict(origin.dtypes),
        "class": model.hf_class,
        "producer": named if named in origin.producers else several,
        "head": model.head,
        "adapters": origin.adapted,
        "tensors": len(tensors),
        "size": model.size,
    }
    if pieces:
        chosen = (name for name in tensors if fnmatchcase(name, pieces))
        facts["pieces"] = {name: list(_sources("values", tensors[name])) for name in chosen}
    return facts


def _as_stored(
    save: Save, request: Request | None, recorded: dict[str, int], problems: Problems
) -> Facts:
    """Describe the tensors of a save that gives no model."""
    catalogue = save.read(Hints(request.spec, request.config) if request else Hints(None, {}))
    problems += catalogue.problems
    held = (catalogue.tensors, *(chunk.tensors for chunk in catalogue.chunks))
    counts = Counter(tensor.dtype.name for tensors in held for tensor in tensors.values())
    return {"layout": recorded | catalogue.parallel_sizes, "dtypes": dict(counts.most_common())}


def _lacking(save: Save, options: ReadOptions, request: Request | None) -> str | None:
    """Return the flag, with a placeholder, for a base or config that a save cannot do without."""
    if options.base or (request and request.base):
        return None
    has_config = request or options.hf_config or options.arch or save.config_folder
    if not has_config and not save.lora_records:
        return "--hf-config CONFIG"
    if options.lora == "adapter":
        return None if has_config else "--hf-config CONFIG"
    is_adapter_alone = request and save.checkpoint.adapter
    return "--base BASE" if is_adapter_alone or not has_config else None


def _command(src: Location, options: ReadOptions, request: Request | None) -> str:
    """Return the command line that converts the checkpoint with these options."""
    words = ["unshard", "convert", text_of(src), "DST"]
    if isinstance(options.arch, Spec):
        words += ["--spec", "FILE"]
    elif request and request.spec and (options.arch or request.config_derived):
        words += ["--arch", request.spec.name]
    for field, _ in flags_of(ReadOptions):
        value = getattr(options, field.name)
        if field.name != "arch" and value != field.default:
            words.append(flag_name(field.name))
            words += [] if value is True else [str(value)]
    return shlex.join(words)


def _sources(role: str, tensor: LazyTensor) -> Iterator[Facts]:
    """Describe the byte ranges that fill a tensor, through any arithmetic on them."""
    for piece in tensor.pieces:
        box, store, offset, strides = piece
        if isinstance(store, Computed):
            for inner, each in zip((role, *store.roles), store.inputs(window(piece)[0])):
                yield from _sources(inner, each)
            continue
        yield {
            "role": role,
            "box": [[side.start, side.stop, side.step] for side in box],
            "file": store.path if isinstance(store, Blob) else None,
            "byte": store.start + offset * tensor.dtype.size if isinstance(store, Blob) else None,
            "strides": list(strides) if store else None,
        }
