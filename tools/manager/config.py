"""A manager's settings, gathered from the keywords of any verl release."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.live.hf_objects import check_tokenizer
from unshard.tools.manager.manifest import FOLDERS

_DEFAULT = "model", "optimizer", "extra"
_SETTINGS = "save_contents", "load_contents", "contents", "async_save", "save_lora_only"


@dataclass(frozen=True)
class ManagerConfig:
    """The objects that a manager saves and restores, and the options that it was given."""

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
    allow_mismatch: bool
    allow_lossy: bool
    reshardable: bool
    """Whether the optimizer's state is to be saved in the form that loads at any layout."""

    def check_objects(self) -> None:
        """Refuse a tokenizer or a scheduler that a save or a load would fail on."""
        if self.tokenizer is not None:
            check_tokenizer(self.tokenizer)
        needed = "state_dict", *(["load_state_dict"] if self.restore_scheduler else [])
        absent = [name for name in needed if not hasattr(self.scheduler, name)]
        if self.scheduler is not None and absent:
            raise UnshardError(
                f"the scheduler, a {type(self.scheduler).__name__}, has no {absent[0]}. Give an "
                "object that has state_dict and load_state_dict."
            )

    @property
    def live_options(self) -> dict[str, Any]:
        """The keywords that every call of a live function gets."""
        allowed = {"allow_mismatch": self.allow_mismatch, "allow_lossy": self.allow_lossy}
        return {"arch": self.arch, **allowed}


def contents(given: Any, has_optimizer: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the parts to save and the parts to load.

    `given` is a list of parts, or verl's checkpoint settings as a mapping or an object.
    """
    save = load = given
    if isinstance(given, Mapping) or hasattr(given, "save_contents"):
        # verl keeps settings of its own here too, so only a near miss is surely a mistake.
        names = given if isinstance(given, Mapping) else getattr(given, "__dict__", ())
        refuse_unknown([n for n in names if get_close_matches(n, _SETTINGS, 1, 0.8)], _SETTINGS)
        if setting(given, "async_save"):
            # verl's trainer then leaves its tracker file to the manager, and could never resume.
            raise UnshardError("this manager saves synchronously. Turn async_save off.")
        save, load = setting(given, "save_contents"), setting(given, "load_contents")
        save = setting(given, "contents") if save is None else save
    saved = _parts(_DEFAULT if save is None else save, has_optimizer)
    return saved, saved if load is None else _parts(load, has_optimizer)


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    """Refuse each keyword that is not known, and name the known keyword that is most like it."""
    problems = []
    for name in names:
        if name not in known:
            nearest = get_close_matches(name, known, 1)
            remedy = f"Did you mean `{nearest[0]}`?" if nearest else "Leave it out."
            problems.append(f"CheckpointManager has no keyword `{name}`. {remedy}")
    if problems:
        raise UnshardError(*problems)


def wants_resharding(config: Any, role: str | None) -> bool:
    """Return whether verl's config asks for optimizer state that loads at any layout.

    verl's workers pass a config with a section for each role, and its engines pass one section.
    """
    own = setting(config, role or "actor") or config
    return bool(setting(setting(own, "megatron"), "dist_ckpt_optim_fully_reshardable"))


def _parts(names: Any, has_optimizer: bool) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in FOLDERS]:
        raise UnshardError(
            f"a checkpoint cannot hold {listing(unknown)}. Choose from {listing(FOLDERS)}."
        )
    if not has_optimizer:
        names = [name for name in names if name != "optimizer"]
    return tuple(part for part in FOLDERS if part in names)


def setting(settings: Any, name: str) -> Any:
    """Return a setting from a mapping or an object, or `None` if it is absent."""
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)
