"""To FP8 and from it, on normally distributed weights, judged by torch's own arithmetic."""

import json
from dataclasses import dataclass
from functools import partial

import torch
from checkpoints import Generated
from contenders import CP, UNSHARD, Contender
from measure import Failure
from reverse_scenarios import write_hf
from safetensors import safe_open
from scenarios import WARM, Scenario
from targets import megabytes, within
from write_megatron import write_torch_dist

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


def _converting(scheme, check):
    flags = "--quantize", scheme
    return Contender(
        "unshard", lambda job: [UNSHARD, "convert", job.source, job.output, *flags], check
    )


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


SCENARIOS = [
    Scenario("to-fp8", "torch_dist to FP8", PLAIN, [TO_FP8, CP], [within(4), megabytes(256)], WARM),
    Scenario(
        "from-fp8",
        "FP8 to bf16",
        BesidePlain("normal-fp8", _write_fp8),
        [FROM_FP8, CP, CP_PLAIN],
        [within(2, CP_PLAIN.name), within(2), megabytes(256)],
        WARM,
    ),
]
