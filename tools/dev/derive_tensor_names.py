"""Derive arch/names/tensor_names.json from the installed transformers.

    python tools/dev/derive_tensor_names.py

Run this after derive_transformers.py. Each class is built without weights: with its default config,
and at a tiny size once for each value of each field that its constructors branch on. A tensor that
some of those models lack is optional.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import json
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.any_model import tiny_config, trained_classes
from unshard.arch.names.rewrites import renamed
from unshard.arch.names.tensor_names import model_types, pattern_of
from unshard.arch.names.transformers import facts, rewrites

DATA = Path(__file__).parents[2] / "arch" / "names" / "tensor_names.json"
_BRANCH = re.compile(
    r"^.*(?:\bif\b|elif|\[config\.|[<>=!]=| [<>%] |range\(|_types\[).*$", re.MULTILINE
)
_LAYER_TYPES = "full_attention", "linear_attention", "conv", "dense", "sparse"
"""A default config may have only one of the types of layer that its class can build."""


@functools.cache
def _branches(kind):
    """The lines of a module's constructor that choose between alternatives."""
    with contextlib.suppress(OSError, TypeError):
        return "\n".join(_BRANCH.findall(re.sub("#.*", "", inspect.getsource(kind.__init__))))
    return ""


def _other_values(name, value, branches):
    lines = [line for line in branches.splitlines() if re.search(rf"\b{name}\b", line)]
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        kinds = sorted({*value, *_LAYER_TYPES}) if "type" in name else []
        return [[each] * len(value) for each in kinds]
    if type(value) is int and name.endswith(("_layer_period", "_layer_offset")):
        return [0, 1]  # The config turns these into the types of its layers.
    if not lines or any(
        word in name for word in ("token_id", "hidden_size", "attention_heads", "hidden_layers")
    ):
        return []
    if isinstance(value, list) and all(type(each) is int for each in value):
        return [[], [0], [1, 2], [0, 1, 2, 3]]  # Lists of the layers that are of another kind.
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        is_count = re.search("dense|start|step|freq|expert|shared|interval", name)
        return [0, None, 1, 8] if is_count else [0, None]
    if isinstance(value, str):
        return sorted(set(re.findall(r'"([\w-]+)"', " ".join(lines))))
    return [8, True, [1]] if value is None else []


def _variants(fields, branches):
    for name, value in fields.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            others = _variants(value, branches)
        else:
            others = _other_values(name, value, branches) if name != "model_type" else ()
        yield from (fields | {name: other} for other in others if other != value)


def _default_config(kind):
    with contextlib.suppress(Exception):
        return kind.config_class()
    return None


def _built(kind, fields):
    with contextlib.suppress(Exception), torch.device("meta"):
        return kind(kind.config_class.from_dict(copy.deepcopy(fields)))
    return None


def _on_hub(name, table):
    parts = next(filter(None, (r.apply(name, once=True) for r in table.reshapes)), [name])
    return {pattern_of(renamed(part.replace("*", "0"), table.renames)) for part in parts}


def _patterns(model, table):
    """The Hub's names of the tensors that a model saves, and the others that it accepts."""
    saved, accepted = set(), set()
    shared = model.get_expanded_tied_weights_keys(all_submodels=True)
    lists = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_save
    unsaved = [pattern for patterns in lists for pattern in patterns or ()]
    by_pattern = {pattern_of(name): name for name in model.state_dict()}
    for name in by_pattern.values():
        is_optional = name in shared or name.endswith("bias")
        is_optional |= any(re.search(pattern, name) for pattern in unsaved)
        (accepted if is_optional else saved).update(_on_hub(name, table))
        accepted.add(pattern_of(renamed(name, table.renames)))
    return saved, accepted


def _matrices(model, table):
    """The Hub's names of the matrices that bitsandbytes quantises, leaves plain, or transposes."""
    found = defaultdict(set)
    spared = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    weights = ((path, getattr(each, "weight", None), each) for path, each in model.named_modules())
    matrices = {
        pattern_of(path): (path, module)
        for path, weight, module in reversed(list(weights))
        if getattr(weight, "ndim", 0) == 2
    }
    for path, module in matrices.values():
        is_linear = type(module) is torch.nn.Linear or isinstance(module, Conv1D)
        is_quantised = is_linear and should_convert_module(path, spared)
        names = _on_hub(f"{path}.weight", table)
        found["quantised" if is_quantised else "plain"] |= names
        if isinstance(module, Conv1D):
            found["conv1d"] |= names
    return found


def _has_hubs_names(model, table):
    """Whether the table gives the names that transformers saves. It may lack an encoder's rules."""
    if facts(type(model).__name__, None):
        return True
    held = model.state_dict()
    ours = set().union(*(_on_hub(name, table) for name in held))
    return ours.issuperset(map(pattern_of, revert_weight_conversion(model, held)))


def _modules(names):
    return " ".join(sorted(name.removesuffix(".weight") for name in names))


def entry(kind):
    """A class's parts and tensors. The tensors are grouped by the start of their names."""
    configs = [each.to_dict() for each in (tiny_config(kind), _default_config(kind)) if each]
    built = [(fields, model) for fields in configs if (model := _built(kind, fields)) is not None]
    if not built or (table := rewrites(kind.__name__, built[0][0])) is None:
        return None
    (fields, model), models = built[0], [model for _, model in built]
    kinds = {type(module) for each in models for module in each.modules()}
    branches = "\n".join(map(_branches, kinds))
    others = (_built(kind, variant) for variant in _variants(fields, branches))
    found, matrices = [], defaultdict(set)
    for each in itertools.chain(models, others):
        if each is not None:
            found.append(_patterns(each, table))
            for treatment, names in _matrices(each, table).items():
                matrices[treatment] |= names
    required = set.intersection(*(saved for saved, _ in found))
    groups = defaultdict(list)
    for name in sorted(set().union(*(saved | accepted for saved, accepted in found))):
        start, rest = re.fullmatch(
            r"(.*?\.#\.|(?:[^.]+\.){0,2}?(?=[^.]+\.[^.]+$)|)(.*)", name
        ).groups()
        groups[start].append(re.sub(r"\.weight$", ".", rest) + "?" * (name not in required))
    return {
        "model_type": model.config.model_type,
        "body": f"{model.base_model_prefix}." if model.base_model is not model else "",
        "parts": model_types(fields),
        "hubs_names": _has_hubs_names(model, table),
        "tensors": {start: " ".join(rests) for start, rests in groups.items()},
        "plain": _modules(matrices["plain"] - matrices["quantised"]),
        "conv1d": _modules(matrices["conv1d"]),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    entries = ((kind.__name__, entry(kind)) for kind in trained_classes())
    rows = [f'"{name}": {json.dumps(found)}' for name, found in entries if found]
    DATA.write_text("{\n" + ",\n".join(rows) + "\n}\n")
