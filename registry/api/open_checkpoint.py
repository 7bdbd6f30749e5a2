"""`open_checkpoint`: reading any checkpoint as if it were one safetensors file."""

from collections.abc import Iterator
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import Config
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, takes
from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.reading.tensor_slice import Tensor, TensorSlice, Wrap, as_numpy, as_torch
from unshard.converters.storage.hf_files import contents_of
from unshard.converters.storage.paths import Location
from unshard.converters.tensors.lazy import LazyTensor
from unshard.registry.api.open import check_lora_mode, open_model, open_save
from unshard.registry.api.resolve import one_of

_TORCH, _NUMPY = ("pt", "torch", "pytorch"), ("np", "numpy")
"""The names that safetensors takes for each framework."""


class UnknownTensorError(UnshardError, KeyError):
    """The model has no tensor of the given name."""


@takes(ReadOptions)
def open_checkpoint(
    src: Location, framework: str = "pt", device: Any = "cpu", **options: Any
) -> "OpenCheckpoint":
    """Open a checkpoint as the Hugging Face model that `convert` would write, and write nothing.

    The result has the interface of safetensors' `safe_open`. A tensor is read when it is asked
    for. Whatever `convert` would refuse is refused here too, except that a checksum is judged only
    once its bytes have been read. Iterating reads them all.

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
    is_torch = one_of("framework", framework, (*_TORCH, *_NUMPY)) in _TORCH
    wrap = as_torch(device) if is_torch else as_numpy
    reading = ReadOptions(**options)
    check_lora_mode(reading)
    return OpenCheckpoint(open_model(open_save(src), reading), wrap, reading.workers)


class OpenCheckpoint:
    """A checkpoint that is open for reading. Several threads may read from it at once."""

    def __init__(self, model: HfModel, wrap: Wrap, workers: int | None) -> None:
        self._model, self._wrap = model, wrap
        self._reader = ArrayReader(workers)
        self.config: Config = deepcopy(model.config)
        """The contents of `config.json`, or of `adapter_config.json` with `lora="adapter"`."""
        self.path: str = str(model.origin.path)
        """The folder with the shards, which in a run's folder is that of the latest save."""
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
        return {name: self._wrap(self._reader.read(t), t.dtype) for name, t in tensors}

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
        return self._wrap(self._reader.read(tensor), tensor.dtype)

    def get_tensors(self) -> dict[str, Tensor]:
        """Read every tensor, and return them by name."""
        return dict(iter(self))

    def get_slice(self, name: str) -> "TensorSlice":
        """Return a handle that gives a tensor's shape and dtype, and reads a part when indexed."""
        return TensorSlice(self._lazy(name), self._reader, self._wrap)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each name with its tensor. This is the fastest way to read a whole model."""
        arrays = self._reader.read_all(self._model.tensors.values())
        for name, tensor in self._model.tensors.items():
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
        if not self._reader.closed:
            self._reader.close()
            self._model.require_unchanged()

    def __enter__(self) -> "OpenCheckpoint":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        self._reader.close()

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
