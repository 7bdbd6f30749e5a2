"""Train with Megatron's own DDP, distributed optimizer and pipeline schedules."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func

from support.megatron_models import ValueHead, positions, unwrap, wrap


def make_optimizer(models, lr=1e-2, distributed=True, **ddp_settings):
    """Return `(wrapped_models, optimizer, scheduler)` for bare chunks.

    Fill the weights first: for a 16-bit model the optimizer keeps its own float32 copy.
    """
    config = models[0].config
    kind = "float16+ddp" if config.bf16 or config.fp16 else "ddp"
    wrapped = wrap(models, kind, use_distributed_optimizer=distributed, **ddp_settings)
    settings = OptimizerConfig(
        lr=lr,
        min_lr=0.0,
        bf16=config.bf16,
        fp16=config.fp16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=distributed,
        overlap_param_gather=ddp_settings.get("overlap_param_gather", False),
    )
    optimizer = get_megatron_optimizer(settings, wrapped)
    config.finalize_model_grads_func = finalize_model_grads
    config.grad_scale_func = optimizer.scale_loss
    if ddp_settings.get("overlap_grad_reduce"):
        contexts = [chunk.no_sync for chunk in wrapped]
        config.no_sync_func = contexts if len(contexts) > 1 else contexts[0]
    # The rate changes at every step, so a scheduler that was not restored shows in the loss.
    scheduler = OptimizerParamScheduler(
        optimizer,
        init_lr=lr,
        max_lr=lr,
        min_lr=0.0,
        lr_warmup_steps=0,
        lr_decay_steps=20,
        lr_decay_style="linear",
        start_wd=0.01,
        end_wd=0.01,
        wd_incr_steps=20,
        wd_incr_style="constant",
    )
    return wrapped, optimizer, scheduler


def train_step(models, optimizer, input_ids, scheduler=None):
    """Take one step on the whole batch, and return its loss on every rank.

    Each row is a micro-batch, so the rows must be a multiple of DP (of DP x PP under VPP).
    """
    config = unwrap(models)[0].config
    data_parallel = mpu.get_data_parallel_world_size()
    assert len(input_ids) % data_parallel == 0, "the batch must divide over the DP ranks"
    rows = input_ids[mpu.get_data_parallel_rank() :: data_parallel].split(1)
    for chunk in models:
        # In training mode MoE with TP demands sequence parallelism, which torch's norms lack.
        chunk.train(not (config.num_moe_experts and config.tensor_model_parallel_size > 1))
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=_forward,
        data_iterator=[iter(rows) for _ in models],
        model=models,
        num_microbatches=len(rows),
        seq_length=input_ids.shape[1],
        micro_batch_size=1,
        forward_only=False,
    )
    stepped, _, _ = optimizer.step()
    assert stepped, "the optimizer skipped the step"
    if scheduler is not None:
        scheduler.step(1)
    total = torch.tensor(sum(losses, 0.0), dtype=torch.float64)  # only the last stage has any
    dist.all_reduce(total, group=mpu.get_pipeline_model_parallel_group())
    dist.all_reduce(total, group=mpu.get_data_parallel_group())
    return total.item() / len(input_ids)


def _forward(batches, model):
    input_ids = next(batches)
    critic = isinstance(getattr(unwrap([model])[0], "output_layer", None), ValueHead)

    def loss(output):
        value = (output - 1).square().mean() if critic else output.float().mean()
        return value, value.item()

    labels = None if critic else input_ids.roll(-1, 1)
    return model(input_ids, positions(input_ids), None, labels=labels), loss
