"""Tell a trainer's own state from weights that were saved beside the model.

An optimizer's moments, RNG states and counters are left out of a conversion without a word.
Anything that looks like weights, such as an EMA copy, is listed in `Catalogue.others` wherever it
is kept, so that it is never dropped or pruned unasked.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import is_bookkeeping
from unshard.converters.files.dcp import Dcp
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import dtype_of, open_torch, sizes, well_formed
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Shape


def _step(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches one whole step of a dotted key."""
    endings = r"(_?\d+|_states?|_state_dict|_tracker_states|_rng_state)*"
    return re.compile(rf"(?<![^./])({pattern}){endings}(?![^./])", re.IGNORECASE)


def _word(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches whole words of a key, between dots or underscores."""
    return re.compile(rf"(?<![^./_-])({pattern})\d*(?![^./_-])", re.IGNORECASE)


_OPTIMIZERS = r"optim|(base_)?optimi[sz]ers?"
_MACHINERY = (
    r"opt_param_scheduler|(lr_)?schedulers?|(grad_|loss_)?scaler|rerun_state_machine"
    r"|((cuda|cpu|torch|numpy|python)_)?(rng|random)|(train_|data_?)?(data_?)?loader"
)
_CONTAINERS = r"train(er|ing)?_(state|args)|args|common_state|content_metadata"
"""Steps under which a trainer keeps whatever it likes."""
_TRAINERS = _step(f"{_OPTIMIZERS}|{_MACHINERY}|{_CONTAINERS}")
_IN_OPTIMIZER = _step(f"{_OPTIMIZERS}|opt")
_IN_MACHINERY = _step(f"{_MACHINERY}|(data_)?sampler|random_ltd|(replay_|grad_)?buffer")
_IN_CONTAINER = _step(f"{_CONTAINERS}|state|extra|loops|callbacks|hyper_parameters")
_AVERAGE = _word(r"emas?|swa|shadow|averaged?|averaging|polyak|slow|lookahead|teacher")
_MOMENT = _word(r"exp_avg|momentum")
_RUNNING_AVERAGE = _step(r"ax|param_exp_avg")
"""Optimizers that average the weights, such as torch's ASGD, keep the average under these names."""
_MASTER = _word(r"masters?|fp32|state")
_STATISTIC = _word(r"loss(es)?|metrics?|history|scores?|rewards|acc(uracy)?|norms|lrs?|betas")
_PER_PARAMETER = re.compile(r"(?<![^.])state\.(\d+|.+\.(weight|bias))\.")
_PARAMETER = ".weight", ".bias", "logit_scale"
_LONG_VECTOR = 1 << 16
"""In a trainer's container, a vector this long is flattened weights rather than a history."""
_SMALLEST_MATRIX = 16
"""A matrix with fewer values there is a table of settings."""

_CHAINED = re.compile(r"(chained_\d+\.)*")
_FILES = re.compile(r"(.+)\.(safetensors|bin|pt|pth|pkl|ckpt)")
_MODEL_FILES = re.compile(
    r"(pytorch_|adapter_|shard-\d+-)?model(-\d+-of-\d+|_fsdp.*)?|consolidated.*|common|data"
    r"|latest_train_state|(model|extra_state|optim)_world_size_.*|(bf16_)?(zero_pp|mp)_rank_.*"
    r"|sampler(_\d+)?|optimizer_\d+_rank\d+|dl_state_dict(_\d+)?"
)
_STATE_FILE = re.compile(
    r"(?!model_)(.*(?P<optimizer>optim)|extra_state|rng|random_states).*\.(pt|pth|bin|pkl)"
)
_MOST_OBJECTS = 64
_LONGEST_KEY = 500


def is_trainers(key: str) -> bool:
    """Return whether the first step of a key is one that trainers keep their state under."""
    chain = _CHAINED.match(key)
    return _TRAINERS.match(key, chain.end() if chain else 0) is not None


def is_average(key: str) -> bool:
    """Return whether a key has a word for averaged weights in it, such as `ema`."""
    return _AVERAGE.search(key) is not None


def looks_like_weights(key: str, shape: Shape = (8, 8), floating: bool = True) -> bool:
    """Return whether a tensor that is saved beside the model, under this dotted key, is weights.

    With no shape, the question is whether any tensor under the key could be weights.

    >>> looks_like_weights("train_state.ema.0", (64,))
    True
    >>> looks_like_weights("optimizer.state.norm.weight.exp_avg", (64,))
    False
    """
    if is_bookkeeping(key) or not all(shape):
        return False
    named = key.endswith(_PARAMETER)
    if _IN_OPTIMIZER.search(key) or _PER_PARAMETER.search(key):
        if _RUNNING_AVERAGE.search(key):
            return True
        if _MOMENT.search(key) or prod(shape) == 1:
            return False
        return is_average(key) or (named and not _MASTER.search(key))
    if named:
        return True
    if prod(shape) == 1 or (len(shape) == 1 and (not floating or _STATISTIC.search(key))):
        return False
    if is_average(key):
        return True
    if _IN_MACHINERY.search(key):
        return False
    if _IN_CONTAINER.search(key):
        return floating and prod(shape) >= (_SMALLEST_MATRIX if len(shape) > 1 else _LONG_VECTOR)
    return True


def other_weights(saved: Any, but: Iterable[Any] = (), under: str = "") -> list[str]:
    """Return the keys under which a saved object holds weights.

    `but` are the model's own state dicts, and `under` is the key of the object itself.
    """
    but = list(but)
    found = [each for each in _tensors(saved, under, but) if looks_like_weights(*each[:3])]
    # A second reference to the model, as among a run's hyperparameters, holds nothing new.
    own = {storage for *_, storage in _tensors(but, "", ())} if found else set()
    return _shortened(key for key, _, _, storage in found if storage is None or storage not in own)


def other_weights_in_dcp(dcp: Dcp, own: Collection[str]) -> list[str]:
    """Return the keys under which a distributed checkpoint holds weights besides the keys `own`."""
    found = []
    for key in dcp.tensor_keys:
        if key not in own and looks_like_weights(key, *dcp.shape_and_floating(key)):
            found.append(key)
    # Any entry that was pickled whole may hold tensors. Those that do are the largest.
    for key in dcp.largest_objects(filter(looks_like_weights, dcp.object_keys), _MOST_OBJECTS):
        with suppress(UnshardError):  # What cannot be read is of no use to anyone.
            found += other_weights(dcp.saved_object(key), under=key)
    return _shortened(found)


def other_weights_in_file(path: StoragePath, under: str = "") -> list[str]:
    """Return the keys under which a file of a trainer's state holds weights, if it is readable."""
    with suppress(UnshardError), open_torch(path) as file:
        return [f"{key} in {path.name}" for key in other_weights(file.root, under=under)]
    return []


def other_weights_in_state_files(folder: StoragePath) -> list[str]:
    """Return the weights in files such as `optimizer.pt`. One rank's file stands for all ranks'."""
    kinds: dict[str, re.Match[str]] = {}
    for file in map(_FILES.fullmatch, names_in(folder)):
        if file and is_trainers(file[1]):
            kinds.setdefault(file[1].rstrip("0123456789"), file)
    return [
        key for file in kinds.values() for key in other_weights_in_file(folder / file[0], file[1])
    ]


def other_weights_in_any(paths: Iterable[StoragePath]) -> list[str]:
    """Return the weights in those of a save's files that are named as optimizer or RNG state."""
    found = []
    for path in paths:
        if named := _STATE_FILE.fullmatch(path.name):
            found += other_weights_in_file(path, "optimizer" if named["optimizer"] else "state")
    return found


def other_files(names: Sequence[str]) -> list[str]:
    """Return the files of tensors whose names are neither a model's nor its trainer's."""
    stems = {name: found[1] for name in names if (found := _FILES.fullmatch(name))}
    return [
        n for n, stem in stems.items() if not (is_trainers(stem) or _MODEL_FILES.fullmatch(stem))
    ]


def holds_weights(path: StoragePath) -> bool:
    """Return whether a file that lies among a trainer's own files holds weights."""
    stem = path.name.removesuffix(path.suffix)
    return path.suffix == ".safetensors" or bool(other_weights_in_file(path, stem))


def _shortened(keys: Iterable[str]) -> list[str]:
    """Cut each key after the step that names the weights, and list each result once."""

    def short(key: str) -> str:
        steps = key.split(".")
        for count, step in enumerate(steps, 1):
            if not (_TRAINERS.fullmatch(step) or _IN_CONTAINER.fullmatch(step) or step.isdigit()):
                return ".".join(steps[:count])
        return key

    return list(dict.fromkeys(map(short, keys)))


def _tensors(saved: Any, key: str, but: Iterable[Any]) -> Iterator[tuple[str, Shape, bool, Any]]:
    """Yield each tensor or array in an object: its key, shape, floatingness and storage's key."""
    waiting, seen = [(key, saved)], set(map(id, but))
    while waiting:
        key, value = waiting.pop()
        if type(value) not in (Record, dict, list, tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is dict:
            waiting += ((_joined(key, name), item) for name, item in reversed(value.items()))
        elif type(value) is not Record:
            waiting += ((key, item) for item in value)
        elif value.kind.startswith("_rebuild_tensor") or value.kind == "_reconstruct":
            with suppress(UnshardError), well_formed("tensor"):
                yield key, *_described(value)
        else:
            waiting += (key, value.args), (key, value.state)


def _joined(key: str, name: object) -> str:
    if type(name) not in (str, int) or name == "_local_tensor" or len(key) > _LONGEST_KEY:
        return key
    return f"{key}.{name}" if key else str(name)


def _described(record: Record) -> tuple[Shape, bool, str | None]:
    if record.kind == "_reconstruct":  # A numpy array.
        _, shape, dtype, *_ = record.state
        return sizes(shape), dtype.args[0].startswith("f"), None
    _, storage_class, storage, *_ = record.args[0].args
    dtype = dtype_of(record.args[6] if record.kind.endswith("v3") else storage_class)
    return sizes(record.args[2]), dtype.floating, storage if type(storage) is str else None
