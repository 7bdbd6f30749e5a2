"""The process behind a `Stack`: it imports the packages, then forks ranks for each job."""

import contextlib
import gc
import importlib
import io
import logging
import runpy
import sys
import traceback
import warnings
from functools import cache
from multiprocessing.connection import Connection

from peers import cpu, engine, hollow
from support.ranks import run_ranks

# transformers and torch remember which optional packages exist, so they look before any is faked.
_FIRST = (
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.tensor"),
    *("transformers.modeling_utils", "transformers.processing_utils", "peft"),
)


def _import_everything(preload, more_hollow):
    sys.modules["kernels"] = None  # It downloads GPU code.
    for name in _FIRST:
        importlib.import_module(name)
    for name, probe in vars(sys.modules["transformers.utils.import_utils"]).copy().items():
        if name.startswith("is_") and hasattr(probe, "cache_info"):
            with contextlib.suppress(TypeError):
                probe()
    hollow.install(more_hollow)
    engine.install()
    cpu.install()
    for name in (*preload, "unshard.converters.live.save", "unshard.converters.live.load"):
        importlib.import_module(name)


@cache
def _module(path):
    return runpy.run_path(path)


def _rank(job, args, layout):
    cpu.share_groups()
    if layout is not None:
        cpu.init_parallel(**layout)
    return job(*args)


def serve(connection):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    broken = None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            _import_everything(*connection.recv())
    except Exception:
        broken = traceback.format_exc()
    gc.freeze()  # A collection in a rank would copy every page that it inherited.
    with contextlib.suppress(EOFError):
        while True:
            path, name, args, world, layout, timeout = connection.recv()
            try:
                job = _module(path)[name]
                results = broken or run_ranks(world, _rank, job, args, layout, timeout=timeout)
                connection.send((broken, results))
            except Exception:
                connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
