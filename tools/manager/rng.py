"""Each rank's random number generators, as plain values that any `torch.load` accepts."""

import random
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from unshard.tools.manager import layout
from unshard.tools.manager.dist_io import State

_VERLS_NAMES = {"random": "python", "np": "numpy", "rng_tracker_states": "tracker"}


def capture() -> State:
    """Return the state of every generator on this rank."""
    numpy_state: Any = np.random.get_state()
    kind, keys, *rest = numpy_state
    # With CUDA graphs, the tracker holds generators in place of their states.
    tracker = {
        name: state.get_state() if isinstance(state, torch.Generator) else state.clone()
        for name, state in get_cuda_rng_tracker().get_states().items()
    }
    return {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": None,
        **{name: module.get_rng_state() for name, module in _accelerators().items()},
        "tracker": tracker,
    }


def _accelerators() -> dict[str, Any]:
    modules = {name: getattr(torch, name, None) for name in ("cuda", "npu", "xpu", "musa", "mlu")}
    return {name: module for name, module in modules.items() if module and module.is_available()}


def sharded(state: State | None) -> State:
    """Return this rank's state as Megatron's sharded object. `None` stands for a state to load."""
    # Data-parallel ranks are no replicas here: each draws its own samples and dropout masks.
    return {"rng_state": ShardedObject("rng_state", state, *layout.place())}


def sharded_as_verl() -> State:
    """Return the sharded object to load verl's state, which all data-parallel ranks share."""
    grid, cell = layout.place()
    return {"rng_state": ShardedObject("rng_state", None, grid[:2], cell[:2])}


def from_verl(saved: list[State]) -> State:
    """Translate the state that verl saved into the form that `capture` gives."""
    state = {name.removesuffix("_rng_state"): value for name, value in saved[0].items()}
    return state | {_VERLS_NAMES[name]: state[name] for name in _VERLS_NAMES}


def restore(state: State) -> None:
    """Set every generator on this rank to a captured state."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for name, module in _accelerators().items():
        if state.get(name) is not None:
            module.set_rng_state(state[name])
    tracker = get_cuda_rng_tracker()
    states = dict(tracker.get_states())
    for name, saved in state["tracker"].items():
        if isinstance(states.get(name), torch.Generator):
            states[name].set_state(saved)
        else:
            states[name] = saved
    if states:
        tracker.set_states(states)
