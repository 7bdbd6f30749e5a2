"""vLLM 0.36's own modules for weight transfer, run in the environment of the older CPU build.

That release has no CPU build, so no server of it can start here. Its `WeightSource`, and the code
with which its workers check and apply patch files, need nothing that the older release lacks.
"""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm.distributed.weight_transfer.sparse_nccl_engine  # noqa: F401


def _newer(package_folder, name):
    """Import one module of the newer release in place of the older one's."""
    module_name = f"vllm.distributed.weight_transfer.{name}"
    path = Path(package_folder, *module_name.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(module_name, path)
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def through_the_source(package_folder, recipe, listed, stream):
    """Run the manual's `WeightSource`, and return its metadata and its tensors."""
    _newer(package_folder, "base")
    sys.modules["unshard.registry"] = SimpleNamespace(
        list_hf_weights=lambda *_, **__: listed, iter_hf_weights=lambda *_, **__: stream
    )
    exec(recipe, names := {"models": None, "config": None})
    source = names["source"]
    assert source.implements_iter_full()
    return [(m.name, m.dtype, m.shape) for m in source.metadata], list(source.iter_full())


def patched(package_folder, tensors, patch_folder, version):
    """Return the tensors after a worker that holds them whole has been updated to `version`."""
    _newer(package_folder, "base")
    module = _newer(package_folder, "sparse_disk_engine")
    # A worker builds this from its model's load plan, which only a running server has.
    copy = object.__new__(module._HostCopy)
    copy.version, copy.device, copy.load = 0, torch.device("cpu"), lambda model: None
    copy.catalog = {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()}
    copy.parts, copy.buffers = {}, {}
    for name, tensor in tensors.items():
        before = copy.buffers.get(tensor.dtype, tensor.new_empty(0))
        copy.parts[name] = [(tuple((0, size) for size in tensor.shape), len(before))]
        copy.buffers[tensor.dtype] = torch.cat([before, tensor.flatten()])
    copy._index_geometry()

    engine = object.__new__(module.SparseDiskWeightTransferEngine)
    engine._init_info = module.SparseDiskWeightTransferInitInfo(patch_dir=str(patch_folder))
    engine._copy, engine._loaded, engine.device, engine.model = copy, 0, copy.device, None
    engine.receive_weights(module.SparseDiskWeightTransferUpdateInfo(version=version))
    return {name: copy._views(name)[0][1].view(t.shape).clone() for name, t in tensors.items()}
