"""The real huggingface_hub client against a server on loopback.

The client reads its endpoint when it is imported, so each command is a process of its own.
"""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save

from support.corpus import CORPUS, assert_converted, edit_json, load_tensors, read_json, snapshot
from support.folders import Q_PROJ, adapter_folder, model_folder
from support.hub_server import HubServer, Repo

pytestmark = pytest.mark.slow

CASE, LORA = "fsdp-v2-qwen2-tied", "megatron-lora-dist-tp2"
CKPT = CORPUS / CASE / "ckpt"
MERGE = "merge --backend fsdp --local_dir {} --target_dir out --hf_upload_path team/new"
ADAPTERS = "--lora-alpha", 6, CORPUS / LORA / "ckpt"


@pytest.fixture
def hub():
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def unshard(hub, tmp_path):
    def run(*args, status=0, **variables):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "*"}
        own |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "dummy"}
        done = subprocess.run(
            [sys.executable, "-m", "unshard.tools", *map(str, args)],
            env=kept | own | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def test_a_config_is_fetched_without_weights_and_then_works_offline(hub, unshard, tmp_path, out):
    others = ["pytorch_model.bin", "original/consolidated.pth", "original/tokenizer.model"]
    files = snapshot(CORPUS / CASE / "expected") | dict.fromkeys(others, b"large")
    hub.repos["team/model"] = Repo(files | {"tokenizer.json": b"{}"})
    unshard("convert", CKPT, out, "--hf-config", "team/model")
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]
    assert_converted(out, CASE)
    assert snapshot(out)["tokenizer.json"] == b"{}"
    assert not (out / "tokenizer.json").is_symlink()
    unshard("convert", CKPT, tmp_path / "again", "--hf-config", "team/model", HF_HUB_OFFLINE="1")
    assert snapshot(tmp_path / "again") == snapshot(out)


def test_a_sharded_base_is_fetched_in_one_format(hub, unshard, tmp_path, out):
    tensors = load_tensors(CORPUS / LORA / "base")
    homes = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    files = {h: save({n: t for n, t in tensors.items() if homes[n] == h}) for h in homes.values()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": homes}).encode()
    files["config.json"] = (CORPUS / LORA / "base/config.json").read_bytes()
    others = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors"], b"large")
    hub.repos["team/base"] = Repo(files | others)
    unshard("convert", *ADAPTERS, out, "--base", "team/base")
    assert sorted(hub.downloads) == sorted(files)
    assert_converted(out, LORA)
    unshard("convert", *ADAPTERS, "alone", "--base", "team/base", "--lora", "adapter")
    assert (
        read_json(tmp_path / "alone/adapter_config.json")["base_model_name_or_path"] == "team/base"
    )


def test_an_adapter_on_the_hub_is_a_source_with_the_code_that_it_needs(hub, unshard, tmp_path, out):
    base = model_folder(tmp_path / "base", auto_map={"AutoModel": "own.Own"})
    update = adapter_folder(tmp_path / "adapter")
    code = {"own.py": b"open('words.dat')", "words.dat": b"words", "train.py": b"", "a.png": b""}
    hub.repos["team/base"] = Repo(snapshot(base) | code)
    hub.repos["team/tuned"] = Repo(snapshot(tmp_path / "adapter") | {"optimizer.pt": b"large"})
    unshard("convert", "team/tuned", out, "--base", "team/base")
    name = f"{Q_PROJ}.weight"
    assert np.allclose(load_tensors(out)[name], load_tensors(base)[name] + update, atol=1e-5)
    assert snapshot(out).keys() & code.keys() == {"own.py", "words.dat"}
    assert not {"optimizer.pt", "a.png"} & set(hub.downloads)


def test_a_mistyped_folder_is_named_with_the_likely_one(hub, unshard, tmp_path, out):
    (tmp_path / "models/my-base").mkdir(parents=True)
    said = unshard("convert", *ADAPTERS, out, "--base", "./models/my-bsae", status=2)
    assert "did you mean models/my-base?" in said
    assert hub.requests == []
    said = unshard("convert", *ADAPTERS, out, "--base", "models/my-bsae", status=2)
    assert "did you mean models/my-base?" in said
    assert "the Hub did not supply it" in said
    assert not out.exists()


@pytest.mark.parametrize(
    ("command", "private"),
    [
        ("convert {} out --push team/new", True),
        ("convert {} out --push team/new --public", False),
        (MERGE, True),
        (f"{MERGE} --private", True),
        (f"{MERGE} --public", False),
    ],
)
def test_an_upload_holds_the_whole_result(hub, unshard, out, command, private):
    said = unshard(*(word.format(CORPUS / "fsdp-lora/ckpt") for word in command.split()))
    assert hub.repos == {"team/new": Repo(snapshot(out), private)}
    assert f"{hub.url}/team/new" in said


@pytest.mark.parametrize(
    ("repo", "flags", "role", "words"),
    [
        (Repo(), [], "write", "is public"),
        (Repo(private=True), ["--public"], "write", "is private"),
        (Repo(private=True), [], "read", "may only read"),
        (Repo({"pytorch_model.bin": b"old"}, private=True), [], "write", "--overwrite"),
        (Repo({"chat_template.jinja": b"old"}, private=True), [], "write", "chat_template.jinja"),
    ],
)
def test_a_push_that_would_fail_is_refused_before_converting(
    hub, unshard, out, repo, flags, role, words
):
    hub.repos["team/old"], hub.role = repo, role
    assert words in unshard("convert", CKPT, out, "--push", "team/old", *flags, status=2)
    assert (out.exists(), hub.commits) == (False, 0)


def test_a_push_replaces_every_file_of_the_old_model_in_one_commit(hub, unshard, tmp_path, out):
    kept = {"README.md": b"card", "LICENSE": b"terms", "model_v1/model.safetensors": b"another"}
    stale = "model.safetensors", "pytorch_model.bin", "lora_adapter/adapter_config.json"
    stale += "chat_template.jinja", "tokenizer.model", "hf_quant_config.json", "modeling_old.py"
    stale += "params.json", "consolidated.00.pth", "model-q4.gguf", "onnx/model.onnx"
    repo = hub.repos["team/old"] = Repo(kept | dict.fromkeys(stale, b"old"), private=True)
    push = "--push", "team/old", "--overwrite"
    unshard("convert", CKPT, out, *push, "--max-shard-size", "20KB")
    assert (repo.files, hub.commits) == (snapshot(out) | kept, 1)
    unshard("convert", *ADAPTERS, "alone", *push, "--lora", "adapter")
    assert repo.files == snapshot(tmp_path / "alone") | kept


def test_a_model_that_is_pushed_during_the_upload_is_not_replaced(hub, unshard, out):
    theirs = {"model.safetensors": b"theirs"}
    hub.during_upload = lambda: hub.repos["team/new"].files.update(theirs)
    assert "--overwrite" in unshard("convert", CKPT, out, "--push", "team/new", status=2)
    assert hub.repos["team/new"].files == theirs


def test_a_failed_upload_keeps_the_result(hub, unshard, out):
    hub.accepts_commits = False
    said = unshard("convert", CKPT, out, "--push", "team/new", status=2)
    assert "the model is complete" in said
    assert "quota" in said
    assert_converted(out, CASE)


@pytest.mark.parametrize("flags", [["--public"], ["--push", "a/b/c"], ["--push", "a/b"]], ids=str)
def test_a_wrong_upload_flag_is_refused_before_any_work(hub, unshard, out, flags):
    unshard("convert", CKPT, out, *flags, status=2, HF_TOKEN="")
    assert not out.exists()
    assert hub.requests == []


@pytest.mark.parametrize("named, fetched", [("team/base", "v1"), ("team/other", "main")])
def test_a_base_is_fetched_at_the_revision_that_its_adapter_names(
    hub, unshard, cli, tmp_path, out, named, fetched
):
    base, adapter = CORPUS / LORA / "base", tmp_path / "adapter"
    cli("convert", *ADAPTERS, adapter, "--base", base, "--lora", "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=named, revision="v1")
    others = save({name: tensor + 1 for name, tensor in load_tensors(base).items()})
    hub.repos["team/base"] = Repo(snapshot(base) | {"model.safetensors": others})
    hub.repos["team/base"].revisions[fetched] = Repo(snapshot(base))
    unshard("convert", adapter, out, "--base", "team/base")
    assert_converted(out, LORA)
