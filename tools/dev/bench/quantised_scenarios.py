"""Quantising normally distributed weights, judged by torch and by compressed-tensors."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from checkpoints import Generated
from contenders import CP, UNSHARD, Contender
from measure import Failure
from reverse_scenarios import write_hf
from safetensors import safe_open
from scenarios import WARM, Scenario
from targets import counted, megabytes, within
from write_megatron import write_torch_dist

sys.path.append(str(Path(__file__).parents[3] / "tests"))

from support.upstream import unpacked

_LOCK, _RATE = "seconds with the GIL", 200
_LLM_COMPRESSOR = (
    *("llmcompressor==0.15.0", "compressed-tensors==0.20.1", "auto-round", "datasets", "dill"),
    *("multiprocess", "nvidia-ml-py", "pandas", "pillow", "py-cpuinfo", "pyarrow", "xxhash"),
)
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def _normal(weights):
    weights._values.normal_(std=0.02, generator=torch.Generator().manual_seed(0))
    return weights


def _each(scales, shape):
    wide = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return wide[: shape[0], : shape[1]]


class Quantised:
    """The same weights in block FP8."""

    def __init__(self, plain):
        self.plain, self.projections = plain, [n for n in plain.names if n.endswith("proj.weight")]
        self.names = [*plain.names, *(f"{name}_scale_inv" for name in self.projections)]

    def __getitem__(self, name):
        matrix = name.removesuffix("_scale_inv")
        if matrix not in self.projections:
            return self.plain[name]
        values = self.plain[matrix].float()
        scales = torch.nn.functional.max_pool2d(values.abs()[None], 128, ceil_mode=True)[0] / 448
        if name != matrix:
            return scales
        return (values / _each(scales, values.shape)).to(torch.float8_e4m3fn)

    def decoded(self, name):
        if name not in self.projections:
            return self.plain[name]
        codes = self[name]
        return (codes.float() * _each(self[f"{name}_scale_inv"], codes.shape)).bfloat16()


def _write_fp8(weights, folder):
    write_hf(Quantised(weights), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": _FP8}))


@dataclass(frozen=True)
class Normal:
    name: str
    write: object

    def prepare(self, work, scale):
        made = Generated(self.name, "1.5b", lambda w, folder: self.write(_normal(w), folder))
        prepared = made.prepare(work, scale)
        prepared.truth = Quantised(_normal(prepared.truth))
        return prepared


def _check(job, names, wanted):
    """Every name, and the values of each seventh tensor."""
    found = []
    for path in job.output.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found += file.keys()
            for name in file.keys()[::7]:
                if (
                    not file.get_tensor(name)
                    .view(torch.uint8)
                    .equal(wanted(name).view(torch.uint8))
                ):
                    raise Failure(f"{name} has wrong values")
    if sorted(found) != sorted(names):
        raise Failure("the output has other tensors")


def _check_by_library(job):
    """The compressed-tensors library decodes each twentieth matrix to nearly its plain values."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    stated = json.loads((job.output / "config.json").read_text())["quantization_config"]
    (group,) = QuantizationConfig.model_validate(stated).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(group.format or stated["format"])
    files = [safe_open(path, "pt") for path in job.output.glob("*.safetensors")]
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
    for name in job.truth.projections[::20]:
        keys = [key for key in file_of if key.startswith(name)]
        parts = {key.rpartition(".")[2]: file_of[key].get_tensor(key) for key in keys}
        got, wanted = compressor.decompress(parts, group)["weight"], job.truth.plain[name].float()
        if (got - wanted).norm() > (0.03 if group.weights.num_bits == 8 else 0.11) * wanted.norm():
            raise Failure(f"{name} has wrong values")


def _held(command):
    """Return the seconds for which a command's worker threads hold the interpreter's lock."""
    spy = unpacked("py-spy") / "bin" / "py-spy"
    with TemporaryDirectory() as folder:
        samples = Path(folder, "samples")
        flags = "--gil", "--nonblocking", "--rate", str(_RATE), "--format", "raw"
        subprocess.run([spy, "record", *flags, "-o", samples, "--", *command], capture_output=True)
        stacks = [line.rpartition(" ") for line in samples.read_text().splitlines()]
    return sum(int(count) for stack, _, count in stacks if "workers.py" in stack) / _RATE


def _converting(scheme, check):
    counts = {}

    def command(job):
        return [UNSHARD, "convert", job.source, job.output, "--quantize", scheme, "--no-fsync"]

    def figures(job):
        if not counts:  # One further run is sampled, so that the timed ones are undisturbed.
            shutil.rmtree(job.output)
            counts[_LOCK] = _held([*command(job), "--workers", "1"])  # The sampler needs a core.
        return {"counts": counts}

    return Contender("unshard", command, check, figures=figures)


def _llm_compressor(scheme):
    """Its model-free path, which reads safetensors. Its imports are not counted."""
    script = (
        "import sys, time; from llmcompressor import model_free_ptq; start = time.perf_counter(); "
        "model_free_ptq(*sys.argv[1:4], ignore=['lm_head', 'model.embed_tokens'], device='cpu'); "
        "print('seconds', time.perf_counter() - start)"
    )

    def command(job):
        path = f"PYTHONPATH={unpacked(*_LLM_COMPRESSOR)}"
        return ["env", path, sys.executable, "-c", script, job.source, job.output, scheme]

    def figures(job):
        return {"seconds": float(re.findall(r"seconds (\S+)", job.log.read_text())[-1])}

    env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(os.cpu_count())}
    return Contender("llm-compressor", command, _check_by_library, env, figures=figures)


TO_FP8 = _converting("fp8", lambda job: _check(job, job.truth.names, job.truth.__getitem__))
FROM_FP8 = _converting("none", lambda job: _check(job, job.truth.plain.names, job.truth.decoded))
PLAIN = Normal("normal-dist", partial(write_torch_dist, tp=2))
# Decoding writes the 3 GB model, so it is shown beside a copy of that, and of its smaller input.
CP_PLAIN = Contender(
    "cp of the plain",
    lambda job: ["cp", "-r", "--reflink=never", _plain_path(job), job.output],
    lambda job: None,
)


def _plain_path(job):
    (path,) = (job.work / "checkpoints").glob(f"{job.scale}-{PLAIN.name}-*/actor")
    return path


@dataclass(frozen=True)
class BesidePlain(Normal):
    def prepare(self, work, scale):
        for path in PLAIN.prepare(work, scale).path.rglob("*.distcp"):
            path.read_bytes()  # Into the page cache, as the scenario's own input will be.
        return super().prepare(work, scale)


def _to(scheme, contender, times_cp):
    targets = [within(times_cp), megabytes(256), counted(0.5, _LOCK)]
    return Scenario(
        f"to-{scheme}", f"torch_dist to {scheme}", PLAIN, [contender, CP], targets, WARM
    )


def _beside_peer(scheme, theirs):
    ours = replace(_converting(scheme, _check_by_library), figures=lambda job: {})
    contenders, title = [ours, _llm_compressor(theirs)], f"bf16 to {scheme}, beside llm-compressor"
    return Scenario(
        f"{scheme}-vs-peer", title, Normal("normal-hf", write_hf), contenders, [], WARM, 1
    )


SCENARIOS = [
    _to("fp8", TO_FP8, 2),
    *(_to(scheme, _converting(scheme, _check_by_library), 2) for scheme in ("fp8-rows", "mxfp8")),
    *(_to(scheme, _converting(scheme, _check_by_library), 3) for scheme in ("nvfp4", "int4")),
    Scenario(
        "from-fp8",
        "FP8 to bf16",
        BesidePlain("normal-fp8", _write_fp8),
        [FROM_FP8, CP, CP_PLAIN],
        [within(2, CP_PLAIN.name), megabytes(256), counted(0.5, _LOCK)],
        WARM,
    ),
    _beside_peer("fp8-rows", "FP8_DYNAMIC"),
    _beside_peer("nvfp4", "NVFP4A16"),
]
