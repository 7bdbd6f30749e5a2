"""Read what `torch.save` wrote, with each tensor as a byte range of the file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import mul
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files import pickles
from unshard.converters.files.archive import Archive
from unshard.converters.files.pickles import Global, Record
from unshard.converters.findings import about
from unshard.converters.storage.inputs import opened, read_ranges
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import LazyTensor, Shape

MOST_AXES = 8
_BY_STORAGE = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.storage}
_WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)
_MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class TorchFile:
    """One `torch.save` archive. `root` is the saved object, as inert records."""

    def __init__(self, archive: Archive, loads: Callable[[bytes], Any] = pickles.loads) -> None:
        self.archive = archive
        if "byteorder" in archive and archive.read("byteorder") != b"little":
            raise UnshardError("it is big-endian. Load it and `torch.save` it on another machine.")
        data = archive.read("data.pkl")
        self.root: Any = loads(data)

    @property
    def saved_as(self) -> str:
        """The stem of the file's name at the time torch wrote it, or `archive`."""
        return self.archive.folder

    def tensor(self, value: Any) -> LazyTensor:
        """Return the tensor that a record under `root` describes, without reading its data."""
        kind, args = unwrapped(value)
        if kind not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            raise UnshardError(
                f"it is saved as {kind or type(value).__name__}, not as a plain tensor. "
                "Save it with ordinary, unquantised values."
            )
        with well_formed("tensor"):
            storage, offset, shape, strides = args[:4]
            _, storage_class, key, _, _ = storage.args
            if kind == "_rebuild_tensor_v3":
                dtype, flags = dtype_of(args[6]), args[7:]
            else:
                dtype, flags = dtype_of(storage_class), args[6:]
            shape, strides, (offset,) = sizes(shape), sizes(strides), sizes((offset,))
            if len(shape) != len(strides) or type(key) is not str:
                raise ValueError
            if any(flags):
                raise UnshardError("it is a negated or conjugated view. Save a plain copy.")
        if not all(shape):
            return LazyTensor(shape, dtype, ())
        blob = self.archive.blob(f"data/{key}")
        last = offset + sum(map(mul, shape, strides)) - sum(strides)
        if (last + 1) * dtype.size > blob.size:
            raise UnshardError(
                "it reaches past its storage: the file is damaged, or the parameter was "
                "offloaded when it was saved. Use another save."
            )
        return LazyTensor.view(blob, shape, dtype, offset, strides)


def read_archive(path: StoragePath) -> Archive:
    """Do all the reading that a file needs, so that `read_ahead` can overlap it with parsing."""
    with opened(path) as (fd, size):
        return Archive(partial(read_ranges, fd), str(path), 0, size)


@contextmanager
def open_torch(path: StoragePath) -> Iterator[TorchFile]:
    """Open a `torch.save` file. Any refusal inside the block names the file."""
    archive = read_archive(path)
    with about(path):
        yield TorchFile(archive)


def state_dict(file: TorchFile, saved: Any) -> dict[str, LazyTensor]:
    """Return the tensors of a saved state dict, without its `_extra_state` entries."""
    if type(saved) is not dict or not all(type(name) is str for name in saved):
        raise UnshardError("it is not a state dict of named tensors. Use the model's weights.")
    tensors = {}
    for name, value in saved.items():
        if not name.endswith("_extra_state"):
            with about(name):
                tensors[name] = file.tensor(value)
    return tensors


class well_formed:
    """A block in which a missing or mistyped part of a record is refused as damage."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, _MALFORMED) and not isinstance(error, UnshardError):
            message = f"its {self._what} record is damaged. Copy the checkpoint again."
            raise UnshardError(message) from None


def unwrapped(value: Any) -> tuple[str, tuple[Any, ...]]:
    """Return the function that rebuilds a tensor and its arguments, below any `Parameter`."""
    for _ in range(4):
        if type(value) is not Record:
            break
        kind, args = value.kind, value.args
        if kind == "_rebuild_from_type_v2" and len(args) == 4:
            value = Record(args[0], args[2])
        elif kind in _WRAPPERS and args:
            value = args[0]
        else:
            return kind, args
    return "", ()


def sizes(value: Any) -> Shape:
    """Return a saved `torch.Size`, list or tuple of counts as a tuple, or raise `ValueError`."""
    if type(value) is Record:
        (value,) = value.args
    if type(value) not in (tuple, list) or len(value) > MOST_AXES:
        raise ValueError
    for size in value:
        if type(size) is not int or not 0 <= size < 1 << 48:
            raise ValueError
    return tuple(value)


def dtype_of(value: Any) -> DType:
    """Return the dtype that a saved torch dtype or storage class stands for."""
    if type(value) is not Global:
        raise ValueError
    dtype = DTYPES.get(value.name) or _BY_STORAGE.get(value.name)
    if dtype is None:
        raise UnshardError(f"its dtype, {value.name[:80]}, is not one that safetensors holds.")
    return dtype
