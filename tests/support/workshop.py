"""The run folders that the manual's examples name, made from the test checkpoints.

To try the manual by hand: `PYTHONPATH=tests python -m support.workshop FOLDER`.
"""

import shutil
import sys
from pathlib import Path

from support import story
from support.corpus import folder_of

_TUNED = "tuned-by-real-trainers"
COPIES = {
    "verl-run/global_step_100/actor": "fsdp-v1-llama/ckpt",
    "verl-lora-run/global_step_100/actor": "fsdp-lora/ckpt",
    "megatron-run": "run-lm-llama-hf-tokenizer/ckpt",
    "bridge-run": "run-bridge-pretrain-llama3/ckpt",
    "models/Llama-3.2-1B": "run-bridge-pretrain-llama3/expected",
    "swift-run/checkpoint-500": f"{_TUNED}/swift-sft-lora/output/checkpoint-3",
    "models/swift-base": f"{_TUNED}/swift-sft-lora/base",
    "swift-megatron-run/checkpoint-500": "text-glm4-swift-pp2/ckpt",
    "models/GLM-4-9B": "text-glm4-swift-pp2/hf",
    "slime-run": "text-qwen3next-slime-tp2/ckpt",
    "models/Qwen3-Next": "text-qwen3next-slime-tp2/hf",
    "trl-run": f"{_TUNED}/llamafactory-sft-full/output",
    "lora-run/checkpoint-500": f"{_TUNED}/llamafactory-sft-lora/output/checkpoint-2",
    "models/lora-base": f"{_TUNED}/llamafactory-sft-lora/base",
    "factory-run": f"{_TUNED}/llamafactory-sft-lora/output",
    "models/factory-base": f"{_TUNED}/llamafactory-sft-lora/base",
    "deepspeed-run/checkpoint-500": "trainer-deepspeed-zero3-qwen3-tied-bf16/ckpt/checkpoint-2",
    "titan-run/checkpoint/step-500": "trainer-titan-llama3/ckpt/checkpoint/step-2",
    "models/Llama-3.1-8B": "trainer-titan-llama3/hf",
}
"""Each folder, and the folder of a test checkpoint that it is a copy of."""


def furnish(folder):
    for name, source in COPIES.items():
        case, _, inner = source.partition("/")
        shutil.copytree(folder_of(case) / inner, folder / name, dirs_exist_ok=True)
    story.tokenizer().save_pretrained(folder / "verl-run/global_step_100/actor/huggingface")
    (folder / "verl-run/latest_checkpointed_iteration.txt").write_text("100")
    for step, model in zip((500, 1000, 1500), story.training()):
        model.save_pretrained(folder / f"sft-run/checkpoint-{step}")
        story.tokenizer().save_pretrained(folder / f"sft-run/checkpoint-{step}")
    (folder / "sample.txt").write_text(story.STORY)


if __name__ == "__main__":
    furnish(Path(sys.argv[1]))
