"""`open_checkpoint` gives the tensors that `convert` writes, through safetensors' interface."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open

from support.corpus import (
    CASES,
    CORPUS,
    assert_same,
    case_options,
    copy_case,
    expected,
    folder_of,
    packed,
    read_json,
    snapshot,
)
from unshard.converters.reading.open_files import OpenFiles
from unshard.registry import UnshardError, open_checkpoint

CASE = "megatron-dist-qwen2-tied-tp2-pp2"
SOURCE = CORPUS / CASE / "ckpt"
Q, OUT = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "qo")
EVERY_FORMAT = [*CASES, *packed("trainer-*", "text-*", "vision-*", "names-*")]


@pytest.mark.parametrize("case", EVERY_FORMAT)
def test_every_checkpoint_gives_its_expected_tensors(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = folder_of(case)
    before = sorted(folder.rglob("*"))
    with open_checkpoint(folder / "ckpt", framework="np", **case_options(case)) as model:
        tensors = dict(iter(model))
        assert model.keys() == sorted(tensors)
    assert_same(
        tensors, expected(case), atol=0 if read_json(folder / "case.json")["exact"] else 1e-5
    )
    assert sorted(folder.rglob("*")) == before and not os.listdir(tmp_path)


def test_the_config_and_side_files_are_those_that_convert_writes(cli, tmp_path, out):
    source = copy_case(CASE, tmp_path) / "ckpt"
    (source / "huggingface/chat_template.jinja").write_text("{{ messages }}")
    cli("convert", source, out, "--dtype", "fp16")
    with open_checkpoint(source, "np", dtype="fp16") as model:
        assert model.config == read_json(out / "config.json")
        assert "chat_template.jinja" in model.side_files
        assert model.side_files.items() <= snapshot(out).items()
        assert model.get_tensor(Q).dtype == np.float16


@pytest.mark.parametrize("name", [Q, OUT])
@pytest.mark.parametrize("case", [CASE, "megatron-lora-dist-tp2"])
def test_a_slice_equals_that_part_of_the_tensor(case, name):
    s = np.s_
    indexes = s[:3], s[5], s[-1], s[2:11:3], s[:, 4:9], s[..., -2], s[3, 4], s[4:2], s[:999], s[...]
    indexes += s[[1, 3]], s[:, np.array([2])], s[None]
    with open_checkpoint(CORPUS / case / "ckpt", "np", **case_options(case)) as model:
        whole, handle = model.get_tensor(name), model.get_slice(name)
        for index in indexes:
            got, wanted = handle[index], np.asarray(whole[index])
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got.astype("f"), wanted.astype("f"), rtol=1e-6)
        for index in (s[10**6], s[0, 0, 0]):
            with pytest.raises(IndexError):
                handle[index]
    with safe_open(folder_of(case) / "expected/model.safetensors", "np") as file:
        theirs = file.get_slice(name)
        assert (handle.get_shape(), handle.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())


def test_a_slice_reads_only_its_own_bytes(monkeypatch):
    read, scatter = [], OpenFiles.scatter

    def counted(self, path, start, views):
        read.append(sum(map(len, views)))
        scatter(self, path, start, views)

    with open_checkpoint(SOURCE, "np") as model:
        monkeypatch.setattr(OpenFiles, "scatter", counted)
        rows = model.get_slice("model.embed_tokens.weight")[20:30]
    assert sum(read) == rows.nbytes


def test_threads_share_one_checkpoint():
    with open_checkpoint(SOURCE, "np") as model, ThreadPoolExecutor(8) as pool:
        assert_same(dict(model), expected(CASE))
        names = model.keys() * 4
        for name, tensor in zip(names, pool.map(model.get_tensor, names)):
            assert tensor.tobytes() == expected(CASE)[name].tobytes()


def test_it_refuses_what_convert_refuses(tmp_path):
    source = copy_case(CASE, tmp_path) / "ckpt"
    next(source.rglob("*.distcp")).unlink()
    with pytest.raises(UnshardError, match="distcp"):
        open_checkpoint(source, "np")
    with pytest.raises(UnshardError, match="framework"):
        open_checkpoint(SOURCE, "jax")
    with pytest.raises(TypeError, match="dtpye"):
        open_checkpoint(SOURCE, "np", dtpye="bf16")


def test_a_wrong_name_and_a_closed_checkpoint_are_explained():
    with open_checkpoint(SOURCE, "np") as model:
        with pytest.raises(KeyError, match=r"tied to model\.embed_tokens"):
            model.get_tensor("lm_head.weight")
        with pytest.raises(UnshardError, match=r"Did you mean model\.norm\.weight"):
            model.get_slice("model.norm.wieght")
    with pytest.raises(UnshardError, match="closed"):
        model.get_tensor(Q)


def test_closing_notices_a_save_that_changed(tmp_path):
    source = copy_case(CASE, tmp_path) / "ckpt"
    model = open_checkpoint(source, "np")
    model.get_tensor(Q)
    for path in source.rglob("*.distcp"):
        os.utime(path, (1, 1))
    with pytest.raises(UnshardError, match="changed while it was read"):
        model.close()


def test_numpy_needs_no_torch():
    script = f"""
import sys
from unshard.registry import open_checkpoint
with open_checkpoint({str(SOURCE)!r}, "np") as model:
    print(len(list(model)), "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.split() == [str(len(expected(CASE))), "False"], printed.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"quantize": "fp8"}])
def test_torch_tensors_equal_those_that_safetensors_reads_from_the_output(out, options):
    import torch
    from safetensors.torch import load_file

    from unshard.registry import convert

    convert(SOURCE, out, **options)
    wanted = load_file(out / "model.safetensors")
    with open_checkpoint(SOURCE, framework="pt", **options) as model:
        assert model.keys() == sorted(wanted)
        for name, tensor in model:
            assert tensor.dtype == wanted[name].dtype
            assert torch.equal(tensor.view(torch.uint8), wanted[name].view(torch.uint8))
        assert torch.equal(model.get_slice(Q)[1, 2].float(), wanted[Q][1, 2].float())
