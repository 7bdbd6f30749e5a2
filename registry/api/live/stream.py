"""`iter_hf_weights` and `list_hf_weights`: a running model's tensors, for an inference server."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from unshard.arch import Spec
from unshard.converters.options import HeadChoice, Quantize
from unshard.converters.writers.output_files import parse_size
from unshard.registry.api.live.opening import BUCKET_SIZE, LiveLora, LiveOptions, open_live

if TYPE_CHECKING:
    import torch


class TensorInfo(NamedTuple):
    """One tensor of a stream, without its values."""

    name: str
    dtype: "torch.dtype"
    shape: tuple[int, ...]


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
    group: Any = None,
    optimizer: Any = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
) -> "Iterator[tuple[str, torch.Tensor]]":
    """Stream a running model as `(name, tensor)` pairs, under Hugging Face's names.

    Every rank must call this and iterate to the end, and must leave the parameters alone until
    then. The tensors are new, on the model's device, and stay valid.

    Args:
        models: A transformers model (plain, under DDP or FSDP2, with or without PEFT), or a
            Megatron model or a list of its virtual stages, wrapped or not.
        config: The model's transformers config, a dict of its fields, or its folder.
        arch: The architecture's name or spec, if the config does not give it.
        producer: The library that built a Megatron model, if its classes do not show it.
        dtype: The type to cast floating-point weights to. By default each keeps its own.
        quantize: The scheme to quantise with. Each weight is followed by its scales.
        head: `lm`, `token` or `sequence`, to choose among the heads of a model that has several.
        lora: `merge` folds adapters in, `base` leaves them out, and `adapter` gives only them.
        ranks: The global ranks that get the tensors. By default all do.
        bucket_size: The bytes that travel at once. A rank needs two buckets and the largest tensor.
        group: The process group of the ranks that hold the model. By default it is the whole job.
        optimizer: Megatron's optimizer, which is needed if it gathers MXFP8 parameters.
        allow_mismatch: Go on although the config contradicts the model, or ranks' copies differ.
        allow_lossy: Go on although the result lacks weights that the model holds.

    Example:
        weights = dict(iter_hf_weights(model, model.config, dtype="bfloat16", ranks=[0]))
    """
    from unshard.converters.live.live_model import Use
    from unshard.converters.live.stream import receivers, stream

    options = LiveOptions(
        arch=arch,
        producer=producer,
        dtype=dtype,
        quantize=quantize,
        head=head,
        lora=lora,
        allow_mismatch=allow_mismatch,
        allow_lossy=allow_lossy,
    )
    model = open_live(models, config, options, Use.STREAM, group, optimizer)
    with model.group.sync_errors():
        to, size = receivers(ranks, model.group), parse_size(bucket_size)
    return stream(model, to, size)


def list_hf_weights(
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
    group: Any = None,
    optimizer: Any = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
) -> list[TensorInfo]:
    """List the `name`, `dtype` and `shape` of each tensor of the stream, in the stream's order.

    No weight is moved, and the model may be offloaded. Every rank must call this, and every rank
    gets the whole list. The arguments are those of `iter_hf_weights`, so that one set of options
    serves both; `ranks` and `bucket_size` change nothing here.

    Example:
        names, dtypes, shapes = zip(*list_hf_weights(model, model.config, dtype="bfloat16"))
    """
    from unshard.converters.live.live_model import Use
    from unshard.converters.live.stream import in_stream_order
    from unshard.converters.live.torch_tensors import torch_dtype

    options = LiveOptions(
        arch=arch,
        producer=producer,
        dtype=dtype,
        quantize=quantize,
        head=head,
        lora=lora,
        allow_mismatch=allow_mismatch,
        allow_lossy=allow_lossy,
    )
    tensors = in_stream_order(open_live(models, config, options, Use.LIST, group, optimizer).plan)
    return [TensorInfo(name, torch_dtype(t.dtype), t.shape) for name, t in tensors.items()]
