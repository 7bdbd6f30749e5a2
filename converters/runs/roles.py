"""Tell from a run's files what a model with a value head was trained to be.

A policy and a reward model can have the very same tensors: a language model with a value head.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from unshard.arch import UnshardError
from unshard.arch.names.adapters import VALUE_HEAD_FILES
from unshard.converters.runs.folder_names import SAVE, TRAINER_ARGUMENTS, TRAINER_STATE
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.protocol import StoragePath

Role = Literal["critic", "reward", "policy"]


def trainer_state(folder: StoragePath) -> dict[str, Any]:
    """Return what transformers' Trainer recorded about a save, if that can be read."""
    with suppress(UnshardError):
        if (folder / TRAINER_STATE).is_file():
            return read_json(folder / TRAINER_STATE)
    return {}


def role_of(homes: Sequence[StoragePath], is_adapter: bool) -> Role | None:
    """Return the role of the model in a save, whose folders are `homes`, if the files show one."""
    for home in homes:
        if home.name in ("critic", "_critic"):
            return "critic"
    for home in homes:
        names = names_in(home)
        if TRAINER_STATE in names:
            if not (state := trainer_state(home)):
                return None  # A state that cannot be read shows nothing, so both heads are kept.
            return "policy" if _is_of_ppo(state) else "reward"
        if TRAINER_ARGUMENTS in names and SAVE.fullmatch(home.name):
            return "policy"  # LLaMA-Factory's PPO has a loop of its own, which saves no state.
        if SAVE.fullmatch(home.name):
            break
    # LLaMA-Factory publishes a reward model as an adapter with the head in a file of its own.
    has_head_file = any(name in VALUE_HEAD_FILES for home in homes[:2] for name in names_in(home))
    return "reward" if is_adapter and has_head_file else None


def _is_of_ppo(state: dict[str, Any]) -> bool:
    """Tell PPO's state from that of the Trainer's own loop, which trains reward models."""
    logs = state.get("log_history")
    entries = logs if isinstance(logs, list) else []
    keys = {key for entry in entries if isinstance(entry, dict) for key in entry}
    has_rewards = "reward" in keys or any(key.startswith(("objective/", "ppo/")) for key in keys)
    return has_rewards or state.get("train_batch_size", 0) is None
