"""What the fuzzer runs. An input's first byte picks a target, and the rest is the damaged file.

A target may return or raise `UnshardError`. Anything else is a finding.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from support.corpus import CORPUS, case_args, copy_case
from support.damage import members, zipped
from unshard.arch import UnshardError
from unshard.converters.files import pickles
from unshard.converters.files.dcp_metadata import place_of, read_metadata
from unshard.converters.files.fast import pickle_templates
from unshard.converters.files.fast.rank_templates import StateDicts
from unshard.converters.files.safetensors import read_header
from unshard.converters.files.torch_file import open_torch, well_formed
from unshard.converters.sources.rank_shards import read_ranks
from unshard.registry import inspect

_CHUNKS = CORPUS / "megatron-dist-qwen3-verl09/ckpt/model/dist_ckpt/__0_0.distcp"


def _first_chunk():
    archives = re.findall(rb"PK\x03\x04.*?PK\x05\x06.{18}", _CHUNKS.read_bytes(), re.DOTALL)
    return next(archive for archive in archives if b"_rebuild_tensor" in archive)


class Pickle:
    def seed(self):
        return members(_first_chunk())["data.pkl"]

    def run(self, data, scratch):
        pickles.loads(data)


class Zip:
    def seed(self):
        return _first_chunk()

    def run(self, data, scratch):
        (scratch / "chunk.pt").write_bytes(data)
        with open_torch(scratch / "chunk.pt") as file:
            tensor = file.tensor(file.root)
        for piece in tensor.pieces:
            last = piece.offset + sum((n - 1) * by for n, by in zip(piece.shape, piece.strides))
            assert piece.store.start + (last + 1) * tensor.dtype.size <= len(data)


class Tensor(Pickle):
    """One tensor's pickle, in a sound archive."""

    def __init__(self):
        self.held = members(_first_chunk())

    def run(self, data, scratch):
        Zip().run(zipped(self.held | {"data.pkl": data}), scratch)


class Safetensors:
    def seed(self):
        return (CORPUS / "fsdp-world1/probe.safetensors").read_bytes()

    def run(self, data, scratch):
        (scratch / "model.safetensors").write_bytes(data)
        read_header(scratch / "model.safetensors")


@dataclass
class Planned:
    """One pickle of a corpus checkpoint, which is then planned whole."""

    case: str
    file: str

    def seed(self):
        data = (CORPUS / self.case / "ckpt" / self.file).read_bytes()
        return members(data)["data.pkl"] if self.file.endswith(".pt") else data

    def run(self, data, scratch):
        if not (scratch / self.case).exists():
            copy_case(self.case, scratch)
        if self.file.endswith(".pt"):
            held = members((CORPUS / self.case / "ckpt" / self.file).read_bytes())
            data = zipped(held | {"data.pkl": data})
        (scratch / self.case / "ckpt" / self.file).write_bytes(data)
        args = case_args(self.case)
        options = {flag[2:].replace("-", "_"): value for flag, value in zip(args[::2], args[1::2])}
        if problems := inspect(scratch / self.case / "ckpt", **options)["problems"]:
            raise UnshardError(*problems)


class Twins:
    """The last of two ranks. Read by the first one's guide, it must give what it gives alone."""

    case = "fsdp-v2-qwen2-tied"

    def __init__(self):
        self.first, self.last = sorted((CORPUS / self.case / "ckpt").glob("model_*.pt"))
        self.held = members(self.last.read_bytes())

    def seed(self):
        return self.held["data.pkl"]

    def run(self, data, scratch):
        (scratch / "rank.pt").write_bytes(zipped(self.held | {"data.pkl": data}))
        guided, guide = StateDicts(), self.seed()
        with patch.object(pickle_templates, "WORTH_LEARNING", 0):
            guided.loads(guide)
        with patch("unshard.converters.sources.rank_shards.StateDicts", lambda: guided):
            quick = read_ranks([self.first, scratch / "rank.pt"])
        quick.problems.refuse()
        with patch.object(StateDicts, "loads", staticmethod(pickles.loads)):
            plain = read_ranks([self.first, scratch / "rank.pt"])
        assert (quick.tensors, quick.replicas) == (plain.tensors, plain.replicas)


class Stencilled:
    """A `.metadata` must list the same chunks with pickle_templates and without."""

    case = "megatron-dist-qwen2moe-ep2"

    def seed(self):
        return (CORPUS / self.case / "ckpt/dist_ckpt/.metadata").read_bytes()

    def run(self, data, scratch):
        (scratch / ".metadata").write_bytes(data)
        with patch.object(pickle_templates, "WORTH_LEARNING", 0):
            quick = chunks_listed(scratch / ".metadata")
        with patch.object(pickle_templates, "loads", lambda data, _: pickles.loads(data)):
            assert quick == chunks_listed(scratch / ".metadata")


def chunks_listed(path):
    metadata = read_metadata(path)
    with well_formed("metadata"):
        entries = {key: entry.fields.get("chunks", ()) for key, entry in metadata.entries.items()}
        places = [list(map(place_of, chunks)) for chunks in entries.values()]
    files = metadata.files.items()
    return places, {n: sorted(zip(f.keys, f.corners, f.starts, f.sizes)) for n, f in files}


TARGETS = (
    Pickle(),
    Zip(),
    Tensor(),
    Safetensors(),
    Twins(),
    Stencilled(),
    Planned("megatron-dist-qwen3-verl09", "model/dist_ckpt/.metadata"),
    Planned("megatron-dist-qwen2moe-ep2", "dist_ckpt/.metadata"),
    Planned("fsdp-dcp", ".metadata"),
    Planned("fsdp-old-torch", "model_world_size_2_rank_0.pt"),
    Planned("fsdp-dim1-shards", "model_world_size_3_rank_1.pt"),
    Planned("fsdp-tp-mistral", "model_world_size_4_rank_0.pt"),
    Planned("fsdp-v1-shardedtensor", "model_world_size_3_rank_0.pt"),
    Planned("megatron-ranks-mixtral-tp2-ep2", "iter_0000010/mp_rank_00_000/model_optim_rng.pt"),
    Planned("megatron-ranks-mistral-critic-tp2", "model/mp_rank_00/model.pt"),
    Planned("verl-legacy-qwen2-tied-tp2", "model/mp_rank_00/model.pt"),
)


def seeds():
    return [bytes([number]) + target.seed() for number, target in enumerate(TARGETS)]


def run(data: bytes, scratch: Path):
    if data:
        with suppress(UnshardError):
            TARGETS[data[0] % len(TARGETS)].run(data[1:], scratch)
