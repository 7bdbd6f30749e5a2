"""The functions for training code. Each is collective, and imports torch only when called."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, Protocol

from unshard.arch import Spec, UnshardError
from unshard.arch.megatron.settings import TIED
from unshard.converters.configs.compare_with_run import disagreements
from unshard.converters.configs.hf_config import normalised, with_tying
from unshard.converters.findings import Findings
from unshard.converters.gather.producers import producer_named
from unshard.converters.live.hf_objects import config_dict, config_folder, save_tokenizer
from unshard.converters.lora import LoraSettings
from unshard.converters.options import HeadChoice, Quantize, ReadOptions
from unshard.converters.read_model import read_model
from unshard.converters.request import Request
from unshard.converters.runs.describe import files_for_job
from unshard.converters.storage.paths import Location, place
from unshard.converters.tensors.dtypes import target_dtype
from unshard.converters.tensors.lazy import Tensors
from unshard.converters.writers.folder import hf_folder
from unshard.converters.writers.output_files import parse_size
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.record import record
from unshard.converters.writers.report import Report, report_of
from unshard.registry.api.open import open_save
from unshard.registry.api.resolve import example_in, head_asked, one_of, quantize_asked, resolve
from unshard.registry.lookup import get_spec, spec_for
from unshard.registry.plugins import registry

if TYPE_CHECKING:
    from torch import Tensor

    from unshard.converters.live.live_model import LiveModel

LiveLora = Literal["merge", "base", "adapter"]
BUCKET_SIZE = 128 << 20


class WeightSaver(Protocol):
    def __call__(
        self,
        wrapped_models: Any,
        config: Any,
        dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> "dict[str, Tensor]": ...


class WeightLoader(Protocol):
    def __call__(
        self,
        state_dict: "Mapping[str, Tensor] | None",
        wrapped_models: Any,
        config: Any,
        params_dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> None: ...


def get_weight_saver(arch: str | Spec, *, producer: str | None = None) -> WeightSaver:
    """verl's saver: CPU tensors under HF's names on global rank 0, and `{}` elsewhere."""
    get_spec(arch)

    def saver(
        wrapped_models: Any,
        config: Any,
        dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> "dict[str, Tensor]":
        import torch

        from unshard.converters.live.export import stream

        model = _open(
            wrapped_models,
            config,
            arch,
            producer,
            dtype,
            tied=tie_word_embeddings,
            critic=is_value_model,
        )
        _check_flags(model, is_value_model, tie_word_embeddings)
        return dict(stream(model, (0,), BUCKET_SIZE, torch.device("cpu")))

    return saver


def get_weight_loader(arch: str | Spec, *, producer: str | None = None) -> WeightLoader:
    """verl's loader: fills the model from an HF state dict that only rank 0 needs to hold.

    Values take each parameter's own dtype, so `params_dtype` is only checked.
    """
    get_spec(arch)

    def loader(
        state_dict: "Mapping[str, Tensor] | None",
        wrapped_models: Any,
        config: Any,
        params_dtype: Any,
        is_value_model: bool = False,
        tie_word_embeddings: bool = False,
    ) -> None:
        from unshard.converters.live.load import from_rank_zero

        model = _open(
            wrapped_models, config, arch, producer, None, None, "base", tie_word_embeddings
        )
        with model.group.sync_errors():
            target_dtype(params_dtype)
        _check_flags(model, is_value_model, tie_word_embeddings)
        from_rank_zero(model, state_dict, BUCKET_SIZE)

    return loader


def iter_hf_weights(
    models: Any,
    config: Any,
    *,
    arch: str | Spec | None = None,
    producer: str | None = None,
    dtype: Any = None,
    quantize: Quantize | None = None,
    head: HeadChoice = "auto",
    lora: LiveLora = "merge",
    ranks: int | Sequence[int] | None = None,
    bucket_size: int | str = BUCKET_SIZE,
) -> "Iterator[tuple[str, Tensor]]":
    """Streams `(name, tensor)` on the model's device to the global `ranks`; by default, to all.

    Every rank must call it and iterate to the end. The tensors are new, and stay valid.
    """
    from unshard.converters.live.export import receivers, stream

    model = _open(models, config, arch, producer, dtype, head, lora, quantize=quantize)
    with model.group.sync_errors():
        to, size = receivers(ranks, model.group.size), parse_size(bucket_size)
    return stream(model, to, size)


def save_hf(
    models: Any,
    config: Any,
    path: Location,
    *,
    arch: str | Spec | None = None,
    producer: str | None = None,
    dtype: Any = None,
    quantize: Quantize | None = None,
    head: HeadChoice = "auto",
    lora: LiveLora = "merge",
    tokenizer: Any = None,
    max_shard_size: int | str = "2GB",
    overwrite: bool = False,
    fsync: bool = True,
    rank0_only: bool = False,
    bucket_size: int | str = BUCKET_SIZE,
) -> Report:
    """Writes the folder that `convert` would, and returns on every rank once it is whole."""
    from unshard.converters.live.export import save

    model = _open(models, config, arch, producer, dtype, head, lora, quantize=quantize, whole=True)
    group = model.group
    with ExitStack() as stack:
        with group.sync_errors():
            origin = config_folder(config)
            saved = None
            if tokenizer is not None and group.rank == 0:
                saved = Path(stack.enter_context(TemporaryDirectory()))
                save_tokenizer(tokenizer, saved)
            findings = model.hf.findings
            copies = files_for_job([saved, origin], model.hf.config, findings)
            findings.refuse()
            options = ReadOptions(
                producer=producer, dtype=dtype, quantize=quantize, head=head, lora=lora
            )
            made = record(model.hf, options)
            folder = hf_folder(
                replace(model.hf, side_files=copies), made, parse_size(max_shard_size)
            )
            destination = Destination(
                path=place(path), overwrite=overwrite, fsync=fsync, config_folder=origin
            )
            size = parse_size(bucket_size)
        save(model, folder, destination, 1 if rank0_only else group.size, size)
    return group.first(report_of(model.hf, folder, destination))


def load_hf(
    models: Any,
    config: Any,
    path: Location,
    *,
    arch: str | Spec | None = None,
    producer: str | None = None,
) -> None:
    """Fills the model from an HF folder, or from any checkpoint that `convert` reads."""
    from unshard.converters.live.live_model import refuse_moved_rows
    from unshard.converters.live.load import from_files
    from unshard.converters.live.load_plan import apart

    model = _open(models, config, arch, producer, None, None, "base")
    request = model.prepared.request
    assert request.spec is not None
    with model.group.sync_errors():
        save, findings = open_save(path), Findings(allow_mismatch=True, allow_lossy=True)
        options = ReadOptions(arch=request.spec, quantize="none")
        wanted = resolve(save, options, findings, fallback_config=request.config, any_head=True)
        source = read_model(save, wanted, apart, findings)
        found = disagreements(request.spec, wanted.config, model.hf.origin.settings)
        findings.problems += (
            f"{path}: {m.text}. Give this model's weights." for m in found if m.moves_rows
        )
        refuse_moved_rows(findings)
    from_files(model, source)


def _open(
    models: Any,
    config: Any,
    arch: str | Spec | None,
    producer: str | None,
    dtype: Any,
    head: HeadChoice | None = "auto",
    lora: LiveLora = "merge",
    tied: bool = False,
    quantize: Quantize | None = None,
    critic: bool = False,
    whole: bool = False,
) -> "LiveModel":
    """With no `head`, neither the architecture's name nor the config has a say in it."""
    from unshard.converters.live.live_model import open_model
    from unshard.converters.live.modules import run_fields, unwrap

    def request() -> Request:
        fields = normalised(config_dict(config))
        spec = spec_for(fields, arch)
        if tied and run_fields(unwrap(models)[0]).get(TIED) is not False:
            fields = with_tying(fields, spec, True)
        return Request(
            spec=spec,
            config=fields,
            producer=producer_named(producer),
            any_head=head is None,
            syncs_weights=not whole,
            role="critic" if critic else None,
            lora_settings=LoraSettings(base_name=fields.get("_name_or_path") or None),
            dtype=target_dtype(dtype),
            quantize="keep" if quantize == "none" else quantize_asked(quantize),
            schemes=registry().schemes,
            head=head_asked(head, arch) if head else None,
            lora=one_of("lora", lora, ("merge", "base", "adapter")),
        )

    def example() -> Tensors:
        return example_in(config_folder(config)) if quantize == "config" else {}

    return open_model(models, request, example)


def _check_flags(model: "LiveModel", is_value_model: bool, tie_word_embeddings: bool) -> None:
    language = model.hf.head == "lm"
    with model.group.sync_errors():
        if is_value_model and language:
            raise UnshardError("is_value_model is set, but the model has no value head.")
        untied = model.hf.origin.settings.get(TIED) is False
        if tie_word_embeddings and language and untied:
            raise UnshardError(
                "tie_word_embeddings is set, but the model has a head of its own. Leave it unset."
            )
