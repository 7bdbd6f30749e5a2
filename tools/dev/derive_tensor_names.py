"""Derive arch/names/tensor_names.json from the installed transformers.

    python tools/dev/derive_tensor_names.py

Run this after derive_transformers.py. Each class is built without weights, once for each value of
each field that its constructors branch on. A tensor that some of those models lack is optional.
"""

import contextlib
import copy
import functools
import inspect
import json
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.any_model import generating_classes, tiny_config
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


def _built(kind, fields):
    with contextlib.suppress(Exception), torch.device("meta"):
        return kind(kind.config_class.from_dict(copy.deepcopy(fields)))
    return None


def _patterns(model, table):
    """The Hub's names of the tensors that a model saves, and the others that it accepts."""
    saved, accepted = set(), set()
    shared = model.get_expanded_tied_weights_keys(all_submodels=True)
    lists = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_save
    unsaved = [pattern for patterns in lists for pattern in patterns or ()]
    by_pattern = {pattern_of(name): name for name in model.state_dict()}
    for name in by_pattern.values():
        parts = next(filter(None, (r.apply(name, once=True) for r in table.reshapes)), [name])
        names = {pattern_of(renamed(p.replace("*", "0"), table.renames)) for p in parts}
        is_optional = name in shared or name.endswith("bias")
        is_optional |= any(re.search(pattern, name) for pattern in unsaved)
        (accepted if is_optional else saved).update(names)
        accepted.add(pattern_of(renamed(name, table.renames)))
    return saved, accepted


def entry(kind):
    """A class's parts and tensors. The tensors are grouped by the start of their names."""
    if not facts(kind.__name__, None) or not (config := tiny_config(kind)):
        return None
    fields = config.to_dict()
    table, model = rewrites(kind.__name__, fields), _built(kind, fields)
    if table is None or model is None:
        return None
    branches = "\n".join(_branches(each) for each in {type(m) for m in model.modules()})
    others = (_built(kind, variant) for variant in _variants(fields, branches))
    found = [_patterns(each, table) for each in (model, *others) if each is not None]
    required = set.intersection(*(saved for saved, _ in found))
    groups = defaultdict(list)
    for name in sorted(set().union(*(saved | accepted for saved, accepted in found))):
        start, rest = re.fullmatch(
            r"(.*?\.#\.|(?:[^.]+\.){0,2}?(?=[^.]+\.[^.]+$)|)(.*)", name
        ).groups()
        groups[start].append(re.sub(r"\.weight$", ".", rest) + "?" * (name not in required))
    tensors = {start: " ".join(rests) for start, rests in groups.items()}
    return {"parts": model_types(fields), "tensors": tensors}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    entries = ((kind.__name__, entry(kind)) for kind in generating_classes())
    rows = [f'"{name}": {json.dumps(found)}' for name, found in entries if found]
    DATA.write_text("{\n" + ",\n".join(rows) + "\n}\n")
