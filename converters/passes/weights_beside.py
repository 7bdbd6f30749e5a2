"""Apply the weights that a run trained whole and saved in a file beside its adapter."""

import logging
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.names import adapters
from unshard.converters.lora.frozen import are_copies
from unshard.converters.passes.inner_model import WholeModel
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import Tensors

log = logging.getLogger(__name__)


def with_weights_beside(catalogue: Catalogue, base: WholeModel | None) -> Catalogue:
    """Return an adapter's catalogue with the trained weights of the files beside it.

    A file that a known trainer writes is applied. So is any other file whose tensors the base all
    has, unless the file looks like another version of the model, such as an EMA. The files that
    are not applied stay in `others`, and leaving them out needs a flag.
    """
    if not catalogue.beside:
        return catalogue
    factors = filter(None, (adapters.factor_of(_bare(name), False) for name in catalogue.tensors))
    adapted = {factor.module for factor in factors}
    own = {_bare(name): tensor for name, tensor in catalogue.tensors.items()}
    tensors, applied = dict(catalogue.tensors), dict[str, Tensors]()
    held = dict(own)
    for file in sorted(catalogue.beside, key=_precedence):
        weights = _weights_in(catalogue.beside[file], adapted)
        if not _is_applied(file, weights, adapted, base):
            continue
        repeated = {_bare(name): t for name, t in weights.items() if _bare(name) in held}
        differing = [name for name, t in repeated.items() if not are_copies(t, held[name])]
        if differing and differing[0] in own and _stem(file) in adapters.TRAINED_FILES:
            raise UnshardError(
                f"{file} and the adapter hold different values for {differing[0]}. They are from "
                "different saves; keep the files of one."
            )
        if not differing:
            applied[file] = {n: t for n, t in weights.items() if _bare(n) not in repeated}
            tensors |= applied[file]
            held |= {_bare(name): tensor for name, tensor in applied[file].items()}
    log.debug("Of the files beside the adapter, %s are applied.", list(applied))
    known = (file for file in catalogue.beside if _stem(file) in adapters.TRAINED_FILES)
    others = dict.fromkeys([*catalogue.others, *known])
    return replace(
        catalogue,
        tensors=tensors,
        beside=applied,
        others=[name for name in others if name not in applied],
        only_trained=catalogue.only_trained or bool(applied),
        notes=[
            *catalogue.notes,
            *(f"The trained weights in {file} are applied." for file in applied),
        ],
    )


def _bare(name: str) -> str:
    return adapters.in_bare_model(adapters.without_wrappers(name))


def _stem(file: str) -> str:
    return file.rpartition(".")[0]


def _precedence(file: str) -> tuple[int, str]:
    """Sort the known files first. LLaVA's projector file may be from the stage before the run."""
    known = adapters.TRAINED_FILES
    return known.index(_stem(file)) if _stem(file) in known else len(known), file


def _weights_in(tensors: Tensors, adapted: set[str]) -> Tensors:
    """Return a file's tensors without its copies of the adapter's own factors."""
    factors = {name: adapters.factor_of(_bare(name), False) for name in tensors}
    copies = {name for name, factor in factors.items() if factor and factor.module in adapted}
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def _is_applied(file: str, weights: Tensors, adapted: set[str], base: WholeModel | None) -> bool:
    names = [_bare(name).replace(adapters.UNTRAINED_COPY, ".") for name in weights]
    if _stem(file) in adapters.TRAINED_FILES:
        return base is None or base.has_room_for(names)
    # A file that holds an adapted weight may have the adapter merged in already.
    is_model = any(name.removesuffix(".weight") in adapted for name in names)
    if base is None or is_model or not names or adapters.OTHER_VERSION.search(file):
        return False
    return all(map(base.has, names))
