"""`get_weight_saver` and `get_weight_loader`, which have the signatures of verl's own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from unshard.arch import Spec, UnshardError
from unshard.arch.megatron.settings import TIED
from unshard.converters.tensors.dtypes import target_dtype
from unshard.registry.api.live.opening import BUCKET_SIZE, LiveOptions, open_live
from unshard.registry.lookup import get_spec

if TYPE_CHECKING:
    from torch import Tensor

    from unshard.converters.live.live_model import LiveModel


class WeightSaver(Protocol):
    """The function that `get_weight_saver` returns."""

    def __call__(
        self,
        wrapped_models: Any,
        config: Any,
        dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> "dict[str, Tensor]": ...


class WeightLoader(Protocol):
    """The function that `get_weight_loader` returns."""

    def __call__(
        self,
        state_dict: "Mapping[str, Tensor] | None",
        wrapped_models: Any,
        config: Any,
        params_dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> None: ...


def get_weight_saver(
    arch: str | Spec,
    *,
    producer: str | None = None,
    group: Any = None,
    optimizer: Any = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
) -> WeightSaver:
    """Return a function that gathers a running model on the first rank's host.

    Every rank must call that function. It returns the tensors under Hugging Face's names on the
    first rank, and `{}` on the others. The arguments here are those of `iter_hf_weights`.

    Example:
        state = get_weight_saver("Qwen2ForCausalLM")(models, config, torch.bfloat16)
    """
    get_spec(arch)
    common = LiveOptions(
        arch=arch, producer=producer, allow_mismatch=allow_mismatch, allow_lossy=allow_lossy
    )

    def saver(
        wrapped_models: Any,
        config: Any,
        dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> "dict[str, Tensor]":
        import torch

        from unshard.converters.live.live_model import Use
        from unshard.converters.live.stream import stream

        options = replace(
            common,
            dtype=dtype,
            is_value_model=is_value_model,
            tie_word_embeddings=tie_word_embeddings,
        )
        model = open_live(wrapped_models, config, options, Use.STREAM, group, optimizer)
        _check_flags(model, options)
        return dict(stream(model, (0,), BUCKET_SIZE, torch.device("cpu")))

    return saver


def get_weight_loader(
    arch: str | Spec,
    *,
    producer: str | None = None,
    group: Any = None,
    optimizer: Any = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
) -> WeightLoader:
    """Return a function that fills a running model from a state dict on the first rank.

    Every rank must call that function. Values take each parameter's own dtype, so its
    `params_dtype` is only checked. The arguments here are those of `load_hf`.

    Example:
        get_weight_loader("Qwen2ForCausalLM")(state, models, config, torch.bfloat16)
    """
    get_spec(arch)
    common = LiveOptions(
        arch=arch,
        producer=producer,
        lora="base",
        allow_mismatch=allow_mismatch,
        allow_lossy=allow_lossy,
    )

    def loader(
        state_dict: "Mapping[str, Tensor] | None",
        wrapped_models: Any,
        config: Any,
        params_dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> None:
        from unshard.converters.live.live_model import Use
        from unshard.converters.live.load import from_first_rank
        from unshard.converters.live.main_params import refresh_main_params

        options = replace(
            common, is_value_model=is_value_model, tie_word_embeddings=tie_word_embeddings
        )
        model = open_live(wrapped_models, config, options, Use.LOAD, group, optimizer)
        with model.group.sync_errors():
            target_dtype(params_dtype)
        _check_flags(model, options)
        from_first_rank(model, state_dict, BUCKET_SIZE)
        refresh_main_params(wrapped_models, optimizer, model.group)

    return loader


def _check_flags(model: "LiveModel", options: LiveOptions) -> None:
    """Refuse a flag of verl's that is set although the model contradicts it."""
    language = model.hf.head == "lm"
    with model.group.sync_errors():
        if options.is_value_model and language:
            raise UnshardError("is_value_model is set, but the model has no value head.")
        untied = model.hf.origin.settings.get(TIED) is False
        if options.tie_word_embeddings and language and untied:
            raise UnshardError(
                "tie_word_embeddings is set, but the model has a head of its own. Leave it unset."
            )
