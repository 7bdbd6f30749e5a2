"""All the saves of a run, whatever its pointer says."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.runs.folder_names import INNER, NO_WEIGHTS, NUMBERED, SAVE, in_step_order
from unshard.converters.runs.locate import DEPTH, Formats, choices, format_of, is_stub
from unshard.converters.storage.hf_files import RECORD
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import absolute, is_folder, real
from unshard.converters.storage.protocol import StoragePath


def saves_of(
    run: StoragePath, formats: Formats, but: StoragePath | None = None
) -> list[StoragePath]:
    """Return the folders of a run's saves, in step order. Nothing under `but` is looked at."""
    if not run.is_dir():
        raise UnshardError(f"{run} is not a folder. Give the folder that holds a run's saves.")
    saves = in_step_order(_saves(run, formats, DEPTH, {real(but or run), real(run)}))
    if not saves:
        raise UnshardError(
            f"{run} holds no saves such as global_step_10, iter_0000010 or checkpoint-10. Give "
            "the run's folder, or leave out --all, --last and --steps to use one checkpoint."
        )
    return saves


def outputs_of(
    saves: Sequence[StoragePath], formats: Formats
) -> dict[StoragePath, dict[Path, StoragePath]]:
    """Map each save to its models: a relative name for the output, and the folder to convert."""
    # A folder that all saves are in, such as `checkpoint` or `_actor`, adds nothing to their names.
    above = next(p for p in saves[0].parents if all(save.is_relative_to(p) for save in saves))
    models = {save: _models(save, formats) for save in saves}
    # One step with a critic gives the actor a folder of its own in every step.
    several = any(len(found) > 1 for found in models.values())
    return {
        save: {
            Path(save.relative_to(above), role if several else ""): path
            for role, path in found.items()
        }
        for save, found in models.items()
    }


def _saves(
    folder: StoragePath, formats: Formats, depth: int, seen: set[StoragePath]
) -> Iterator[StoragePath]:
    names = names_in(folder)
    for name in names:
        path = folder / name
        if name[0] == "." or NO_WEIGHTS.fullmatch(name) or not is_folder(path):
            continue
        if real(path) in seen or _is_output(path) or is_stub(path):
            continue
        if path.is_symlink() and not SAVE.fullmatch(name) and SAVE.fullmatch(real(path).name):
            continue  # Such as `best`: one more name for a save.
        seen.add(real(path))
        if SAVE.fullmatch(name) or ("latest" in names and _has_shards(path, formats)):
            yield path
        elif depth:
            within = list(_saves(path, formats, depth - 1, seen))
            numbered = NUMBERED.fullmatch(name) and not INNER.fullmatch(name)
            yield from within or ([path] if numbered and choices(path, formats) else [])


def _is_output(folder: StoragePath) -> bool:
    return (folder / RECORD).exists() and not (folder / ".metadata").exists()


def _has_shards(folder: StoragePath, formats: Formats) -> bool:
    """Tell a save by its files, since DeepSpeed's saves may have any name."""
    kind = format_of(folder, formats)
    return kind is not None and not (kind.exported or kind.last_resort)


def _models(save: StoragePath, formats: Formats) -> dict[Path, StoragePath]:
    """Return a save's models by role, such as `actor`. Faults are reported when it is converted."""
    try:
        found = [absolute(path) for path in choices(save, formats)]
    except UnshardError:
        found = []
    within = [
        Path(p.relative_to(absolute(save))) for p in found if p.is_relative_to(absolute(save))
    ]
    roles = [Path(*(p for p in path.parts if not _is_part(p))) for path in within]
    if len(set(roles)) < len(roles):
        roles = within
    return {role: save / role for role in roles} or {Path(): save}


def _is_part(name: str) -> bool:
    return bool(INNER.fullmatch(name) or SAVE.fullmatch(name))
