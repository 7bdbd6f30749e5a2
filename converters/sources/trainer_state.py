"""Telling a trainer's own state from weights that were saved beside the model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import is_bookkeeping
from unshard.arch.names.adapters import MODEL_ROOTS
from unshard.converters.files.dcp import Dcp
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import open_torch, unwrapped
from unshard.converters.storage.protocol import StoragePath

_STATE = re.compile(
    r"(optim|optimi[sz]ers?|opt_param_scheduler|(lr_)?schedulers?|(grad_|loss_)?scaler"
    r"|((cuda|cpu|torch|numpy|python)_)?(rng|random)|(train_|data_?)?(data_?)?loader"
    r"|rerun_state_machine|train(er|ing)?_(state|args)|args|common_state|content_metadata)"
    r"(_?\d+|_states?|_state_dict|_tracker_states|_rng_state)*",
    re.IGNORECASE,
)
_CHAINED = re.compile(r"(chained_\d+\.)*")
_FILES = re.compile(r"(.+)\.(safetensors|bin|pt|pth)")
_MODEL_FILES = re.compile(
    r"(pytorch_|adapter_|shard-\d+-)?model(-\d+-of-\d+|_fsdp.*)?|consolidated.*|common|data"
    r"|latest_train_state|(model|extra_state|optim)_world_size_.*|(bf16_)?(zero_pp|mp)_rank_.*|sampler(_\d+)?"
    r"|optimizer_\d+_rank\d+|dl_state_dict(_\d+)?"
)
_MOST_OBJECTS = 64


def is_trainers(key: str) -> bool:
    """Whether the first word of a key is, as a whole, one that trainers keep their state under."""
    chain = _CHAINED.match(key)
    first = re.split(r"[./]", key[chain.end() if chain else 0 :], maxsplit=1)[0]
    return _STATE.fullmatch(first) is not None


def other_tensors(saved: Any, but: Sequence[Any] = ()) -> Iterator[str]:
    """The keys of a saved dict under which there are tensors that are not the trainer's."""
    for key, value in saved.items() if type(saved) is dict else ():
        if type(key) is str and not is_trainers(key) and _holds_tensor(value, {*map(id, but)}):
            yield key


def other_objects(dcp: Dcp) -> Iterator[str]:
    """Entries that were pickled whole, and that hold such tensors."""
    keys = (key for key in dcp.object_keys if not is_bookkeeping(key))
    unknown = [key for key in keys if not any(map(is_trainers, (key, *dcp.path_of(key))))]
    for key in unknown[:_MOST_OBJECTS]:
        with suppress(UnshardError):  # What cannot be read is of no use to anyone.
            if _holds_tensor(dcp.saved_object(key), set()):
                yield key


def other_files(names: Sequence[str]) -> list[str]:
    """Files of tensors that are neither the model's nor its trainer's."""
    stems = {name: found[1] for name in names if (found := _FILES.fullmatch(name))}
    return [
        n for n, stem in stems.items() if not (is_trainers(stem) or _MODEL_FILES.fullmatch(stem))
    ]


def holds_weights(path: StoragePath) -> bool:
    """Whether a file that lies among a trainer's own is a dict of other tensors."""
    if path.suffix == ".safetensors":
        return True
    with suppress(UnshardError), open_torch(path) as file:
        return any(other_tensors(file.root))
    return False


def flattened_prefix(names: list[str]) -> str:
    """What a script or a wrapping module put before every name of the model."""
    for name in names:
        for root in MODEL_ROOTS:
            if (at := f".{name}".find(f".{root}")) >= 0:
                return name[:at] if all(other.startswith(name[:at]) for other in names) else ""
    return ""


def _holds_tensor(value: Any, seen: set[int]) -> bool:
    """Of more than one element, since a scalar is a counter or a loss."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is Record:
            kind, args = unwrapped(value)
            if kind.startswith("_rebuild_tensor") and args[2:3] not in ((), ((),), ((1,),)):
                return True
            waiting.append(value.state)
        elif type(value) is dict:
            waiting += (
                item for key, item in value.items() if not (type(key) is str and is_trainers(key))
            )
        elif type(value) in (list, tuple):
            waiting += value
    return False
