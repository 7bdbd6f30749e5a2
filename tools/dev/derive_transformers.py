"""Derive arch/names/transformers.json from the installed transformers.

    python tools/dev/derive_transformers.py

Each generating class is built without weights, and asked how it would save itself.
"""

import json
import re
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers import conversion_mapping
from transformers import core_model_loading as loading
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.any_model import generating_classes, tiny_config
from unshard.arch.names.rewrites import renamed
from unshard.arch.names.transformers import from_tables

DATA = Path(__file__).parents[2] / "arch" / "names" / "transformers.json"
STAY_STACKED = "qwen3_5_moe_text", "qwen4_exp_text", "qwen4_moe_text"
"""The Hub has their experts stacked, though a fresh model saves them one by one."""


class Unsupported(Exception):
    pass


def _rows(transform, steps=()):
    """One row for each pattern, the longest first, matching as transformers does."""
    names = [name.replace("\\.", ".") for name in transform.target_patterns]
    if offset := getattr(transform, "offset", 0):
        names = [name.replace("\\1", f"\\1{offset:+}") for name in names]
    patterns = sorted(enumerate(transform.source_patterns), key=lambda item: -len(item[1]))
    for index, pattern in patterns:
        pattern = pattern.replace("*.", r".*\.") + r"(?!\w)" * bool(re.search(r"[^\W_]$", pattern))
        own = [[*step, index, len(patterns)] if step[0] == "join" else step for step in steps]
        yield [pattern, names, own] if steps else [pattern, names[:1]]


def _step(operation):
    match type(operation).__name__, vars(operation):
        case "Chunk", {"dim": axis, "num_shards_attribute": None}:
            return ["split", axis]
        case "Concatenate", {"dim": axis, "num_shards_attribute": None}:
            return ["join", axis]
        case "SplitModulelist", {"dim": 0}:
            return ["unstack"]
        case "Transpose", {"dim0": first, "dim1": second}:
            return ["swap", first, second]
        case "Interleave", {"dim": axis, "inverse": inverse}:
            return ["pair" if inverse else "unpair", axis]
        case "Inkling2UnpadVocab", {"inverse": True}:
            return ["pad"]
        case "PermuteForRope", {
            "subconfig_key": "vision_config",
            "inverse": True,
            "permute_layer_names": ["q_proj", "k_proj"],
        }:
            return ["pair_qk"]
    return ["unknown"]


def _table(key, transforms):
    table = {"reshapes": [], "renames": [], "loads": []}
    for transform in transforms:
        kind, back = type(transform).__name__, transform.reverse_transform()
        if kind == "WeightConverter":
            steps = [_step(op) for op in back.operations]
            # unshard joins Q, K and V first, and then reorders the rows of Q and K.
            steps.sort(key=lambda step: step[0] == "pair_qk")
            if key not in STAY_STACKED or ["unstack"] not in steps:
                table["reshapes"][:0] = _rows(back, steps)
        elif kind in ("WeightRenaming", "Inkling2IndexOffsetWeightRename", "PrefixChange"):
            table["loads"] += _rows(transform)
            # Prefixes are put back only if the loaded files had them, as the Hub's towers do.
            if kind != "PrefixChange" or transform.prefix_to_remove == "vision_model":
                table["renames"][:0] = _rows(back)
        else:
            raise Unsupported
    return table


def rewrites():
    found = {}
    for key, transforms in conversion_mapping._build_checkpoint_conversion_mapping().items():
        try:
            found[key] = _table(key, transforms)
        except (Unsupported, NotImplementedError, ValueError):
            found[key] = None
    del found["legacy"]
    return found


def _path(config, wanted):
    """The names that lead from a config to one inside it."""
    for name in config.sub_configs:
        inner = getattr(config, name, None)
        if inner is wanted:
            return [name]
        if inner is not None and (rest := _path(inner, wanted)):
            return [name, *rest]
    return None


def _uses(model, tables):
    """Each part's prefixes, its key among the tables, and the path of its config."""
    seen = {}
    for name, module in model.named_modules():
        if not isinstance(module, transformers.PreTrainedModel):
            continue
        kind, model_type = type(module).__name__, module.config.model_type
        key = kind if kind in tables else model_type
        if any(not outer or name.startswith(f"{outer}.") for outer in seen.get(key, ())):
            continue
        path = _path(model.config, module.config) if key == model_type else None
        if key in tables or path:
            seen.setdefault(key, []).append(name)
            scope = name.removeprefix(model.base_model_prefix).removeprefix(".")
            starts = (
                ".".join(filter(None, (base, scope))) for base in (model.base_model_prefix, "")
            )
            yield [[start and f"{start}." for start in starts] if name else [""], key, path]


def _name_of(model, getter):
    try:
        module = getter()
    except (AttributeError, NotImplementedError):
        return None
    names = (name for name, each in model.named_modules(remove_duplicate=False) if each is module)
    name = next(names, None)
    return f"{name}.weight" if name and f"{name}.weight" in model.state_dict() else None


def _loads(model, uses, tables):
    """Whether transformers would put each tensor back, given the name that unshard writes.

    For a few classes, `save_pretrained` makes a change twice, which only a legacy rule undoes.
    """
    found = from_tables(tables, [use[:2] for use in uses])
    if found is None:
        return False
    held = model.state_dict()
    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    kinds = loading.WeightRenaming, loading.WeightConverter
    renamings, converters = ([t for t in transforms if isinstance(t, kind)] for kind in kinds)
    for name in {re.sub(r"\d+", "0", name): name for name in held}.values():
        saved = renamed(name, found.renames)
        if saved != renamed(renamed(name, found.to_stored, once=True), found.renames):
            return False
        back, _ = loading.rename_source_key(
            saved, renamings, converters, model.base_model_prefix, held
        )
        if name not in (saved, back) and not any(r.apply(name) for r in found.reshapes):
            return False
    return True


def _sound_uses(model, tables):
    """Two parts may both make one change, and the inner one is then left out."""
    uses = list(_uses(model, tables))
    fewer = (uses[:at] + uses[at + 1 :] for at in range(1, len(uses)) if uses[at][1] in tables)
    return next((some for some in (uses, *fewer) if _loads(model, some, tables)), None)


def _entry(kind, tables):
    default = kind.config_class()
    for config in tiny_config(kind), default:
        try:
            with torch.device("meta"):
                model = kind(config)
        except Exception:
            continue
        shared = model.get_expanded_tied_weights_keys(all_submodels=True)
        embedding = _name_of(model, model.get_input_embeddings)
        head = _name_of(model, model.get_output_embeddings)
        # A layer's number depends on the config.
        copies = {
            a: b for a, b in sorted(shared.items()) if a != head and not re.search(r"\.\d+\.", a)
        }
        return {
            "model_type": default.model_type,
            "embedding": copies.get(embedding, embedding),
            "head": head,
            "tied": bool(getattr(default, "tie_word_embeddings", False)),
            **({"copies": copies} if copies else {}),
            "uses": _sound_uses(model, tables),
        }
    return None


def derive():
    tables, classes = rewrites(), {}
    for kind in generating_classes():
        try:
            classes[kind.__name__] = _entry(kind, tables)
        except Exception:  # Its config has no defaults, or needs a library that is not installed.
            classes[kind.__name__] = None
    classes = {name: entry for name, entry in classes.items() if entry}
    mappings = (
        value for name, value in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES")
    )
    names = {
        n
        for mapping in mappings
        for n in mapping.values()
        if isinstance(n, str) and "Config" not in n
    }
    return {
        "version": transformers.__version__,
        "classes": classes,
        "other_classes": sorted(names - classes.keys()),
        "rewrites": tables,
    }


def as_text(data):
    """A line for each class and table, so that a new release makes a readable difference."""

    def section(value):
        if isinstance(value, dict):
            rows = (f"{json.dumps(key)}: {json.dumps(value[key])}" for key in sorted(value))
            return "{\n" + ",\n".join(rows) + "\n}"
        return json.dumps(value, indent=0)

    return "{\n" + ",\n".join(f'"{key}": {section(value)}' for key, value in data.items()) + "\n}\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    DATA.write_text(as_text(derive()))
