"""The trainers, each with the releases of transformers and PEFT that it supports."""

import os
import subprocess
import sys
from pathlib import Path

from support.upstream import unpacked

_DATA = (
    *("datasets==4.0.0", "pandas==2.3.3", "pyarrow==21.0.0", "dill==0.3.8"),
    *("multiprocess==0.70.16", "xxhash==3.6.0", "pytz==2025.2"),
)
_OLDER = (
    *("transformers==5.6.0", "tokenizers==0.22.2", "huggingface_hub==1.8.0", "peft==0.18.1"),
    *("trl==0.24.0", "accelerate==1.11.0", "httpx==0.28.1", "httpcore==1.0.9"),
)
_LLAMAFACTORY = "llamafactory==0.9.5", "omegaconf==2.4.0", "einops==0.8.2"
_SWIFT = (
    *("ms-swift==4.6.0", "modelscope==1.33.0", "addict==2.4.0", "dacite==1.9.2"),
    *(
        "json-repair==0.52.0",
        "binpacking==1.5.2",
        "future==1.0.0",
        "msgspec==0.19.0",
        "einops==0.8.2",
    ),
)
_STACKS = {
    "trl": (("trl==1.21.0", "datasets==4.8.4", "httpx==0.28.1", "httpcore==1.0.9"), _DATA),
    "llamafactory": (_LLAMAFACTORY, _OLDER, _DATA),
    "swift": (_SWIFT, ("datasets==4.8.4",), _OLDER, _DATA),
}
_TASKS = {
    "trl": ("sft", "dpo", "reward"),
    "llamafactory": ("sft", "reward"),
    "swift": ("sft", "reward"),
}
SLOWER = "llamafactory", "swift"
_SETTINGS = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("DO_NOT_TRACK", "OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE", "USE_HF"), "1"),
    "WANDB_MODE": "disabled",
    "CUDA_VISIBLE_DEVICES": "",
    "TQDM_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or each start would compile the trainer anew.
}


def runs_of(*trainers):
    return [f"{t}-{task}-{how}" for t in trainers for task in _TASKS[t] for how in ("full", "lora")]


def train(trainer, folder):
    """Makes each of a trainer's runs in `folder`."""
    path = [
        *(unpacked(*requirements) for requirements in _STACKS[trainer]),
        Path(__file__).parents[1],
    ]
    caches = dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), str(folder / "cache"))
    environment = os.environ | _SETTINGS | caches | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = sys.executable, "-m", "trainers.train", folder, *runs_of(trainer)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
