"""Naming the modules that stay plain, as transformers, vLLM and SGLang each call them.

A loader builds every module that the config does not list as a quantised one. SGLang then leaves
that module's scales unfilled, with no error. The loaders put their own prefixes before a model's
layers and towers, so the lists have whole names, and also steps that count anywhere in a name.
"""

import re
from collections.abc import Collection, Iterator
from itertools import filterfalse, islice

from unshard.arch.names import servers
from unshard.converters.hf_model import HfModel
from unshard.converters.quant.choose import fusions, module_of
from unshard.converters.quant.scheme import Scheme
from unshard.converters.tensors.lazy import Tensors

_EXPERT = re.compile(r"(?<=experts)\.\d+\.")
_LAYER = re.compile(r"(?<![^.])(\w+\.\d+\.)([^\d].*)")


def plain_entries(
    scheme: Scheme, model: HfModel, tensors: Tensors, chosen: Collection[str]
) -> list[str]:
    """Return the entries for a config's lists of plain modules. `chosen` are the other tensors."""
    names = [name for name, t in tensors.items() if len(t.shape) > 1 and name not in chosen]
    # A tied head has no tensor, but it is still a module that loaders would quantise.
    names += filter(None, [model.roles.get("lm_head")])
    # All experts of a layer have the same names but for their numbers, so one stands for them.
    quantised = _modules(model, {_EXPERT.sub(".0.", name) for name in chosen})
    text = "".join(f".{module}.\n" for module in quantised)

    def covers_quantised(entry: str) -> bool:
        return f"{entry}." in text  # transformers matches even half a step at an entry's start.

    parts = model.spec.parts if model.spec else ()
    towers = {root for part in parts if part.hf for root in _roots(model, part.hf)}
    in_towers = tuple(f"{root}." for root in towers)
    whole: set[str] = set()
    anywhere: set[str] = set()
    for root in towers:  # The tower's own name is the first step that the language model lacks.
        steps = (s for s in root.split(".") if s.isidentifier() and s not in servers.PREFIXES)
        anywhere.update(islice(filterfalse(covers_quantised, steps), 1))
    for module in _modules(model, names):
        whole.add(module)
        if module.startswith(in_towers):
            parent, _, child = module.rpartition(".")
            whole.add(f"{parent}.{servers.TOWER_MODULES.get(child, child)}")
        elif (found := _LAYER.search(module)) and not _EXPERT.search(module):
            anywhere.add(found[0] if covers_quantised(found[2]) else found[2])
    return [
        *sorted(entry for entry in whole | towers if entry and not covers_quantised(entry)),
        *(
            entry
            for steps in sorted(anywhere)
            if not covers_quantised(steps)
            for entry in scheme.entries_for(steps)
        ),
    ]


def _roots(model: HfModel, module: str) -> set[str]:
    return {module, module_of(model.names.in_memory(f"{module}.weight"))}


def _modules(model: HfModel, tensors: Collection[str]) -> set[str]:
    """Return every name that some loader has for the modules of these tensors."""
    names = {form for name in tensors for form in (name, model.names.in_memory(name))}
    modules = {module for name in names for module in _own_modules(name)}
    for fusion, parts in fusions(name for name in names if not _EXPERT.search(name)):
        if len(parts) > 1:
            modules.update(f"{module_of(module_of(parts[0]))}.{name}" for name in fusion.names)
    return modules


def _own_modules(name: str) -> Iterator[str]:
    module, _, last = name.rpartition(".")
    yield module
    if expert := _EXPERT.search(module):
        yield module[: expert.start()]  # The experts of a layer load as one module.
    elif last in servers.STACKS:
        # Servers ask about a layer's experts under the names of its first expert's matrices.
        yield from (f"{module}.0.{part}_proj" for part in ("gate", "up", "down"))
