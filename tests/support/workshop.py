"""The run folders that the manual's examples name, made from the test checkpoints.

To try the manual by hand: `PYTHONPATH=tests python -m support.workshop FOLDER`.
"""

import shutil
import sys
from pathlib import Path

from support import story
from support.corpus import folder_of

COPIES = {
    "verl-run/global_step_100/actor": "fsdp-v1-llama/ckpt",
    "megatron-run": "run-lm-llama-hf-tokenizer/ckpt",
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
