"""`load_model` and `load_tokenizer`: a checkpoint in transformers, with no weights written."""

import warnings
from contextlib import closing
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.loading import pretrained
from unshard.converters.loading.decoded import for_transformers
from unshard.converters.loading.description import description_of
from unshard.converters.options import ReadOptions, keywords_for
from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.reading.tensor_slice import TensorSlice, as_torch
from unshard.converters.storage.hf_files import is_tokenizer
from unshard.converters.storage.paths import Location, text_of
from unshard.registry.api.open import check_lora_mode, open_model, open_save, plan_model
from unshard.registry.plugins import registry

_AS_IN_TRANSFORMERS = {"keep": "auto", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
"""transformers' spelling of the values that `convert` takes for `dtype`."""


def load_model(src: Location, *, dtype: Any = "auto", **keywords: Any) -> Any:
    """Load a checkpoint as a transformers model, without converting it first.

    The model is the one that transformers would load from `convert`'s output, with its generation
    config. Each tensor is read when transformers asks for it, so the peak memory is that of the
    model and one tensor.

    Args:
        src: A run's folder, one save, or the folder with the shards, on a disk or at a URL.
        dtype: The type to load the model in, as for transformers (default: the checkpoint's).
        **keywords: The other reading options of `convert`, such as `base` and `hf_config`. Any
            other keyword, such as `device_map` or `attn_implementation`, goes to transformers.

    Example:
        model = load_model("run/global_step_100", dtype="bfloat16", device_map="auto")
    """
    transformers = pretrained.import_transformers("load_model")
    options, keywords = _split(keywords)
    if taken := sorted({"config", "state_dict", "output_loading_info"} & keywords.keys()):
        raise UnshardError(
            f"load_model passes {taken[0]} to transformers itself. Leave it out. To use another "
            "config, give hf_config, or give single fields as keywords."
        )
    model = for_transformers(open_model(open_save(src), options), registry().schemes)
    kind = pretrained.class_for(model, bool(keywords.pop("trust_remote_code", False)))
    dtype = keywords.pop("torch_dtype", dtype)
    if isinstance(dtype, str):
        dtype = _AS_IN_TRANSFORMERS.get(dtype, dtype)
    with closing(ArrayReader(options.workers)) as reader:
        wrap = as_torch("cpu")
        state = {name: TensorSlice(tensor, reader, wrap) for name, tensor in model.tensors.items()}
        loaded, faults = pretrained.from_pretrained(kind, model, state, dtype, **keywords)
        reader.finish()
    model.require_unchanged()
    findings, unused = model.findings, {"unexpected": faults.pop("unexpected")}
    way_out = f"Check the config, and that transformers {transformers.__version__} has this model."
    findings.problems += (f"{t}. {way_out}" for t in pretrained.described_faults(faults, src))
    for text in pretrained.described_faults(unused, src):
        findings.drop(f"The model would lack trained weights, since {text}.")
    findings.refuse()
    for note in findings.remarks:
        warnings.warn(note, stacklevel=2)
    loaded.name_or_path = loaded.config.name_or_path = text_of(src)
    return loaded


def load_tokenizer(src: Location, **keywords: Any) -> Any:
    """Load the tokenizer that `convert` would put beside a checkpoint's weights.

    Args:
        src: A run's folder, one save, or the folder with the shards, on a disk or at a URL.
        **keywords: The reading options of `convert`, such as `base` and `hf_config`. Any other
            keyword, such as `padding_side`, goes to transformers' `AutoTokenizer`.

    Example:
        tokenizer = load_tokenizer("run/global_step_100")
    """
    transformers = pretrained.import_transformers("load_tokenizer")
    options, keywords = _split(keywords)
    model = plan_model(open_save(src), options)
    if not any(map(is_tokenizer, model.side_files)):
        raise UnshardError(
            f"{src} has no tokenizer with it. Give the folder or Hub id of a model that has this "
            "one's tokenizer as hf_config."
        )
    with description_of(model) as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **keywords)
    tokenizer.name_or_path = text_of(src)
    return tokenizer


def _split(keywords: dict[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Sort keywords into unshard's reading options and those that are for transformers."""
    ours = keywords_for(ReadOptions, keywords)
    options = ReadOptions(**ours)
    check_lora_mode(options, whole_model=True)
    return options, {name: v for name, v in keywords.items() if name not in ours}
