"""The names of the folders and files that trainers keep a run in."""

import re
from collections.abc import Iterable

from unshard.converters.storage.protocol import StoragePath

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
"""The save that a Megatron run starts from, in place of a numbered step."""
POINTERS = TRACKER, "latest", "LATEST", "LATEST.txt", "last-checkpoint"
"""Files, or links, that name a run's latest save."""
TRAINER_STATE, TRAINER_ARGUMENTS = "trainer_state.json", "training_args.bin"
LORA_SETTINGS = "lora_train_meta.json"
"""verl and the checkpoint manager write this file only in a save that has adapters."""
SIGNPOSTS = *POINTERS, "latest_train_state.pt", "ckpt_contents.json", TRAINER_STATE
"""Files that stand for their folder when a user names one."""

SAVE = re.compile(
    r"(?:iter_|(?:best_)?global_step_?|checkpoint[-_]|(?:epoch_\d+_)?step[-_])(\d+)|release"
)
NUMBERED = re.compile(r"([A-Za-z]+[-_=]|\d+[-_]){0,6}\d+")
"""What scripts call their saves: `epoch_3`, `ckpt-100`, `100`."""
WEIGHT_PARTS = "model", "dist_ckpt", "huggingface", "adapter", "adapter_checkpoint"
"""The folders within one of verl's saves."""
INNER = re.compile(
    rf"{'|'.join(WEIGHT_PARTS)}|weights|lora_adapter|sharded|consolidated|pytorch_model_fsdp(_\d+)?"
)
"""Folders that are part of the save around them."""
NO_WEIGHTS = re.compile(r"optim(izer)?(_\d+)?|extra|rng(_states)?|dataloader|tokenizer|lost\+found")
FROZEN_COPIES = "ref", "reference"
"""TRL keeps the adapter that a run started from in such a folder, to compare the policy with."""

CONFIG_FOLDERS = (
    *("huggingface", "hf_config_and_tokenizer", "model/huggingface", ".hf_metadata", "."),
)
TOKENIZER_FOLDERS = *CONFIG_FOLDERS, "tokenizer"
PEFT_FOLDERS = ".", "lora_adapter", "huggingface/adapter", "model/huggingface/adapter"
EXPORTS = "huggingface", "model/huggingface", "model/dist_ckpt", "adapter_checkpoint"
"""The folders that may hold the weights of a save that has only the trainer's state."""

UNFINISHED = ".incomplete"
"""NeMo AutoModel keeps this file in a save until all of it is written."""

STATE_CHECKPOINTS = (
    *("dist_ckpt", "optimizer/dist_ckpt", "extra/dist_ckpt"),
    *("optim", "optimizer", "optimizer/optim", "optimizer_0"),
)
"""Distributed checkpoints that may hold nothing but optimizer and RNG state."""
STATE_FILES = {
    "optim": re.compile(r"(distrib_)?optim.*\.pt"),
    "rng_states": re.compile(r"rng_states.*\.pt"),
    "rng": re.compile(r"rng_(dp|global)_rank_\d+\.pt"),
}
ACCELERATE_SIGNS = re.compile(r"trainer_state\.json|random_states_0\.pkl|pytorch_model_fsdp.*")
"""Any of these shows that a folder is a save of HF's Trainer or of Accelerate."""
ACCELERATE_STATE = re.compile(
    r"(optimizer|scheduler|scaler)\.(pt|bin)|optimizer_0_rank\d+\.bin"
    r"|rng_state(_\d+)?\.pth|random_states_\d+\.pkl"
)
FURTHER_MODEL = re.compile(r"(pytorch_model(_fsdp)?|model)_[1-9]\d*(_rank\d+)?(\.\w+)?")
"""A second model in one of Accelerate's saves. Its optimizer may have any number."""

UNREAD = {
    r".*\.nemo|model_config\.yaml": "a NeMo 1 checkpoint",
    r"consolidated(\.\d+)?\.(pth|safetensors)": "a checkpoint in Meta's or Mistral's own format",
    r"(meta|hf|torchtune)_model_\d+.*\.pt": "a torchtune checkpoint",
    r".*\.gguf": "a GGUF model",
    r"_CHECKPOINT_METADATA|manifest\.ocdbt|flax_model.*\.msgpack": "an Orbax or Flax checkpoint",
    r"tf_model.*\.h5": "a TensorFlow model",
    r"(ep\d+-)?(ba\d+|latest)-rank\d+\.pt": "a Composer checkpoint",
    r".*rank-?\d+-of-\d+.*\.pth": "a PyTorch/XLA FSDP checkpoint",
    r".*_pp-rank-\d+-of-\d+_tp-rank-.*|checkpoint_metadata\.json": "a Nanotron checkpoint",
}
"""Files of formats that unshard does not read, so that a refusal can name the format."""


def step_of(name: str) -> int | None:
    """Return the step that the name of a save's folder gives."""
    save = SAVE.fullmatch(name)
    return int(save[1]) if save and save[1] else None


def in_step_order(paths: Iterable[StoragePath]) -> list[StoragePath]:
    """Sort paths so that the numbers in them count by their value."""

    def key(path: StoragePath) -> list[tuple[str, int]]:
        return [
            (text, int(number or 0)) for text, number in re.findall(r"(\D*)(\d{0,18})", str(path))
        ]

    return sorted(paths, key=key)


def unread_format(name: str) -> str | None:
    """Return the description of the unsupported format that a file is in, if any."""
    return next((kind for pattern, kind in UNREAD.items() if re.fullmatch(pattern, name)), None)
