"""Using a checkpoint without converting it: iterating, loading, averaging, and running it."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

from checkpoints import Generated
from contenders import UNSHARD, Contender, check_weights, convert
from measure import Failure
from models import CONFIGS, deepseek_v3
from safetensors.torch import save_file
from scenarios import DIST_TP2, WARM, Scenario
from targets import Target, faster, megabytes, within

SAVES = 4
MERGEKIT = "mergekit==0.1.5"
_WIDE = {"hidden_size": 1024, "intermediate_size": 1024, "moe_intermediate_size": 1600}
CONFIGS["full"]["experts"] = deepseek_v3(4, 0, 64) | _WIDE  # 2.5 GB of experts, in bf16.
CONFIGS["tiny"]["experts"] = deepseek_v3(2, 0, 16)

_ITERATE = """
import sys, time
import ml_dtypes  # It gives numpy bfloat16, and takes a second to import.
start = time.perf_counter()
from unshard.registry import open_checkpoint
with open_checkpoint(sys.argv[1], "np") as model:
    size = 0
    for name, tensor in model:
        size += tensor.nbytes
        del tensor
print("bytes", size, "seconds", time.perf_counter() - start)
"""
_LOAD = """
import sys
from unshard.registry import load_model
model = load_model(sys.argv[1])
print("bytes", sum(weight.nbytes for weight in model.parameters()))
"""
_IMPORT = "from transformers import Qwen2ForCausalLM"


def _sizes(job):
    return [job.truth[name].nbytes for name in job.truth.names]


def _check_size(job):
    if f"bytes {sum(_sizes(job))}" not in job.log.read_text():
        raise Failure("the model has another size")


def _script(name, code, check=_check_size):
    def figures(job):
        sizes = _sizes(job)
        counts = {"model MB": sum(sizes) / 1e6, "largest MB": max(sizes) / 1e6}
        timed = re.search(r"seconds (\S+)", job.log.read_text())
        return {"counts": counts} | ({"seconds": float(timed[1])} if timed else {})

    def command(job):
        return [sys.executable, "-c", code, job.source]

    return Contender(name, command, check, figures=figures)


def _beyond_largest(own):
    return own["peak_mb"] - own["counts"]["largest MB"]


def _beyond_model(own, imports):
    extra = own["peak_mb"] - imports["peak_mb"] - own["counts"]["model MB"]
    return extra / own["counts"]["largest MB"]


def _at_step(tensor, step):
    return tensor * (1 + step / 8)


def _write_model(weights, folder, step=0):
    shutil.copytree(folder / "huggingface", save := folder / f"checkpoint-{step + 1}")
    tensors = {name: _at_step(weights[name], step) for name in weights.names}
    save_file(tensors, save / "model.safetensors", {"format": "pt"})


def _write_run(weights, folder):
    for step in range(SAVES):
        _write_model(weights, folder, step)


class _Mean:
    """What the saves of `_write_run` average to."""

    def __init__(self, weights, exact):
        self._weights, self.names = weights, weights.names
        self.adapted = () if exact else set(weights.names)

    def merged(self, name):
        saves = (_at_step(self._weights[name], step).float() for step in range(SAVES))
        return (sum(saves) / SAVES).bfloat16()


def _check_mean(exact):
    return lambda job: check_weights(replace(job, truth=_Mean(job.truth, exact)), tied_copy=True)


def _saves(job):
    return sorted(job.source.glob("checkpoint-*"))


def _mergekit(job):
    """mergekit's linear merge, with the packages that it lacks here in a folder of their own."""
    site, recipe = job.work / MERGEKIT, job.work / "mergekit.yaml"
    if not site.exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site
        needs = "immutables", "click", "sentencepiece", "protobuf", "scipy"
        subprocess.run([*pip, MERGEKIT, *needs], check=True)
    models = [{"model": str(save), "parameters": {"weight": 1.0}} for save in _saves(job)]
    settings = {"merge_method": "linear", "dtype": "float32", "out_dtype": "bfloat16"}
    recipe.write_text(json.dumps({"models": models, **settings}))
    start = f"import sys; sys.path.append({str(site)!r})\n"
    start += "from mergekit.scripts.run_yaml import main; main()"
    return [sys.executable, "-c", start, recipe, job.output, "--no-copy-tokenizer", "--quiet"]


def _check_verified(job):
    if "Verified." not in job.log.read_text():
        raise Failure("the model was not verified")


RUN = Generated("run", "1.5b", _write_run)
EXPERTS = Generated("experts", "experts", _write_model)
AVERAGE = Contender(
    "unshard",
    lambda job: [UNSHARD, "average", *_saves(job), job.output, "--no-fsync"],
    _check_mean(exact=True),
)
_READ_AND_COPY = 'cp -r --reflink=never "$1" "$0" && shift && for s; do cat "$s"/* >/dev/null; done'
READ_ALL_WRITE_ONE = Contender(
    "cat and cp",
    lambda job: ["sh", "-c", _READ_AND_COPY, job.output, *_saves(job)],
    lambda job: None,
)
MERGED_BY_MERGEKIT = Contender(
    "mergekit", _mergekit, _check_mean(exact=False), env={"HF_HUB_OFFLINE": "1"}
)
LOGITS = Contender(
    "unshard",
    lambda job: [UNSHARD, "verify", *_saves(job), "--against", *_saves(job), "--logits"],
    _check_verified,
)

SCENARIOS = [
    Scenario(
        "iterate",
        "Iterating over open_checkpoint, beside converting",
        DIST_TP2,
        [_script("iterating", _ITERATE), convert()],
        [
            within(1, "unshard", "iterating"),
            Target(
                "at most 128 MB beyond the tensor in hand", ("iterating",), _beyond_largest, 128
            ),
        ],
        WARM,
    ),
    Scenario(
        "load-model",
        "load_model, beside importing transformers",
        DIST_TP2,
        [_script("load_model", _LOAD), _script("imports", _IMPORT, lambda job: None)],
        [
            Target(
                "at most one tensor beyond the model", ("load_model", "imports"), _beyond_model, 1
            )
        ],
        WARM,
    ),
    Scenario(
        "average",
        f"Averaging {SAVES} saves, beside reading all and writing one",
        RUN,
        [AVERAGE, READ_ALL_WRITE_ONE],
        [within(1.5, "cat and cp"), megabytes(256)],
        WARM,
    ),
    Scenario(
        "average-vs-mergekit",
        f"Averaging {SAVES} saves, beside mergekit",
        RUN,
        [AVERAGE, MERGED_BY_MERGEKIT],
        [faster(1, "mergekit")],
        WARM,
        max_repeats=1,
    ),
    Scenario(
        "logits",
        "verify --against --logits on a model of experts, in float32",
        EXPERTS,
        [LOGITS],
        [megabytes(1200)],
        WARM,
        max_repeats=1,
    ),
]
