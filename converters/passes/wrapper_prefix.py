"""Remove a training module's prefix by comparing names with those of the model's own folder.

`sources/find_model.py` removes such a prefix for the classes whose tensors unshard knows. For any
other class, the base or the folder of the config shows what the names should be.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names import transformers
from unshard.arch.names.adapters import factor_of, without_wrappers
from unshard.arch.names.tensor_names import class_tensors, classes_of
from unshard.converters.configs.hf_config import class_of
from unshard.converters.findings import Findings
from unshard.converters.gather.hf_names import HfNames
from unshard.converters.request import Request
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.find_model import the_model
from unshard.converters.sources.hf_folder import HfFolder
from unshard.converters.sources.trainer_state import looks_like_weights
from unshard.converters.storage.inputs import names_in


def without_wrapper_prefix(
    catalogue: Catalogue, base: Catalogue | None, request: Request, findings: Findings
) -> Catalogue:
    """Return a catalogue without the prefix that keeps its names from being the model's."""
    config, hf_class = request.config, class_of(request.config)
    if request.spec or catalogue.exported or class_tensors(hf_class, config):
        return catalogue
    has_adapters = any(factor_of(name, megatron=False) for name in catalogue.tensors)
    if has_adapters or not (theirs := _published_names(base, request)):
        return catalogue
    wanted = {*theirs, *map(HfNames.of(None, config).in_memory, theirs)}
    bare = {name: without_wrappers(name) for name in catalogue.tensors}
    prefixes = Counter(
        name.removesuffix(end) for name in bare.values() for end in _endings(name) if end in wanted
    )
    if "" in prefixes:
        return catalogue
    if not prefixes:
        endings = {end for name in wanted for end in _endings(name)}
        is_transformers = transformers.has_class(hf_class) and "auto_map" not in config
        if is_transformers and not base and endings.isdisjoint(bare.values()):
            findings.mismatch(
                f"none of the checkpoint's names ({listing(bare.values(), 2)}) is among those in "
                f"{request.config_folder}, so {hf_class} would get random weights"
            )
        return catalogue
    most = max(prefixes.values())
    prefix = the_model([each for each, count in prefixes.items() if count == most])
    if not all(name.startswith(prefix) for name in bare.values()) and _is_body(prefix, request):
        return catalogue
    own = {name: new.removeprefix(prefix) for name, new in bare.items() if new.startswith(prefix)}
    beside = [new for name, new in bare.items() if name not in own and looks_like_weights(new)]
    return replace(
        catalogue,
        tensors={new: catalogue.tensors[name] for name, new in own.items()},
        trained=catalogue.trained and {own[name] for name in catalogue.trained if name in own},
        others=[*catalogue.others, *dict.fromkeys(name.partition(".")[0] for name in beside)],
    )


def _is_body(prefix: str, request: Request) -> bool:
    """Tell whether a prefix is the one that the family's classes with a head give their body."""
    names = classes_of(request.config.get("model_type"))
    family = filter(None, (class_tensors(name, request.config) for name in names))
    return any(tensors.body == prefix for tensors in family)


def _published_names(base: Catalogue | None, request: Request) -> Collection[str]:
    if base:
        return base.tensors
    folder = request.config_folder
    with suppress(UnshardError):  # Nothing else needs those files, so they may be damaged.
        if folder and HfFolder.detect(folder, names_in(folder)):
            return HfFolder(folder).read(Hints(None, {})).tensors
    return ()


def _endings(name: str) -> Iterator[str]:
    """Yield a name, and then the name without its first step, its first two steps, and so on."""
    while name:
        yield name
        name = name.partition(".")[2]
