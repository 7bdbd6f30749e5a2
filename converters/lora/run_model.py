"""Tell which tensors the model in the trainer had, and what the trainer called them."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property

from unshard.arch.megatron.modules import MTP
from unshard.arch.names.adapters import HOLDS_TOWERS, THINKER, root_of, shared_projections
from unshard.arch.names.transformers import MTP_NAME, unbuilt_layers
from unshard.converters.configs.hf_config import language_config
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.tensors.lazy import Shape


class RunModel:
    """The model that PEFT adapted. It may be one part of the model that is written."""

    def __init__(self, model: HfModel, checkpoint: Contents) -> None:
        self._model, self._checkpoint = model, checkpoint
        language = language_config(model.config, model.spec)
        self._unbuilt = unbuilt_layers(language)
        self._shared = shared_projections(language)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of every tensor that is known, whether or not a source holds the tensor."""
        model = self._model
        shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
        if model.link_table:
            return {link.hf: link.hf_shape for link in model.link_table.links} | shapes
        if model.roles.get("embedding") in shapes and model.roles["score"] not in shapes:
            shapes.setdefault(model.roles["lm_head"], shapes[model.roles["embedding"]])
        return shapes

    @cached_property
    def transposed_towers(self) -> set[str]:
        """The lists of layers that are made of Conv1D modules, which are stored as `[in, out]`.

        The bias of a matrix that is not square shows that. PEFT goes by each layer's class, so
        the config's `fan_in_fan_out` proves nothing.
        """
        return {
            tower_of(name)
            for name, shape in self.shapes.items()
            if len(set(shape)) == 2
            and self.shapes.get(name.removesuffix("weight") + "bias") == shape[1:]
        }

    @cached_property
    def _roots(self) -> dict[str, str]:
        """The run's name for each root. The factors show it, whichever transformers the run had."""
        names, moves = self._model.names, self._checkpoint.moves
        roots = dict(moves)
        for root, module in {root_of(each): each for each in self._checkpoint.factors}.items():
            roots[root_of(names.in_memory(names.on_hub(f"{module}.weight")))] = moves.get(
                root, root
            )
        return roots

    def name_of(self, name: str) -> str:
        """Return the run's name for one of the Hub's tensors."""
        return with_root(self._model.names.in_memory(name), self._roots)

    def has(self, name: str) -> bool:
        """Tell whether the run's model had a tensor. A folder may hold some that no class loads."""
        model, moves = self._model, self._checkpoint.moves
        link = model.link(name)
        in_mtp = link and link.layer and link.layer.stack.endswith(MTP)
        if in_mtp or MTP_NAME.search(name) or name.startswith(self._unbuilt):
            return False
        if not name or name.endswith(self._shared):
            return False
        if not moves:
            return True
        if name == model.roles.get("lm_head"):
            return not self._checkpoint.lacks_head
        inner = tuple(f"{root.partition('.')[0]}." for root in moves)
        if self._checkpoint.lacks_head and not model.names.in_memory(name).startswith(inner):
            return False
        module = root_of(model.names.in_memory(name)).rpartition(".")[0]
        embedding = root_of(model.names.in_memory(model.roles.get("embedding", "")))
        if module == embedding.rpartition(".")[0]:
            return True
        if model.spec and any(fnmatchcase(name, glob) for glob in model.spec.hf_only):
            return False
        return any(
            new.startswith(THINKER) or HOLDS_TOWERS.search(old) for new, old in moves.items()
        )


def with_root(name: str, roots: Mapping[str, str]) -> str:
    """Replace the root of a name, if `roots` has another for it."""
    root = max((root for root in roots if f"{name}.".startswith(f"{root}.")), key=len, default="")
    return roots.get(root, root) + name.removeprefix(root)


def tower_of(name: str) -> str:
    """Return the list of layers that a tensor is in, or the whole name of any other tensor."""
    return re.split(r"\.\d+\.", name, maxsplit=1)[0]
