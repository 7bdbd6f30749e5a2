"""`vllm serve CKPT --load-format unshard`: vLLM reads a checkpoint's shards itself.

vLLM calls `register` in each of its processes, whichever format is used, so the rest of unshard is
imported only when this one is. `--model-loader-extra-config` takes `convert`'s reading options.
"""

import atexit
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import copy
from functools import wraps
from typing import Any

FORMAT = "unshard"
_CHECKPOINT, _SAVE, _DESCRIPTION = "checkpoint", "save", "description"
"""Keys of the loader's extra config: the user's path, the save in it, and its config's folder."""


def register() -> None:
    """Add the load format to vLLM."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor import model_loader

    # An older vLLM has no such plugins, and must go on working for those who never ask for this.
    if hasattr(model_loader, "register_model_loader"):
        model_loader.register_model_loader(FORMAT)(_loader(model_loader.DefaultModelLoader))
        # vLLM reads config.json before it makes a loader, and has no hook that sees the format.
        for name in ("create_engine_config", "create_model_config"):
            setattr(EngineArgs, name, _describing_first(getattr(EngineArgs, name)))


def _describing_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(args: Any, *others: Any, **keywords: Any) -> Any:
        if args.load_format == FORMAT and _DESCRIPTION not in args.model_loader_extra_config:
            _describe(args)
        return method(args, *others, **keywords)

    return wrapper


def _describe(args: Any) -> None:
    """Point vLLM's `model` at a temporary folder with the checkpoint's config and tokenizer.

    If the extra config names the `checkpoint`, then `model` is already such a folder.
    """
    from unshard.converters.loading.description import description_of
    from unshard.converters.options import ReadOptions
    from unshard.registry.api.open import check_lora_mode, open_save, plan_model

    options = dict(args.model_loader_extra_config)
    checkpoint = options.pop(_CHECKPOINT, args.model)
    reading, save = ReadOptions(**options), open_save(checkpoint)
    check_lora_mode(reading, whole_model=True)
    model = plan_model(save, reading)
    if _CHECKPOINT not in args.model_loader_extra_config:
        lifetime = ExitStack()
        folder = str(lifetime.enter_context(description_of(model)))
        atexit.register(lifetime.close)
        args.served_model_name = args.served_model_name or args.model
        args.tokenizer = folder if args.tokenizer in (None, args.model) else args.tokenizer
        args.model = folder
    places = {_CHECKPOINT: checkpoint, _SAVE: str(model.origin.path), _DESCRIPTION: args.model}
    args.model_loader_extra_config = options | places


def _loader(default: Any) -> Any:
    class UnshardLoader(default):  # type: ignore[misc]
        """vLLM's own loader, with the weights from `open_checkpoint`."""

        def __init__(self, load_config: Any) -> None:
            self._options = dict(load_config.model_loader_extra_config)
            self._checkpoint = self._options.pop(_CHECKPOINT)
            self._description = self._options.pop(_DESCRIPTION)
            self._save = self._options.pop(_SAVE)
            usual = copy(load_config)
            usual.load_format, usual.model_loader_extra_config = "auto", {}
            super().__init__(usual)

        def download_model(self, model_config: Any) -> None:
            if model_config.model != self._description:
                super().download_model(model_config)

        def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
            from unshard.registry import UnshardError, open_checkpoint

            if model_config.model != self._description:  # A draft model has weights of its own.
                yield from super().get_all_weights(model_config, model)
                return
            self.counter_before_loading_weights = time.perf_counter()
            with open_checkpoint(self._checkpoint, "pt", **self._options) as checkpoint:
                # Each worker looks for itself, and they must not load different steps.
                if checkpoint.path != self._save:
                    raise UnshardError(
                        f"{self._checkpoint} gained a newer save while vLLM was starting. Give "
                        "one save's own folder."
                    )
                for note in checkpoint.notes:
                    logging.getLogger("vllm").warning("unshard: %s", note)
                yield from checkpoint

    return UnshardLoader
