"""The programs that are timed, and how each one's output is checked."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from checkpoints import size_of
from measure import Failure
from safetensors import safe_open

UNSHARD = Path(sys.executable).with_name("unshard")
VERL = "verl==0.9.1"
# What its merger imports. verl's own requirements add a training stack that the merger never uses.
_VERL_NEEDS = [
    "accelerate",
    "codetiming",
    "omegaconf",
    "ray>=2.41",
    "tensordict>=0.8,!=0.9.0,<=0.10",
    "transformers>=5.5.3,!=5.6.0,<5.11",
]


@dataclass(frozen=True)
class Contender:
    name: str
    command: Callable  # job -> argv
    check: Callable  # job -> None, or raises Failure
    env: dict = field(default_factory=dict)
    open_files: int = 0  # `ulimit -n`; 0 leaves it as it is
    # job -> {"seconds": ..., "peak_mb": ...}, for a command that times a part of itself
    figures: Callable = lambda job: {}


def _check_tensor(name, found, truth, dtype):
    expected = truth.merged(name)
    expected = expected.to(dtype or expected.dtype)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise Failure(f"{name} is {found.dtype} {list(found.shape)}")
    if name in truth.adapted:
        # The order of a sum may differ, and move the result by one step of bfloat16.
        same = torch.allclose(found.float(), expected.float(), rtol=2**-7, atol=1e-6)
    else:
        same = torch.equal(found, expected)
    if not same:
        raise Failure(f"{name} has wrong values")


def check_weights(job, dtype=None, tied_copy=False):
    """Every tensor is there once, with the right bits; `tied_copy` allows a redundant head."""
    missing = set(job.truth.names)
    for path in sorted(job.output.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in missing:
                    missing.remove(name)
                    _check_tensor(name, file.get_tensor(name), job.truth, dtype)
                elif not (tied_copy and name == "lm_head.weight"):
                    raise Failure(f"{name} is unexpected, or was written twice")
    if missing:
        raise Failure(f"{len(missing)} tensors are missing, such as {min(missing)}")


def _check_copy(job):
    if size_of(job.output) != size_of(job.source):
        raise Failure("the copy differs in size")


def _check_json(job):
    text = job.log.read_text()
    try:
        # Notes on stderr share the log with the document.
        json.JSONDecoder().raw_decode(text, text.index("{"))
    except ValueError as error:
        raise Failure(f"no JSON in {text[:200]!r}") from error


def _check_help(job):
    if "convert" not in job.log.read_text():
        raise Failure("the help does not mention `convert`")


def _check_imports(job):
    imported = set(re.findall(r"^import time:.*\| +(\w+)", job.log.read_text(), re.MULTILINE))
    if "unshard" not in imported:
        raise Failure("the imports were not recorded")
    if heavy := imported & {"torch", "transformers", "megatron"}:
        raise Failure(f"conversion imported {', '.join(sorted(heavy))}")


def convert(dtype=None, open_files=0, synced=False):
    """Unless it is `synced`, the run ends before its output is on the disk, as `cp` does."""
    flags = ["--dtype", dtype] if dtype else []
    flags += [] if synced else ["--no-fsync"]
    return Contender(
        "unshard",
        lambda job: [UNSHARD, "convert", job.source, job.output, *flags],
        lambda job: check_weights(job, dtype and getattr(torch, dtype)),
        open_files=open_files,
    )


def inspect(open_files=0):
    return Contender(
        "unshard inspect",
        lambda job: [UNSHARD, "inspect", job.source, "--json"],
        _check_json,
        open_files=open_files,
    )


def convert_without_torch(source, *flags):
    return Contender(
        " ".join([source.parent.name, *flags]),
        lambda job: [UNSHARD, "convert", source, job.output, *flags],
        _check_imports,
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )


def _verl_python(work):
    """verl pins packages that the project must not, so it gets an environment of its own."""
    folder = work / "verl-env"
    python, ready = folder / "bin" / "python", folder / "ready"
    # The same torch as the other contenders, first, so that nothing pulls in another.
    installs = [[f"torch=={torch.__version__.split('+')[0]}"], _VERL_NEEDS, ["--no-deps", VERL]]
    if not ready.exists() or ready.read_text() != repr(installs):
        print(f"Installing {VERL} in {folder}", file=sys.stderr)
        steps = [[python, "-m", "pip", "install", "--quiet", *packages] for packages in installs]
        for step in [[sys.executable, "-m", "venv", folder], *steps]:
            done = subprocess.run(step, capture_output=True, text=True)
            if done.returncode:
                raise Failure(f"could not install {VERL}: {done.stderr[-1000:]}")
        ready.write_text(repr(installs))
    return python


def _verl_command(job):
    merge = [_verl_python(job.work), "-m", "verl.model_merger", "merge", "--backend", "fsdp"]
    return [*merge, "--local_dir", job.source, "--target_dir", job.output]


HELP = Contender("unshard", lambda job: [UNSHARD, "--help"], _check_help)
CP = Contender(
    "cp", lambda job: ["cp", "-r", "--reflink=never", job.source, job.output], _check_copy
)
CP_AND_SYNC = Contender(
    "cp",
    lambda job: ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', job.source, job.output],
    _check_copy,
)
VERL_MERGER = Contender(
    "verl",
    _verl_command,
    lambda job: check_weights(job, torch.bfloat16, tied_copy=True),
    env={"HF_HUB_OFFLINE": "1"},
)
TORCH_LOADER = Contender(
    "torch",
    lambda job: [sys.executable, Path(__file__).with_name("torch_peer.py"), job.source, job.output],
    check_weights,
)
