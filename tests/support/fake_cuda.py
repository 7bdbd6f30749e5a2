"""A CUDA device for a CPU build of torch. Call `install` in a forked rank.

Tensors are plain `torch.Tensor`s on `cuda:N` with real values: host memory whose DLPack label says
CUDA. A dispatch mode runs each operation on the host, and refuses what CUDA would refuse. It has
the CPU's arithmetic, one stream and no caching allocator. It uses private names of torch, so it
is tied to the release that pyproject.toml pins.
"""

import ctypes
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
counts = Counter()
"""Kernels, copies or reads that make the host wait (`syncs`), and `live` and `peak` bytes."""
in_flight = {}
"""For each message that is under way: the spans of its memory, and whether each is written."""

_DL_CPU, _DL_CUDA = 1, 2
_CROSSING = aten.copy_.default, aten._to_copy.default, aten.index.Tensor
"""The operations that may take tensors on several devices."""
_kept = []
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceFault(RuntimeError):
    """Something that CUDA or NCCL would refuse, or would leave to a race."""


def on_host(value):
    """Return an alias in host memory of a tensor on the device. Any other value is unchanged."""
    is_on_device = isinstance(value, torch.Tensor) and value.is_cuda
    return _relabelled(value, _DL_CPU, 0) if is_on_device else value


def span_of(tensor):
    """Return the address of a tensor's first byte, and of the byte after its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
    start = tensor.data_ptr()
    return start, (start + reach * tensor.element_size() if tensor.numel() else start)


def touch(tensor, writing, by):
    """Refuse an access that would race with a message."""
    low, high = span_of(tensor)
    for spans in in_flight.values():
        for first, last, written in spans:
            if low < last and first < high and (written or writing):
                access = "writes" if writing else "reads"
                raise DeviceFault(f"{by} {access} the memory of a message in flight")


def _relabelled(tensor, kind, index):
    with torch._C._DisableTorchDispatch():
        capsule = torch._C._to_dlpack(tensor)
        device_field = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(device_field)[:] = kind, index
        return torch._C._from_dlpack(capsule)


def _on_device(value, index):
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    counts["live"] += storage.nbytes()
    counts["peak"] = max(counts["peak"], counts["live"])
    weakref.finalize(storage, counts.subtract, {"live": storage.nbytes()})
    return _relabelled(value, _DL_CUDA, index)


class _Device(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices, asked = {t.device for t in tensors if t.is_cuda}, kwargs.get("device")
        if (
            op.namespace != "aten"
            or op.is_view
            or not (devices or (asked and asked.type == "cuda"))
        ):
            return op(*args, **kwargs)
        if op is aten.record_stream.default:
            return None
        if op is aten.resize_.default:
            grown = on_host(args[0]).clone().resize_(args[1])
            args[0].data = _on_device(grown, args[0].device.index)
            return args[0]
        mixed = len(devices) > 1 or any(t.ndim and not t.is_cuda for t in tensors)
        if devices and mixed and op not in _CROSSING:
            raise DeviceFault(f"Expected all tensors to be on the same device, in {op}")
        alias = op._schema.arguments[0].alias_info
        written = args[0] if alias and alias.is_write else kwargs.get("out")
        for tensor in tensors:
            if tensor.is_cuda:
                touch(tensor, any(tensor is leaf for leaf in tree_leaves(written)), op)
        own = written.device if isinstance(written, torch.Tensor) else None
        return self._run(op, args, kwargs, asked or own or min(devices, key=str), written)

    def _run(self, op, args, kwargs, target, written):
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        kwargs.pop("pin_memory", None)
        result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        if "empty" in op.__name__:
            result.untyped_storage().fill_(0xFF)  # NaN, so that memory that is never written shows.
        else:
            counts["kernels"] += 1
        if target.type == "cpu" or isinstance(result, bool | int | float):
            counts["syncs"] += 1
        if written is not None:
            return None if result is None else written
        if target.type == "cpu":
            return result
        index = torch.cuda.current_device() if target.index is None else target.index
        return tree_map(lambda value: _on_device(value, index), result)


def install(index):
    """Make `cuda:index` the current device, for the rest of this process."""
    # torch wants a guard for every type of device. The CPU's does nothing, which suits.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: index
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    _register_views()
    _wrap_calls_below_the_mode(torch.device("cuda", index))
    _Device().__enter__()


def _register_views():
    """Let the CPU's kernels make views on the device, since they only set metadata."""
    library, cpu = torch.library.Library("aten", "IMPL"), torch._C.DispatchKey.CPU
    _kept.append(library)
    for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
        library.impl(op, lambda *args, op=op, **kwargs: op._op_dk(cpu, *args, **kwargs), "CUDA")


def _wrap_calls_below_the_mode(current):
    def through_the_host(make):
        def made(data, *args, device=None, **kwargs):
            tensor = make(data, *args, **kwargs)
            return tensor if device is None else tensor.to(device)

        return made

    for name in ("tensor", "asarray", "as_tensor"):
        setattr(torch, name, through_the_host(getattr(torch, name)))

    def with_index(value):
        """The borrowed guard would take a bare "cuda", or a bare index, for the CPU."""
        bare = isinstance(value, str | torch.device) and str(value) == "cuda"
        return current if bare or (type(value) is int and value == current.index) else value

    tolist, to = torch.Tensor.tolist, torch.Tensor.to
    torch.Tensor.tolist = lambda self: tolist(self.cpu())
    torch.Tensor.to = lambda self, *a, **k: to(self, *map(with_index, a), **tree_map(with_index, k))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self.to(current)
