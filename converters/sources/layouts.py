"""The folders that trainers keep a run in."""

import re
from collections.abc import Iterable
from pathlib import Path

TRACKER = "latest_checkpointed_iteration.txt"
POINTERS = TRACKER, "latest", "LATEST"
"""Files that name a run's latest save."""
SIGNPOSTS = *POINTERS, "latest_train_state.pt", "ckpt_contents.json", "trainer_state.json"
"""Files that a user may name for the folder that they are in."""

SAVE = re.compile(
    r"(?:iter_|(?:best_)?global_step_?|checkpoint-|(?:epoch_\d+_)?step[-_])(\d+)|release"
)
WEIGHT_PARTS = "model", "dist_ckpt", "huggingface", "adapter", "adapter_checkpoint"
"""The folders within one of verl's saves."""
INNER = re.compile(
    rf"{'|'.join(WEIGHT_PARTS)}|weights|lora_adapter|sharded|consolidated|pytorch_model_fsdp(_\d+)?"
)
"""Folders that are part of the save around them."""
NO_WEIGHTS = re.compile(r"optim(izer)?(_\d+)?|extra|rng(_states)?|dataloader|tokenizer|lost\+found")

CONFIG_FOLDERS = (
    *("huggingface", "hf_config_and_tokenizer", "model/huggingface", ".hf_metadata", "."),
)
TOKENIZER_FOLDERS = *CONFIG_FOLDERS, "tokenizer"
PEFT_FOLDERS = ".", "lora_adapter", "huggingface/adapter", "model/huggingface/adapter"
EXPORTS = "huggingface", "model/huggingface", "model/dist_ckpt", "adapter_checkpoint"
"""Where a save with no weights of its own may have put them."""

STATE_CHECKPOINTS = "dist_ckpt", "optimizer/dist_ckpt", "extra/dist_ckpt"
"""Distributed checkpoints that may hold nothing but optimizer and RNG state."""
STATE_FILES = {
    "optim": re.compile(r"(distrib_)?optim.*\.pt"),
    "rng_states": re.compile(r"rng_states.*\.pt"),
}


def step_of(name: str) -> int | None:
    save = SAVE.fullmatch(name)
    return int(save[1]) if save and save[1] else None


def in_step_order(paths: Iterable[Path]) -> list[Path]:
    def key(path: Path) -> list[tuple[str, int]]:
        return [
            (text, int(number or 0)) for text, number in re.findall(r"(\D*)(\d{0,18})", str(path))
        ]

    return sorted(paths, key=key)
