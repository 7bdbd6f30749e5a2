"""All that `torch.save` can write is read, and nothing in it is run."""

import argparse
import collections
import copyreg
import enum
import functools
import io
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest

from support.corpus import CORPUS, assert_converted, copy_case
from support.damage import members, zipped
from unshard.converters.files.torch_file import open_torch
from unshard.converters.reading.reader import Reader

pytestmark = pytest.mark.slow
CASE = "megatron-ranks-llama-uneven-pp3"
CONFIG = "--hf-config", CORPUS / CASE / "hf"
GIB = 1 << 30


class ModelType(enum.Enum):
    encoder_or_decoder = 1


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 3


class WithKeywords:
    def __getnewargs_ex__(self):
        return (1,), {"two": 2}


class Options(dict):
    pass


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class Sparse(io.FileIO):
    """Leaves a hole for all but the end of a huge write."""

    def write(self, data):
        view = memoryview(data).cast("B")
        skipped = max(len(view) - (1 << 20), 0)
        self.seek(skipped, os.SEEK_CUR)
        return skipped + super().write(view[skipped:])


@pytest.fixture
def resaved(tmp_path):
    """The case's checkpoint, after `change` has seen or replaced what each rank saved."""
    import torch

    def run(change, opener=open, **options):
        folder = copy_case(CASE, tmp_path) / "ckpt"
        for path in folder.rglob("*.pt"):
            saved = torch.load(path, weights_only=False)
            with opener(path, "wb") as file:
                torch.save(change(saved) or saved, file, **options)
        return folder

    return run


def oddities():
    import torch

    cycle, ring = [], ([],)
    cycle.append(cycle)
    ring[0].append(ring)
    return [
        *(ModelType.encoder_or_decoder, signal.SIGTERM, pathlib.PosixPath("/data"), Slotted()),
        *(types.SimpleNamespace(a=1), io.BytesIO(b"\xff"), WithKeywords(), Options(a=1)),
        *(np.arange(6.0).reshape(2, 3), np.dtype("i2"), np.float32(2), np.random.default_rng(0)),
        *(np.random.RandomState(0).get_state(), torch.Generator(), torch.get_rng_state()),
        *(torch.bfloat16, torch.device("cuda", 3), torch.Size([2]), torch.nn.functional.silu),
        *(functools.partial(torch.nn.init.normal_, std=0.02), re.compile("a"), range(3), 1j),
        *({1, 2}, frozenset("ab"), b"\0\xff" * 200, bytearray(b"ab"), collections.deque([1])),
        *(collections.defaultdict(list, a=[1]), collections.Counter("ab"), 1 << 3000, -(1 << 70)),
        *({(1, 2): 3, None: 1, 2.5: 1, "k" * 2000: 1}, "é\ud800" * 40_000, float("nan"), ...),
        *(cycle, ring, list(range(20_000)), torch.eye(2).to_sparse(), torch.ones(1, device="meta")),
    ]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_protocol_and_any_class_in_the_arguments_is_read(cli, out, resaved, protocol):
    def change(saved):
        odd = {f"odd_{number}": value for number, value in enumerate(oddities())}
        saved["args"] = argparse.Namespace(**odd, **vars(saved["args"]))

    copyreg.add_extension(__name__, "Slotted", 70_000)
    try:
        folder = resaved(change, pickle_protocol=protocol)
    finally:
        copyreg.remove_extension(__name__, "Slotted", 70_000)
    # The config is derived, so the arguments after the odd ones were read.
    cli("convert", folder, out.with_name("derived"), "--arch", "llama")
    cli("convert", folder, out, *CONFIG)
    assert_converted(out, CASE)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pickle_protocol": 1}, "protocol 0 or 1"),
        ({"_use_new_zipfile_serialization": False}, "before 1.6"),
        ({"_use_new_zipfile_serialization": False, "pickle_protocol": 4}, "before 1.6"),
    ],
)
def test_older_forms_are_refused_with_the_way_out(refused, resaved, options, words):
    folder = resaved(lambda saved: None, **options)
    refused(folder, *CONFIG, words=["mp_rank_00_000", words, "`torch.save` it again"])


def test_nothing_that_a_file_names_is_imported_or_called(cli, refused, out, resaved, tmp_path):
    import torch

    made = tmp_path / "made"
    calls = Calls(os.mkdir, (str(made),))

    def change(saved):
        saved["args"].hook = saved["rng_state"] = calls
        saved["model"]["decoder._extra_state"] = Calls(exec, ("import this",))

    folder = resaved(change)
    (folder / "run_config.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{made}']")
    cli("convert", folder, out, *CONFIG)
    assert_converted(out, CASE)
    torch.save({"model": {"output_layer.weight": calls}}, next(folder.rglob("*.pt")))
    refused(folder, *CONFIG, words=["output_layer.weight", "saved as mkdir"])
    assert not made.exists()
    assert "this" not in sys.modules


def test_optimizer_state_in_a_rank_file_is_not_read(cli, out, resaved):
    import torch

    folder = resaved(lambda saved: saved | {"optimizer": {"exp_avg": torch.full([99], 1.5)}})
    for path in list(folder.rglob("*.pt")):
        held = members(path.read_bytes())
        kept = {n: data for n, data in held.items() if data != np.full(99, 1.5, "f4").tobytes()}
        assert len(kept) == len(held) - 1
        path.write_bytes(zipped(kept))
        path.with_name("distrib_optim.pt").write_bytes(b"not an archive")
    cli("convert", folder, out, *CONFIG)
    assert_converted(out, CASE)


def test_storages_tagged_for_a_gpu_are_read(cli, out, resaved, monkeypatch):
    import torch

    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    folder = resaved(lambda saved: None)
    assert all(b"cuda:7" in path.read_bytes() for path in folder.rglob("*.pt"))
    cli("convert", folder, out, *CONFIG)
    assert_converted(out, CASE)


def test_views_of_any_kind_and_dtype_have_torchs_values(tmp_path):
    import torch

    buffer = torch.randn(600, generator=torch.Generator().manual_seed(0))
    matrix = buffer[7:127].view(10, 12)
    views = [
        *(matrix, matrix.T, matrix[2:9:3, 1::2], matrix[:, 4], matrix[3, 3], matrix[:0]),
        *(buffer[:5].expand(4, 5), buffer.view(5, 6, 20).permute(2, 0, 1), buffer.unfold(0, 9, 4)),
        *(torch.nn.Parameter(matrix), matrix.bfloat16()[3:], matrix.double().T, matrix > 0),
        *(matrix.to(torch.float8_e4m3fn)[1:], (matrix * 99).abs().to(torch.uint16)[2:, 1:]),
    ]
    views.append(torch.nn.Parameter(matrix[1:]))
    views[-1].tensor_model_parallel = True
    torch.save(views, tmp_path / "views.pt")
    with open_torch(tmp_path / "views.pt") as file, Reader() as reader:
        for saved, view in zip(file.root, views, strict=True):
            tensor = file.tensor(saved)
            assert (tensor.shape, f"torch.{tensor.dtype}") == (view.shape, str(view.dtype))
            wanted = view.detach().clone(memory_format=torch.contiguous_format)
            assert reader.read(tensor).tobytes() == bytes(wanted.untyped_storage())


@pytest.mark.parametrize("where", ["after a huge storage", "at the end of a huge storage"])
def test_weights_beyond_4_gib_are_read(cli, out, resaved, where):
    import torch

    def change(saved):
        weights = {name: v for name, v in saved["model"].items() if torch.is_tensor(v)}
        (dtype,) = {tensor.dtype for tensor in weights.values()}
        # Its pages are never touched, so it takes neither memory nor disk.
        huge = torch.empty((4 * GIB + (2 << 20)) // dtype.itemsize, dtype=dtype)
        end = len(huge)
        for name, tensor in weights.items() if where.startswith("at") else ():
            end -= tensor.numel()
            saved["model"][name] = huge[end : end + tensor.numel()].view_as(tensor).copy_(tensor)
        return {"buffer": huge} | saved

    torch.serialization.set_crc32_options(False)
    try:
        folder = resaved(change, Sparse)
    finally:
        torch.serialization.set_crc32_options(True)
    assert all(path.stat().st_size > 4 * GIB for path in folder.rglob("*.pt"))
    cli("convert", folder, out, *CONFIG)
    assert_converted(out, CASE)


def test_offloaded_and_negated_weights_are_refused_by_name(refused, resaved):
    def change(saved):
        qkv, proj = (f"decoder.layers.0.self_attention.linear_{n}.weight" for n in ("qkv", "proj"))
        if "output_layer.weight" in saved["model"]:
            saved["model"][proj] = saved["model"][proj]._neg_view()
        else:
            saved["model"][qkv] = saved["model"][qkv].clone()
            saved["model"][qkv].untyped_storage().resize_(0)

    words = ["linear_qkv.weight", "offloaded", "linear_proj.weight", "negated"]
    refused(resaved(change), *CONFIG, words=words)


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (lambda held: zipped(held, zipfile.ZIP_DEFLATED), "compressed"),
        (lambda held: zipped(held | {"byteorder": b"big"}), "big-endian"),
        (lambda held: zipped({n: v for n, v in held.items() if n != "data/1"}), "'data/1'"),
    ],
)
def test_a_repacked_archive_is_refused(refused, tmp_path, rewrite, words):
    path = next(copy_case(CASE, tmp_path).rglob("*.pt"))
    path.write_bytes(rewrite(members(path.read_bytes())))
    refused(path.parent.parent, *CONFIG, words=[str(path), words])


@pytest.mark.parametrize(("a", "b"), [(0, 1), (0, 2), (1, 2)])
def test_swapped_files_are_refused_where_they_record_their_rank(cli, refused, out, tmp_path, a, b):
    import torch

    case = copy_case("megatron-ranks-mixtral-tp2-ep2", tmp_path)
    # In the order of Megatron's global ranks, TP first.
    paths = sorted(case.rglob("*.pt"), key=lambda path: path.parent.name[::-1])

    def stamp(ranks):
        for path, rank in zip(paths, ranks):
            saved = torch.load(path, "cpu", weights_only=False)
            saved["args"].rank = rank
            torch.save(saved, path)

    for ranks in [0, 0, 0, 0], [0, 1, 2, 3]:
        stamp(ranks)
        cli("convert", case / "ckpt", out, "--hf-config", case / "hf")
        assert_converted(out, case.name)
        shutil.rmtree(out)
    first, second = paths[a].read_bytes(), paths[b].read_bytes()
    paths[a].write_bytes(second)
    paths[b].write_bytes(first)
    refused(case / "ckpt", "--hf-config", case / "hf", words=["were swapped", paths[a].parent.name])


def test_files_of_two_iterations_are_named(refused, resaved):
    folder = resaved(
        lambda saved: saved | {"iteration": 10 + ("output_layer.weight" in saved["model"])}
    )
    refused(folder, *CONFIG, words=["mp_rank_00_002", "several saves"])


def test_a_pre_core_model_is_refused_before_a_config_is_asked_for(refused, resaved):
    folder = resaved(lambda saved: saved | {"model": {"language_model": {"encoder": {}}}})
    refused(folder, words=["pre-core", "convert.py"])


def test_300_rank_files_convert_with_256_descriptors(out, tmp_path):
    import torch
    from safetensors.torch import load_file

    world, folder = 300, tmp_path / "actor"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "other", "architectures": ["Other"]}')
    weights = {f"part_{rank}.weight": torch.randn(3, 4) for rank in range(world)}
    for rank, name in enumerate(weights):
        torch.save({name: weights[name]}, folder / f"model_world_size_{world}_rank_{rank}.pt")
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, "-m"]
    commands = [
        ["convert", folder, out, "--max-shard-size", "48B"],
        ["verify", out, "--source", folder],
    ]
    for command in commands:
        subprocess.run([*limited, "unshard.tools", *command, "--workers", "16"], check=True)
    found = {name: t for path in out.glob("*.safetensors") for name, t in load_file(path).items()}
    torch.testing.assert_close(found, weights, rtol=0, atol=0)
