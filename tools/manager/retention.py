"""Delete a run's oldest checkpoints. They are found on the disk, so earlier jobs' saves count."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import names_in
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.manifest import Manifest

# Any other number may tell runs apart, as in exp1/actor and warmup_steps=100/latest.
_STEP = re.compile(
    r"((?:.*[-_.])?(?:global)?(?:step|iter|iteration|epoch|ckpt|checkpoint)[-_=]?|)(\d+)", re.I
)


def keep_newest(count: int, path: Path, new: Manifest, saved: Sequence[Path]) -> None:
    """Keep the newest `count` checkpoints up to the one at `path`, and delete the older ones.

    `saved` lists the checkpoints that this process has saved.
    """
    step, named = _earlier_steps(path, new.global_step)
    earlier = (
        list(named)
        if step is not None
        else [other for other in saved if other.parent == path.parent and other != path]
    )
    # A link leads to another run's checkpoint, or to one that someone wants to keep.
    earlier = [other for other in earlier if not _linked(other, path)]
    # A number in a name is a step only if the checkpoints themselves say so.
    whole = [
        (folder, manifest)
        for folder, manifest in _whole(earlier, new.role)
        if folder in saved or (step, named.get(folder)) == (new.global_step, manifest.global_step)
    ]
    for folder, manifest in whole[: max(0, len(whole) - (count - 1))]:
        try:
            manifests.delete(folder, manifest)
        except (OSError, UnshardError) as error:
            # The new checkpoint is whole, so this is no reason to stop training.
            warnings.warn(f"The old checkpoint {folder} stays: {error}", stacklevel=2)
        if folder.parent != path.parent:
            with suppress(OSError):
                folder.parent.rmdir()


def _earlier_steps(path: Path, global_step: int) -> tuple[int | None, dict[Path, int]]:
    """Return the step in the path, and the paths that differ only by a lower step, oldest first."""
    for folder in path, path.parent:
        match = _STEP.fullmatch(folder.name)
        if match and (match[1] or int(match[2]) == global_step):
            others = (_STEP.fullmatch(name) for name in names_in(folder.parent))
            steps = sorted((int(m[2]), m[0]) for m in others if m and m[1] == match[1])
            rest = path.relative_to(folder)
            own = int(match[2])
            return own, {folder.parent / name / rest: step for step, name in steps if step < own}
    return None, {}


def _linked(other: Path, path: Path) -> bool:
    return other.is_symlink() or (other.parent != path.parent and other.parent.is_symlink())


def _whole(folders: Sequence[Path], role: str) -> Iterator[tuple[Path, Manifest]]:
    """Yield each folder that holds a whole checkpoint of this role, with its manifest."""
    for folder in folders:
        with suppress(UnshardError, OSError):
            found = manifests.read(folder)
            if found and found.role == role and not found.damaged(folder, list(found.files)):
                yield folder, found
