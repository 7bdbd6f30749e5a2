"""Every command on an object store: real s3fs, and moto on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.buckets import BUSY, DENIED
from support.corpus import CORPUS, case_args, snapshot
from unshard.arch import UnshardError
from unshard.converters.storage.paths import place
from unshard.registry import convert

pytestmark = pytest.mark.slow
CASE = "fsdp-v2-qwen2-tied"
SOURCE = CORPUS / CASE / "ckpt"
SMALL_FILES = "--max-shard-size", "20kB"


@pytest.mark.parametrize(
    "case",
    [
        "fsdp-dcp",
        "fsdp-lora",
        "megatron-lora-dist-tp2",
        "megatron-ranks-mixtral-tp2-ep2",
        "verl-legacy-qwen2-tied-tp2",
    ],
)
def test_buckets_give_the_same_bytes_as_folders(cli, s3, out, case):
    there = s3.put(f"{s3.bucket()}/runs", CORPUS / case)
    flags = [flag.replace(str(CORPUS / case), there) for flag in case_args(case)]
    cli("convert", CORPUS / case / "ckpt", out, *case_args(case), *SMALL_FILES)
    model = f"{s3.bucket()}/model"
    assert model in cli("convert", f"{there}/ckpt", model, *flags, *SMALL_FILES).out
    assert s3.snapshot(model) == snapshot(out)
    assert not s3.open_uploads(model)


@pytest.mark.parametrize("name", ["run[lr=1]/*", "a b/#1?x=%20é", ""])
def test_a_name_is_text(cli, s3, out, name):
    ckpt = s3.put(f"{s3.bucket()}/{name}".rstrip("/"), SOURCE)
    models = s3.put(s3.bucket(), {"runl/other/config.json": b"{}"} if name else {})
    cli("convert", SOURCE, out)
    for flags in SMALL_FILES, ["--overwrite"]:
        cli("convert", f"{ckpt}/", f"{models}/{name}", *flags)
    assert s3.snapshot(f"{models}/{name}".rstrip("/")) == snapshot(out)
    assert not name or s3.snapshot(f"{models}/runl") == {"other/config.json": b"{}"}


def test_objects_that_stand_for_folders_are_no_files(cli, s3, out):
    empty = dict.fromkeys(["ckpt/", "ckpt/huggingface/", "ckpt_$folder$", "model/"], b"")
    bucket = s3.put(s3.bucket(), empty)
    cli("convert", s3.put(f"{bucket}/ckpt", SOURCE), f"{bucket}/model")
    cli("convert", SOURCE, out)
    assert s3.snapshot(f"{bucket}/model") == snapshot(out) | {"": b""}


def test_a_mistyped_bucket_is_an_error_and_is_not_made(cli, s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = s3.buckets()
    assert "bucket does not exist" in cli("convert", SOURCE, "s3://typo/model", status=2).err
    assert "s3://typo/ckpt does not exist" in cli("convert", "s3://typo/ckpt", "out", status=2).err
    assert (s3.buckets(), os.listdir(tmp_path)) == (before, [])


def test_inspect_verify_and_prune(cli, s3):
    bucket = s3.bucket()
    ckpt, model = s3.put(f"{bucket}/step_3", SOURCE), f"{bucket}/model"
    assert json.loads(cli("inspect", ckpt, "--json").out)["path"] == ckpt
    cli("convert", ckpt, model)
    cli("verify", model, "--source", ckpt, "--json")
    cli("verify", model, "--against", CORPUS / CASE / "expected")
    good = s3.snapshot(model)["model.safetensors"]
    s3.put(model, {"model.safetensors": good[:-1] + bytes([good[-1] ^ 1])})
    cli("verify", model, "--source", ckpt, status=1)
    cli("prune", ckpt, "--converted", model, "--yes", status=2)
    assert s3.snapshot(ckpt) == snapshot(SOURCE)
    s3.put(model, {"model.safetensors": good})
    cli("prune", ckpt, "--converted", model, "--yes")
    assert s3.snapshot(ckpt) == {n: d for n, d in snapshot(SOURCE).items() if n[-3:] != ".pt"}


@pytest.mark.parametrize("layout", ["all", "bare"])
def test_to_megatron(cli, s3, out, layout):
    hf, bucket = CORPUS / CASE / "expected", s3.bucket()
    cli("to-megatron", hf, out, "--layout", layout)
    for flags in [], ["--overwrite"]:
        cli("to-megatron", s3.put(f"{bucket}/hf", hf), f"{bucket}/m", "--layout", layout, *flags)
        assert s3.snapshot(f"{bucket}/m") == snapshot(out)


def test_weights_go_into_the_checkpoints_own_hf_folder(cli, s3):
    ckpt = s3.put(f"{s3.bucket()}/actor", SOURCE)
    for flags in SMALL_FILES, ["--overwrite"]:
        cli("convert", ckpt, f"{ckpt}/huggingface", "--dtype", "float16", *flags)
        cli("verify", f"{ckpt}/huggingface", "--source", ckpt)
    after = s3.snapshot(ckpt)
    for name, data in snapshot(SOURCE).items():
        assert after[f"{name}.orig" if name == "huggingface/config.json" else name] == data
    assert "contains, the input" in cli("convert", ckpt, ckpt, "--overwrite", status=2).err


def test_what_is_no_model_is_never_replaced(cli, s3):
    model = s3.put(f"{s3.bucket()}/model", CORPUS / CASE / "expected")
    assert "already holds a model" in cli("convert", SOURCE, model, status=2).err
    before = s3.snapshot(s3.put(model, {"data/notes.txt": b"mine"}))
    assert "not part of a model" in cli("convert", SOURCE, model, "--overwrite", status=2).err
    assert s3.snapshot(model) == before


def test_a_busy_store_is_asked_again(cli, s3, out):
    bucket, seen = s3.bucket(), set()

    def busy_once(request):
        if request.kind not in seen:
            seen.add(request.kind)
            return BUSY
        return None

    s3.before = busy_once
    cli("convert", s3.put(f"{bucket}/ckpt", SOURCE), f"{bucket}/model")
    cli("convert", SOURCE, out)
    assert s3.snapshot(f"{bucket}/model") == snapshot(out)
    assert seen >= {"GET", "HEAD", "LIST", "PUT", "COPY", "DELETE"}


def test_a_refusal_to_show_a_file_is_not_taken_for_its_absence(s3, refused):
    ckpt = s3.put(f"{s3.bucket()}/ckpt", SOURCE)
    s3.before = lambda request: request.path.endswith("generation_config.json") and DENIED
    refused(ckpt, words="generation_config.json")


def test_a_source_that_is_saved_over_during_the_run_is_refused(s3):
    bucket, name = s3.bucket(), "model_world_size_2_rank_1.pt"
    ckpt, data = s3.put(f"{bucket}/ckpt", SOURCE), (SOURCE / name).read_bytes()
    with pytest.raises(UnshardError, match="changed while it was read"):
        convert(ckpt, f"{bucket}/model", progress=lambda *_: s3.put(ckpt, {name: data[::-1]}))
    assert not s3.snapshot(f"{bucket}/model")


def test_ranks_convert_between_buckets(cli, s3, out):
    ckpt, model = s3.put(f"{s3.bucket()}/ckpt", SOURCE), f"{s3.bucket()}/model"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "unshard.tools", "convert", ckpt, model, *SMALL_FILES, "--distributed"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*launcher, *command], env=os.environ | loopback, check=True, timeout=300)
    cli("convert", SOURCE, out, *SMALL_FILES)
    assert s3.snapshot(model) == snapshot(out)
    assert sum(r.kind == "PUT" and r.path.endswith(".safetensors") for r in s3.requests) == len(
        list(out.glob("*.safetensors"))
    )


def test_other_stores_work_through_fsspec(cli, tmp_path, out):
    model = f"memory:/{tmp_path}/model"
    for flags in SMALL_FILES, ["--overwrite"]:
        cli("convert", SOURCE.as_uri(), model, *flags)
    cli("convert", SOURCE, out)
    assert {path.name: path.read_bytes() for path in place(model).iterdir()} == snapshot(out)


def test_a_url_never_becomes_a_local_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "nosuchstore" in cli("convert", SOURCE, "nosuchstore://bucket/model", status=2).err
    with pytest.raises(UnshardError, match="lost a slash"):
        convert(SOURCE, Path("s3://bucket/model"))
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "unshard[gcs]" in cli("convert", SOURCE, "gs://bucket/model", status=2).err
    assert os.listdir(tmp_path) == []


def test_a_local_run_imports_no_store(out):
    run = "import sys, unshard.registry as r; r.convert(*sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", run, SOURCE, out], text=True).split()
    assert not {"fsspec", "s3fs", "torch"} & set(loaded)


@pytest.mark.parametrize(
    "start",
    ["from unshard.tools.cli import main; main(['archs'])", "from unshard.registry import convert"],
)
def test_windows_is_told_to_use_wsl(start):
    code = f"import signal, sys; sys.modules['fcntl'] = None; del signal.SIGHUP; {start}"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "does not run on Windows" in said.splitlines()[-1]
