"""`open_checkpoint`: reading any checkpoint as if it were one safetensors file."""

import operator
from collections.abc import Callable, Iterator
from copy import deepcopy
from difflib import get_close_matches
from typing import Any, Literal

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import Config
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, takes
from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.storage.hf_files import contents_of
from unshard.converters.storage.paths import Location
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import LazyTensor
from unshard.converters.tensors.numpy_math import Array
from unshard.registry.api.open import one_of, open_model, open_save

Tensor = Any
"""A `torch.Tensor` or a `numpy.ndarray`, as the framework decides."""
Wrap = Callable[[Array, DType], Tensor]


class UnknownTensorError(UnshardError, KeyError):
    """The model has no tensor of the given name."""


@takes(ReadOptions)
def open_checkpoint(
    src: Location, framework: Literal["pt", "np"] = "pt", device: Any = "cpu", **options: Any
) -> "OpenCheckpoint":
    """Open a checkpoint as the Hugging Face model that `convert` would write, and write nothing.

    The result has the interface of safetensors' `safe_open`. A tensor is read when it is asked
    for. Whatever `convert` would refuse is refused here too.

    Args:
        src: A run's folder, one save, or the folder with the shards, on a disk or at a URL.
        framework: "pt" for torch tensors, or "np" for numpy arrays, which need no torch.
        device: The device of torch tensors.

    Example:
        with open_checkpoint("run/iter_0001000", framework="pt") as model:
            norm = model.get_tensor("model.norm.weight")
            rows = model.get_slice("lm_head.weight")[:1024]
            for name, tensor in model:
                print(name, tensor.shape)
    """
    wrap = _as_torch(device) if one_of("framework", framework, ("pt", "np")) == "pt" else _as_numpy
    reading = ReadOptions(**options)
    one_of("lora", reading.lora, (None, "merge", "adapter"))
    return OpenCheckpoint(open_model(open_save(src), reading), wrap, reading.workers)


class OpenCheckpoint:
    """A checkpoint that is open for reading. Several threads may read from it at once."""

    def __init__(self, model: HfModel, wrap: Wrap, workers: int | None) -> None:
        self._model, self._wrap = model, wrap
        self._reader: ArrayReader | None = ArrayReader(workers)
        self.config: Config = deepcopy(model.config)
        """The contents of `config.json`, or of `adapter_config.json` with `lora="adapter"`."""
        self.notes: list[str] = model.findings.remarks
        """What `convert` would print about the model, such as corrections to its config."""

    @property
    def side_files(self) -> dict[str, bytes]:
        """The tokenizer, chat template and other files of the model's folder, by name."""
        return {name: contents_of(path) for name, path in self._model.side_files.items()}

    @property
    def value_head(self) -> dict[str, Tensor]:
        """The value head that a policy has beside its language head; otherwise empty."""
        tensors = self._model.value_head.items()
        return {name: self._wrap(self._open().read(t), t.dtype) for name, t in tensors}

    def keys(self) -> list[str]:
        """Return the names of the tensors, sorted."""
        return sorted(self._model.tensors)

    def offset_keys(self) -> list[str]:
        """Return the names in the order of iteration: layer by layer, with the head last."""
        return list(self._model.tensors)

    def metadata(self) -> dict[str, str]:
        """Return the metadata of the safetensors files that `convert` would write."""
        return {"format": "pt"}

    def get_tensor(self, name: str) -> Tensor:
        """Read a whole tensor into memory of its own."""
        tensor = self._lazy(name)
        return self._wrap(self._open().read(tensor), tensor.dtype)

    def get_slice(self, name: str) -> "TensorSlice":
        """Return a handle that gives a tensor's shape and dtype, and reads a part when indexed."""
        tensor = self._lazy(name)
        return TensorSlice(tensor, lambda part: self._open().read_part(part), self._wrap)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each name with its tensor. This is the fastest way to read a whole model."""
        arrays = self._open().read_all(self._model.tensors.values())
        for name, tensor in self._model.tensors.items():
            self._open()
            yield name, self._wrap(next(arrays), tensor.dtype)
        self._model.require_unchanged()

    def __getitem__(self, name: str) -> Tensor:
        """Read a whole tensor. With this, `dict(model)` is the model's state dict."""
        return self.get_tensor(name)

    def __len__(self) -> int:
        return len(self._model.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._model.tensors

    def close(self) -> None:
        """Close the source files, and raise an error if any has changed since it was opened."""
        if self._release():
            self._model.require_unchanged()

    def __enter__(self) -> "OpenCheckpoint":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        self._release()

    def __del__(self) -> None:
        self._release()

    def _release(self) -> bool:
        """Close the source files, and tell whether they were still open."""
        reader, self._reader = self._reader, None
        if reader:
            reader.close()
        return reader is not None

    def _open(self) -> ArrayReader:
        if self._reader is None:
            raise UnshardError("the checkpoint is closed. Read it inside its `with` block.")
        return self._reader

    def _lazy(self, name: str) -> LazyTensor:
        if name in self._model.tensors:
            return self._model.tensors[name]
        if name == self._model.roles.get("lm_head") and self._model.head == "lm":
            hint = f"Its head is tied to {self._model.roles.get('embedding')}."
        elif near := get_close_matches(name, list(self._model.tensors)[:2000], 1):
            hint = f"Did you mean {near[0]}?"
        else:
            hint = "keys() lists the names."
        raise UnknownTensorError(f"the model has no tensor {name}. {hint}")


class TensorSlice:
    """A tensor that has not been read. Indexing it reads only the part that is asked for."""

    def __init__(self, tensor: LazyTensor, read: Callable[[LazyTensor], Array], wrap: Wrap) -> None:
        self._tensor, self._read, self._wrap = tensor, read, wrap

    def get_shape(self) -> list[int]:
        """Return the whole tensor's shape."""
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """Return the type as safetensors names it, such as `BF16`."""
        return self._tensor.dtype.code

    def __getitem__(self, index: Any) -> Tensor:
        """Read the part that integers, slices with positive steps and `...` select."""
        box, kept = [], []
        for size, each in zip(self._tensor.shape, _for_each_axis(index, len(self._tensor.shape))):
            if not isinstance(each, slice):
                at = range(size)[operator.index(each)]
                box.append(range(at, at + 1))
            elif (side := range(size)[each]).step > 0:
                box.append(side)
                kept.append(len(side))
            else:
                raise ValueError("a slice's step must be positive.")
        return self._wrap(self._read(self._tensor.crop(box)).reshape(kept), self._tensor.dtype)


def _for_each_axis(index: Any, axes: int) -> list[Any]:
    """Expand an index to one entry for each axis."""
    given = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, each in enumerate(given) if each is ...), len(given))
    before, after = given[:at], given[at + 1 :]
    if len(before) + len(after) > axes:
        raise IndexError(f"there are too many indexes for a tensor with {axes} axes.")
    return before + [slice(None)] * (axes - len(before) - len(after)) + after


def _as_numpy(bits: Array, dtype: DType) -> Array:
    return bits.view(dtype.numpy)


def _as_torch(device: Any) -> Wrap:
    try:
        import torch
    except ImportError:
        raise UnshardError(
            'framework="pt" needs torch. Install it, or use framework="np".'
        ) from None

    def wrap(bits: Array, dtype: DType) -> Tensor:
        signed = torch.from_numpy(bits.view(f"i{dtype.size}"))
        return signed.view(getattr(torch, dtype.name)).to(device)

    return wrap
