"""Which model the `output_dir` of transformers' Trainer stands for.

The Trainer puts each save in `checkpoint-N`, and the final model, if it is asked to, beside them.
"""

import re
from collections.abc import Sequence

from unshard.converters.runs.folder_names import in_step_order, step_of
from unshard.converters.runs.roles import trainer_state
from unshard.converters.storage.hf_files import is_weights
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import versions
from unshard.converters.storage.protocol import StoragePath

_STEP = re.compile(r"checkpoint[-_]\d+|(epoch_\d+_)?step[-_]\d+|epoch[-_]\d+")
"""The saves that come before a final model. Accelerate's scripts use the last two names."""
_COPYING_TIME = 600 * 10**9
"""Copying a run gives its files new times, in any order, up to this many nanoseconds apart."""


def steps_in(folder: StoragePath, names: Sequence[str]) -> list[StoragePath]:
    """Return the saves in a run's folder, the latest last."""
    return in_step_order(folder / name for name in names if _STEP.fullmatch(name))


def is_outdated(folder: StoragePath, steps: Sequence[StoragePath]) -> bool:
    """Return whether the model in a run's folder is from before the last save.

    A run that is resumed or started again leaves the old final model there until it finishes.
    """
    reached, saved = trainer_state(folder).get("global_step"), step_of(steps[-1].name)
    if type(reached) is int and saved is not None and saved > reached:
        return True
    final = versions(folder / name for name in names_in(folder) if is_weights(name)).values()
    last = versions(steps[-1] / name for name in names_in(steps[-1])).values()
    if not (final and last):
        return False
    return min(v.modified for v in last) - max(v.modified for v in final) > _COPYING_TIME


def last_of_finished_run(steps: Sequence[StoragePath]) -> StoragePath | None:
    """Return the last save, if the Trainer made it at the run's final step."""
    state = trainer_state(steps[-1]) if steps else {}
    reached, planned = state.get("global_step"), state.get("max_steps")
    is_finished = type(reached) is int and type(planned) is int and 0 < planned <= reached
    return steps[-1] if is_finished else None
