"""Makes Megatron's calls for a GPU land on the CPU. unshard's own calls are left as they are."""

import functools
import inspect
import multiprocessing
import sys
import typing
import warnings
from contextlib import nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import typing_extensions
from torch.distributed.checkpoint.filesystem import SerializationFormat

_FACTORIES = (
    *("arange", "empty", "empty_like", "full", "ones", "ones_like", "rand", "randn", "tensor"),
    *("zeros", "zeros_like"),
)


def _upstream():
    """Whether the caller's caller is any code but the product's."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("unshard")


def _moved(value):
    named = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if named else value


def _redirected(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if _upstream():
            kwargs.pop("pin_memory", None)
            args, kwargs = map(_moved, args), {k: _moved(v) for k, v in kwargs.items()}
        return function(*args, **kwargs)

    return call


def _patch_torch():
    for name in _FACTORIES:
        setattr(torch, name, _redirected(getattr(torch, name)))
    torch.Tensor.to = _redirected(torch.Tensor.to)
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.Tensor.pin_memory = torch.Tensor.clone
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    cuda.synchronize = cuda.set_device = cuda.set_rng_state = lambda *args, **kwargs: None
    cuda.Stream = cuda.Event = cuda.current_stream = _Stream
    kind = torch.Tensor.type

    def kind_on_a_gpu(self, *args, **kwargs):
        found = kind(self, *args, **kwargs)
        asked = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(found, str) and asked.startswith("megatron.core.optimizer"):
            return found.replace("torch.", "torch.cuda.")
        return found

    torch.Tensor.type = kind_on_a_gpu


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: None


def _patch_megatron():
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *args, **kwargs: nullcontext()
    # This module asks for torch.device("cuda", current_device()), which needs a number.
    rotary = import_module("megatron.core.models.common.embeddings.rotary_pos_embedding")
    rotary.torch = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    # The saver would start a process, and import torch there, for a queue.
    with suppress(ModuleNotFoundError):  # 0.21 saves through torch.
        saver = import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
        saver._get_write_results_queue = saver.get_write_results_queue = _results
        if "serialization_format" not in inspect.getsource(saver):  # 0.12 predates torch 2.8.
            saver._write_item = functools.partial(
                saver._write_item, serialization_format=SerializationFormat.TORCH_SAVE
            )


@functools.cache
def _results(*args, **kwargs):
    return multiprocessing.get_context("fork").Manager().Queue()


def _imitate_python_312():
    typing.override = typing_extensions.override
    warn = warnings.warn

    def warn_as_312(message, category=None, stacklevel=1, source=None, skip_file_prefixes=()):
        warn(message, category, stacklevel + 1, source)

    warnings.warn = warn_as_312


def install():
    if sys.version_info < (3, 12):
        _imitate_python_312()
    vars(np).setdefault("product", np.prod)  # megatron-core 0.12 is older than numpy 2.
    _patch_torch()
    _patch_megatron()


def share_groups():
    """Megatron makes dozens of groups of the same ranks, and gloo gives each its own threads."""
    made = functools.cache(dist.new_group)

    def new_group(ranks=None, *args, **kwargs):
        return made(tuple(ranks or range(dist.get_world_size())))

    dist.new_group = new_group


def init_parallel(tp=1, pp=1, vpp=None, ep=1, etp=1):
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        tp, pp, vpp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
    )
