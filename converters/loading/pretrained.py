"""Building a transformers model from a lazy one. transformers' own loader renames and fuses."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.transformers import MTP_NAME, unbuilt_layers
from unshard.converters.configs.hf_config import with_floats
from unshard.converters.hf_model import HfModel
from unshard.converters.loading.description import description_of
from unshard.converters.storage import hf_files

_GENERATION = "generation_config.json"
_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def import_transformers(needed_for: str) -> Any:
    """Return the transformers module, or say what needs it if it or torch is not installed."""
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise UnshardError(
            f"{needed_for} needs torch and transformers ({error}). Install them, or unshard's "
            "`logits` extra."
        ) from None
    return transformers


@contextmanager
def quiet_transformers(needed_for: str) -> Iterator[None]:
    """Keep transformers' warnings and progress bars out of the block's output."""
    logging = import_transformers(needed_for).utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def loads_lazily() -> bool:
    """Tell whether transformers takes tensors that have not been read yet, as it does from 5 on."""
    import transformers

    return not transformers.__version__.startswith("4.")


def model_class(name: str | None) -> Any:
    """Return one of transformers' own classes. Code that came with a model is never run."""
    import transformers

    found = getattr(transformers, name or "", None)
    if not hasattr(found, "config_class"):
        raise UnshardError(
            f"transformers {transformers.__version__} has no {name or 'class for this config'}, "
            "and unshard runs no remote code unless load_model is given trust_remote_code=True. "
            "Upgrade transformers, or load the model yourself."
        )
    return found


def class_for(model: HfModel, trust_remote_code: bool = False) -> Any:
    """Return the class that a model's config names, or else its model type's language model."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model.is_adapter:
        raise UnshardError(
            "the checkpoint is an adapter, and a whole model is needed. Merge it into its base."
        )
    name = model.hf_class or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.get("model_type"))
    remote = (str(code) for code in (model.config.get("auto_map") or {}).values())
    if trust_remote_code and (code := next((c for c in remote if c.endswith(f".{name}")), None)):
        with description_of(model) as folder:
            return get_class_from_dynamic_module(code, folder)
    return model_class(name)


def from_pretrained(
    kind: Any, model: HfModel, state: Mapping[str, Any], dtype: Any, **keywords: Any
) -> tuple[Any, dict[str, list[str]]]:
    """Load `state` into a new model of class `kind`, and say which keys did not fit.

    The values of `state` are indexed with `[...]`, one at a time, when transformers needs them.
    The keywords are those of transformers' `from_pretrained`. The second result lists the
    `missing`, `unexpected` and `mismatched` keys.
    """
    from transformers import GenerationConfig

    # transformers 5 saves infinity in a form of its own, and decodes it only from a file.
    fields = with_floats(model.config)
    config, keywords = kind.config_class.from_dict(fields, return_unused_kwargs=True, **keywords)
    keywords["dtype" if loads_lazily() else "torch_dtype"] = dtype
    if _GENERATION in model.side_files and "generation_config" not in keywords:
        stated = json.loads(hf_files.contents_of(model.side_files[_GENERATION]))
        keywords["generation_config"] = GenerationConfig.from_dict(stated)
    if not loads_lazily():
        state = {name: tensor[...] for name, tensor in state.items()}
    with _one_tensor_at_a_time():
        loaded, info = kind.from_pretrained(
            None, config=config, state_dict=dict(state), output_loading_info=True, **keywords
        )
    unbuilt = unbuilt_layers(model.config)
    faults = {
        fault: sorted(map(str, info[f"{fault}_keys"]))
        for fault in ("missing", "unexpected", "mismatched")
    }
    # transformers builds no layers for multi-token prediction, which only servers use.
    faults["unexpected"] = [
        key for key in faults["unexpected"] if not (key.startswith(unbuilt) or MTP_NAME.search(key))
    ]
    return loaded, faults


def described_faults(faults: Mapping[str, list[str]], title: object) -> list[str]:
    """Describe the keys that did not fit, in a clause for each kind."""
    found = ((fault, keys) for fault, keys in faults.items() if keys)
    return [f"transformers finds {fault} keys in {title}: {listing(keys)}" for fault, keys in found]


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Stop transformers' threads from reading ahead. Each read has threads of its own."""
    before = os.environ.get(_IN_TURN)
    os.environ[_IN_TURN] = "1"
    try:
        yield
    finally:
        os.environ.pop(_IN_TURN, None)
        if before is not None:
            os.environ[_IN_TURN] = before
