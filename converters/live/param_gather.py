"""Bring every rank's parameters up to the last step under Megatron's `overlap_param_gather`.

With that option, each data-parallel rank steps only its own slice of the parameters. The new
values reach the other ranks during the next forward pass, which an export cannot wait for.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.converters.live.modules import layers_of


def check_param_gather(models: Any, optimizer: Any = None) -> None:
    """Refuse if the gather needs the optimizer, and there is none that can help."""
    staged = any(map(_stages_in_gradients, _overlapping(models, optimizer)))
    if staged and not hasattr(optimizer, "prepare_model_params_for_param_sync"):
        raise UnshardError(
            "with reuse_grad_buf_for_mxfp8_param_ag and overlap_param_gather, only the optimizer "
            "can bring the weights up to date. Give it as optimizer= (this needs megatron-core "
            "0.18 or later), or turn overlap_param_gather off."
        )


@torch.no_grad()
def finish_param_gather(models: Any, optimizer: Any = None, loading: bool = False) -> None:
    """Gather the parameters now, and leave the training to go on as if that had not happened.

    All ranks must call this, after `check_param_gather` has passed on each. `loading` says that
    the parameters are about to be replaced, so that the next forward pass must not gather old ones.
    """
    wrappers = _overlapping(models, optimizer)
    groups = [g for w in wrappers for g in (*w.bucket_groups, *w.expert_parallel_bucket_groups)]
    staged = any(map(_stages_in_gradients, wrappers))
    borrowing = [group for group in groups if staged or _gathers_in_gradients(group)]
    for group in borrowing:
        if group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)
    if borrowing and all(group.param_gather_dispatched for group in groups):
        return  # The parameters are current, and gradients may be on their way into the buffers.
    with ExitStack() as stack:
        if not (loading and staged):
            stack.enter_context(_restoring(groups, borrowing))
        if staged:
            optimizer.prepare_model_params_for_param_sync()
        for wrapper in wrappers:
            wrapper.start_param_sync(force_sync=True)


@contextmanager
def _restoring(groups: list[Any], borrowing: list[Any]) -> Iterator[None]:
    """Put back the flags that a gather sets, and the gradients whose buffers it borrows.

    A flag that stayed set would make the first forward pass after the next step skip its gather.
    """
    flags = [group.param_gather_dispatched for group in groups]
    buffers = [bucket.grad_data for group in borrowing for bucket in group.buckets]
    gradients = [buffer.to("cpu", copy=True) for buffer in buffers]
    try:
        yield
    finally:
        for group, flag in zip(groups, flags):
            group.param_gather_dispatched = flag
        for buffer, values in zip(buffers, gradients):
            buffer.copy_(values)


def _overlapping(models: Any, optimizer: Any) -> list[Any]:
    """Return the model's DDP wrappers that overlap the gather, even if it was given unwrapped."""
    found = []
    for layers in layers_of(models):
        candidates = [*layers, *hook_owners(layers[-1]), *getattr(optimizer, "model_chunks", ())]
        for wrapper in filter(_overlaps, candidates):
            if next(layers_of(wrapper))[-1] is layers[-1]:
                found.append(wrapper)
                break
    return found


def _overlaps(wrapper: Any) -> bool:
    if not (isinstance(wrapper, torch.nn.Module) and hasattr(wrapper, "bucket_groups")):
        return False
    return bool(getattr(getattr(wrapper, "ddp_config", None), "overlap_param_gather", False))


def hook_owners(chunk: Any) -> Iterator[Any]:
    """Yield the objects that made a module's forward pre-hooks. Megatron's DDP leaves one there."""
    for hook in chunk._forward_pre_hooks.values():
        if inspect.isfunction(hook):
            yield inspect.getclosurevars(hook).nonlocals.get("self")


def _stages_in_gradients(wrapper: Any) -> bool:
    """Tell whether the optimizer puts new MXFP8 values in the gradients' buffer to be gathered."""
    return bool(getattr(wrapper.ddp_config, "reuse_grad_buf_for_mxfp8_param_ag", False))


def _gathers_in_gradients(group: Any) -> bool:
    """Tell whether a group is a layer-wise optimizer's, which receives in the gradients' buffer."""
    return getattr(group, "num_optimizer_shards", 1) is None
