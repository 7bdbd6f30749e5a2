"""What a manager looks after, gathered from the keywords of any verl release."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.tools.manager.manifest import FOLDERS

_DEFAULT = "model", "optimizer", "extra"


@dataclass(frozen=True)
class ManagerConfig:
    models: Any
    role: str | None
    arch: str | None
    hf_config: Any
    tokenizer: Any
    optimizer: Any
    scheduler: Any
    restore_scheduler: bool
    save_contents: tuple[str, ...]
    load_contents: tuple[str, ...]
    peft: Any
    """Megatron-Bridge's description of the adapters, if the caller has one."""
    adapters_only: bool
    reshardable: bool
    """The optimizer's state should load at any layout."""


def contents(given: Any, has_optimizer: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What to save and what to load, from a list of parts or from verl's checkpoint settings."""
    save = load = given
    if isinstance(given, Mapping) or hasattr(given, "save_contents"):
        if setting(given, "async_save"):
            # verl's trainer then leaves its tracker file to the manager, and could never resume.
            raise UnshardError("this manager saves synchronously. Turn async_save off.")
        save, load = setting(given, "save_contents"), setting(given, "load_contents")
        save = setting(given, "contents") if save is None else save
    saved = _parts(_DEFAULT if save is None else save, has_optimizer)
    return saved, saved if load is None else _parts(load, has_optimizer)


def wants_resharding(config: Any, role: str | None) -> bool:
    """verl's workers pass a config with a section for each role, and its engines that section."""
    own = setting(config, role or "actor") or config
    return bool(setting(setting(own, "megatron"), "dist_ckpt_optim_fully_reshardable"))


def _parts(names: Any, has_optimizer: bool) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in FOLDERS]:
        raise UnshardError(
            f"a checkpoint cannot hold {listing(unknown)}. Choose from {listing(FOLDERS)}."
        )
    return tuple(p for p in FOLDERS if p in names and (has_optimizer or p != "optimizer"))


def setting(settings: Any, name: str) -> Any:
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)
