"""Writes arch/names/float32.json: the modules that transformers loads in fp32 under another dtype.

python tools/dev/derive_float32.py
"""

import json
import warnings
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import transformers

DATA = Path(__file__).parents[2] / "arch" / "names" / "float32.json"
ATTRIBUTES = {"always": "_keep_in_fp32_modules_strict", "float16": "_keep_in_fp32_modules"}


def model_classes():
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        if "_keep_in_fp32_modules" in path.read_text(encoding="utf-8"):
            module = import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for kind in vars(module).values():
                if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                    yield kind


def derive():
    found = defaultdict(lambda: defaultdict(set))
    for kind in model_classes():
        for when, attribute in ATTRIBUTES.items():
            model_type = getattr(kind.config_class, "model_type", None)
            if model_type and (patterns := getattr(kind, attribute)):
                found[model_type][when].update(patterns)
    return {
        model_type: {when: sorted(patterns) for when, patterns in sorted(found[model_type].items())}
        for model_type in sorted(found)
    }


def as_text(data):
    """Give each model type a line, so that a new release makes a readable difference."""
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    DATA.write_text(as_text(derive()))
