"""Which model the `output_dir` of transformers' Trainer stands for.

The Trainer puts each save in `checkpoint-N`, and the final model, if it is asked to, beside them.
Many scripts save that model in a folder of its own instead.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from unshard.arch import UnshardError
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import open_torch
from unshard.converters.runs.folder_names import (
    FROZEN_COPIES,
    TRAINER_ARGUMENTS,
    TRAINER_STATE,
    in_step_order,
    step_of,
)
from unshard.converters.runs.offers import ChoiceError
from unshard.converters.runs.roles import trainer_state
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.storage.hf_files import RECORD, is_weights
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import is_folder, real, versions
from unshard.converters.storage.protocol import StoragePath

_STEP = re.compile(r"checkpoint[-_]\d+|(epoch_\d+_)?step[-_]\d+|epoch[-_]\d+")
"""The saves that come before a final model. Accelerate's scripts use the last two names."""
_FINAL = re.compile(
    r"(?:(?:model|checkpoint|ckpt)[-_])?final(?:[-_](?:model|checkpoint|ckpt|adapter))?"
)
_COPYING_TIME = 600 * 10**9
"""Copying a run gives its files new times, in any order, up to this many nanoseconds apart."""


def steps_in(folder: StoragePath, names: Sequence[str]) -> list[StoragePath]:
    """Return the saves in a run's folder, the latest last."""
    return in_step_order(folder / name for name in names if _STEP.fullmatch(name))


def is_outdated(folder: StoragePath, steps: Sequence[StoragePath]) -> bool:
    """Return whether the final model in a folder is from before the run's last save.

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


def final_model(folder: StoragePath, steps: Sequence[StoragePath]) -> StoragePath | None:
    """Return the folder of the model that a run ended with, if the run is known to have ended.

    `folder` has no model of its own. Where several models may be the final one, that is refused.
    """
    if not steps:
        return None
    others = _models_beside(folder, steps)
    finals = [path for path in others if _FINAL.fullmatch(path.name)]
    if len(finals) == 1 and not is_outdated(finals[0], steps):
        return finals[0]
    if not _is_finished(steps[-1]):
        return None
    if later := _of_later_run(steps):
        reason = f"{later} was saved after {steps[-1].name}, so it may be from another run."
        raise ChoiceError.among(reason, [later, steps[-1], *others], is_series=False)
    ends = _saves_ended_on(steps)
    if others or len(ends) > 1:
        reason = f"the files in {folder} do not show which model the run ended with."
        raise ChoiceError.among(reason, [*ends, *others], is_series=False)
    return ends[0]


def _models_beside(folder: StoragePath, steps: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the models that a script saved in folders of its own, such as `final` or `best`."""
    saves = set(map(real, steps))
    made_from_saves = tuple(f"{step.name}-" for step in steps)  # ms-swift's `checkpoint-9-merged`.
    models = []
    for name in names_in(folder):
        path = folder / name
        if name.startswith((".", *made_from_saves)) or not is_folder(path) or real(path) in saves:
            continue
        names = names_in(path)
        is_model = HfFolder.detect(path, names) or PeftFolder.detect(path, names)
        if is_model and RECORD not in names and name not in FROZEN_COPIES:
            models.append(path)
    return models


def _is_finished(save: StoragePath) -> bool:
    """Return whether the Trainer made a save at the run's final step."""
    state = trainer_state(save)
    reached, planned = state.get("global_step"), state.get("max_steps")
    return type(reached) is int and type(planned) is int and 0 < planned <= reached


def _of_later_run(steps: Sequence[StoragePath]) -> StoragePath | None:
    """Return the newest save, if a second run in the folder made it and stopped at a lower step."""
    found = versions(step / TRAINER_STATE for step in steps)
    times = {path.parent: version.modified for path, version in found.items()}
    last = steps[-1]
    newest = max(reversed(times), key=times.__getitem__, default=last)
    if newest == last or last not in times:
        return None
    logs, last_logs = (trainer_state(save).get("log_history") for save in (newest, last))
    are_lists = isinstance(logs, list) and isinstance(last_logs, list)
    has_own_history = are_lists and not str(last_logs).startswith(str(logs).removesuffix("]"))
    return newest if has_own_history or times[newest] - times[last] > _COPYING_TIME else None


def _saves_ended_on(steps: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the save that a finished run ended on, or else all that it may have ended on."""
    last = steps[-1]
    named = trainer_state(last).get("best_model_checkpoint")
    name = PurePosixPath(named.replace("\\", "/")).name if isinstance(named, str) else None
    best = next((step for step in steps if step.name == name), last)
    if best == last:
        return [last]
    # The Trainer notes its best save whether or not it goes back to that save in the end.
    goes_back = _loads_best(last)
    if goes_back is None:
        return [best, last]
    return [best if goes_back else last]


def _loads_best(save: StoragePath) -> bool | None:
    """Return the run's `load_best_model_at_end`, if the save has its arguments."""
    with suppress(UnshardError), open_torch(save / TRAINER_ARGUMENTS) as file:
        if type(file.root) is Record and "load_best_model_at_end" in file.root.fields:
            return bool(file.root.fields["load_best_model_at_end"])
    return None
