"""The modules that transformers keeps in fp32 when it loads a model in a 16-bit type."""

import json
import re
from collections.abc import Iterable
from importlib.resources import files


def kept_in_float32(model_types: Iterable[object], dtype: str) -> re.Pattern[str] | None:
    """Return a pattern that is found in the names of those tensors, as they are in memory.

    `model_types` are those of a config and of the configs inside it. `dtype` is the type that the
    model is loaded in.
    """
    if dtype not in ("bfloat16", "float16"):
        return None
    data = json.loads(files(__package__).joinpath("float32.json").read_text(encoding="utf-8"))
    entries = (data.get(str(model_type), {}) for model_type in model_types)
    globs = [
        glob for entry in entries for when in ("always", dtype) for glob in entry.get(when, ())
    ]
    return re.compile("|".join(glob.replace("*", ".*") for glob in globs)) if globs else None
