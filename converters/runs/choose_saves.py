"""Choosing among a run's saves: by their steps, and by whether the trainer has finished them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.runs.folder_names import TRACKER, UNFINISHED, step_of
from unshard.converters.runs.pointers import latest_save
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath

_WRITTEN_LAST = "trainer_state.json", ".metadata"
"""Files that a trainer writes at the end of a save."""
_STEPS = re.compile(r"(\d{0,18}):(\d{0,18})(?::(\d{0,18}))?")


def why_unfinished(save: StoragePath, saves: Sequence[StoragePath]) -> str | None:
    """Say what shows that a trainer is still writing a save. `saves` are all, in step order."""
    names, step = names_in(save), step_of(save.name)
    if UNFINISHED in names:
        return f"it holds {UNFINISHED}"
    with suppress(UnshardError):  # A pointer to a save that is gone says nothing about the others.
        latest = latest_save(save.parent, names_in(save.parent))
        named = latest and (-1 if latest.name == "release" else step_of(latest.name))
        if latest and step is not None and named is not None and step > named:
            return f"the run still names {latest.name} as its latest save"
    *earlier, newest = (other for other in saves if other.parent == save.parent)
    if save != newest:
        return None
    if not earlier and _is_begun_by_verl(save):
        return "it has no config yet, and the run has no tracker file"
    expected = set(names_in(earlier[-1])) if earlier else set()
    if any(name.endswith(".distcp") for name in names):
        expected.add(".metadata")
    for last in _WRITTEN_LAST:
        if last in expected and not any(name.endswith(last) for name in names):
            return f"it has no {last} yet"
    return None


def _is_begun_by_verl(save: StoragePath) -> bool:
    """Return whether verl has written a save's shards and nothing else. Adapters come later."""
    has_only_shards = names_in(save) == ["actor"] and names_in(save / "actor") == ["dist_ckpt"]
    return has_only_shards and TRACKER not in names_in(save.parent)


def chosen_saves(
    saves: Sequence[StoragePath], last: int | None, steps: str | None
) -> list[StoragePath]:
    """Return the saves that `steps` selects, or only the `last` few of those.

    `steps` is `FROM:TO:EVERY`, as in `range` but with TO included. Each part may be left out.
    """
    chosen = list(saves)
    if steps is not None:
        wanted = _parse_steps(steps)
        chosen = [save for save in saves if _number(save) in wanted]
        if not chosen:
            numbers = [_number(save) for save in saves]
            raise UnshardError(
                f"--steps {steps} selects no save. The run has the steps {listing(numbers, 20)}."
            )
    if last is not None and last < 1:
        raise UnshardError(f"--last is {last}. Give a number from 1 up.")
    return chosen[-last:] if last else chosen


def _number(save: StoragePath) -> int:
    """Return the step in a save's name, or -1 if the name has none."""
    numbers = re.findall(r"\d{1,18}", save.name)
    return int(numbers[-1]) if numbers else -1


def _parse_steps(steps: str) -> range:
    found = _STEPS.fullmatch(steps.strip())
    if not found or int(found[3] or 1) == 0:
        raise UnshardError(
            f"--steps is {steps!r}. Give FROM:TO or FROM:TO:EVERY, such as 1000:5000:500, in "
            "training steps. Any part may be left out."
        )
    return range(int(found[1] or 0), int(found[2] or 10**18) + 1, int(found[3] or 1))
