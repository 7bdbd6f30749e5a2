"""What megatron-core needs changed to run on a CPU, and its parallel state."""

import functools
import queue
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import optimizer, parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import grouped_gemm_util, moe_utils
from megatron.core.transformer.moe.experts import GroupedMLP

from support.fused_adam import FusedAdam

FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros")
_groups = []  # those of the current layout


@functools.cache
def patch():
    """Apply the patches. `init_parallel` does so in each rank, which keeps pytest's torch clean."""
    torch.compiler.set_stance("force_eager")  # compiling the fused kernels takes minutes
    _patch_devices()
    _patch_attention()
    _patch_saver()
    _patch_adam()
    CudaRNGStatesTracker.fork = lambda self, name=None: nullcontext()
    moe_utils.te_general_gemm = None
    _patch_grouped_experts()


def init_parallel(tp=1, pp=1, vpp=None, cp=1, ep=1, etp=None, order="tp-cp-ep-dp-pp"):
    """Start a layout on the current ranks. Models of the previous layout stop working."""
    patch()
    dist.barrier()
    parallel_state.destroy_model_parallel()
    # Megatron only forgets its groups, and each one holds threads and sockets.
    for group in _groups:
        if group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)
    before = set(dist.distributed_c10d._world.pg_map)
    parallel_state._global_process_group_list = None
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vpp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        order=order,
        distributed_timeout_minutes=2,
    )
    _groups[:] = [group for group in dist.distributed_c10d._world.pg_map if group not in before]


def _called_from(package):
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


def _patch_devices():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    for name in FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    real_type = torch.Tensor.type

    def tensor_type(self, *args, **kwargs):
        # The optimizers sort parameters by names such as "torch.cuda.FloatTensor".
        result = real_type(self, *args, **kwargs)
        if isinstance(result, str) and _called_from("megatron.core.optimizer"):
            return result.replace("torch.", "torch.cuda.")
        return result

    torch.Tensor.type = tensor_type


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        # Only for Megatron: a hard-coded "cuda" in the code under test must still fail.
        if kwargs.get("device") == "cuda" and _called_from("megatron."):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _patch_attention():
    real_init = DotProductAttention.__init__

    def init(self, config, *args, k_channels=None, v_channels=None, **kwargs):
        # Context parallelism changes no weight, so the model can be built, though not run.
        with mock.patch.object(config, "context_parallel_size", 1):
            real_init(self, config, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = init
    multi_latent_attention.HAVE_TE = False  # it takes Megatron's own mock for the real library


def _patch_saver():
    """Keep Megatron's writer but call it directly: its helper process imports torch afresh."""
    writer = filesystem_async.FileSystemWriterAsync

    def write_here(transforms, use_msc, rank, buckets, results):
        written, pending = queue.Queue(), queue.Queue()
        for index, bucket in enumerate(buckets):
            pending.put(index)
            writer.write_preloaded_data(transforms, index, bucket, written, pending, False)
        outcomes = dict(written.get() for _ in buckets)
        errors = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
        results.put(errors[0] if errors else outcomes)

    filesystem_async._get_write_results_queue = queue.Queue
    writer.write_preloaded_data_multiproc = staticmethod(write_here)


def _patch_adam():
    """Megatron's fallback to torch's Adam cannot be checkpointed, so take the path of real runs."""
    optimizer.USING_PYTORCH_OPTIMIZER = False
    optimizer.Adam = optimizer.distrib_optimizer.Adam = FusedAdam
    optimizer.distrib_optimizer.HAVE_APEX_OR_TE = True
    optimizer.distrib_optimizer.USING_APEX_OPTIMIZER = True


def _patch_grouped_experts():
    def matmul(tokens, weights, counts, trans_b=False):
        parts = zip(tokens.split(counts.tolist()), weights)
        return torch.cat([part @ (weight.T if trans_b else weight) for part, weight in parts])

    real_forward = GroupedMLP.forward

    def forward(self, *args):
        with mock.patch.object(self.config, "bf16", True):  # only the CUDA kernel needs it
            return real_forward(self, *args)

    grouped_gemm_util.grouped_gemm = SimpleNamespace()
    grouped_gemm_util.ops = SimpleNamespace(gmm=matmul)
    GroupedMLP.forward = forward
