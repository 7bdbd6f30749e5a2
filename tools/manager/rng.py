"""Each rank's random number generators, as plain values that any `torch.load` accepts."""

import random
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from unshard.tools.manager import layout
from unshard.tools.manager.shards import State


def capture() -> State:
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
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
        "tracker": tracker,
    }


def sharded(state: State | None) -> State:
    # Data-parallel ranks are no replicas here: each draws its own samples and dropout masks.
    return {"rng_state": ShardedObject("rng_state", state, *layout.place())}


def restore(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    tracker = get_cuda_rng_tracker()
    states = dict(tracker.get_states())
    for name, saved in state["tracker"].items():
        if isinstance(states.get(name), torch.Generator):
            states[name].set_state(saved)
        else:
            states[name] = saved
    if states:
        tracker.set_states(states)
