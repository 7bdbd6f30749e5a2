"""Plugins, found through entry points by a new process."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    CORPUS,
    assert_converted,
    assert_same,
    edit_json,
    expected,
    load_tensors,
    read_json,
)
from support.families import TINY
from support.folders import model_folder
from unshard.arch import FusedQKV, Norm, UnshardError
from unshard.registry import check_spec, get_spec, load_spec

EXAMPLE = Path(__file__).parents[2] / "docs" / "example-plugin"
CASE = "megatron-dist-qwen2-tied-tp2-pp2"
HEADER = "from unshard.arch import *\nfrom unshard.registry import get_spec, hookimpl\n"
pytestmark = pytest.mark.slow


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


def install(site, name, source):
    (site / f"{name}.py").write_text(HEADER + textwrap.dedent(source))
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[unshard]\n{name} = {name}\n")


def providing(spec):
    return f"@hookimpl\ndef unshard_architectures(): return [{spec}]"


def unshard(site, *args, status=0):
    command = [sys.executable, "-m", "unshard.tools", *map(str, args)]
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_a_skipped_plugin_changes_no_kind_of_rule(site, tmp_path, out):
    source = """
    class ValuesFirst(FusedQKV):
        kind: str = "fused_qkv"

        def links(self, scope):
            return FusedQKV.links(self.model_copy(update={"k": self.v, "v": self.k}), scope)

    import no_such_module
    """
    install(site, "half", source)
    (tmp_path / "spec.json").write_text(get_spec("qwen2").model_dump_json())
    done = unshard(site, "convert", CORPUS / CASE / "ckpt", out, "--spec", tmp_path / "spec.json")
    assert "half" in done.stderr
    assert_converted(out, CASE)


def test_an_environment_variable_switches_plugins_off(site, monkeypatch):
    install(site, "works", providing("get_spec('qwen2').derive('mine')"))
    assert "works" in unshard(site, "archs").stdout
    monkeypatch.setenv("UNSHARD_NO_PLUGINS", "1")
    assert "works" not in unshard(site, "archs").stdout


BROKEN = {
    "fails_to_import": "import no_such_module",
    "exits": "raise SystemExit(3)",
    "raises": providing("1 / 0"),
    "returns_rubbish": providing("get_spec('llama').derive('half'), 'text'"),
    "misspells_the_hook": "@hookimpl\ndef unshard_architecture(): return []",
    "forgets_the_marker": "def unshard_architectures(): return []",
    "wants_arguments": "@hookimpl\ndef unshard_architectures(what): return []",
}


def test_a_broken_plugin_costs_one_warning_and_nothing_else(site, out):
    for name, source in BROKEN.items():
        install(site, name, source)
    install(site, "works", providing("get_spec('qwen2').derive('mine')"))
    done = unshard(site, "convert", CORPUS / CASE / "ckpt", out, "--arch", "mine")
    assert_converted(out, CASE)
    warned = [line.split()[3] for line in done.stderr.splitlines()]
    assert warned == sorted(BROKEN)
    providers = {
        a["name"]: a["provider"] for a in json.loads(unshard(site, "archs", "--json").stdout)
    }
    assert providers["mine"] == "works"
    assert "half" not in providers


def test_a_plugin_outranks_a_built_in_of_the_same_name(site, out):
    install(site, "older", providing("get_spec('qwen2').derive('gemma2')"))
    unshard(site, "convert", CORPUS / CASE / "ckpt", out, "--arch", "gemma2")
    assert_converted(out, CASE)
    assert "overridden by older" in unshard(site, "archs").stdout


ACME = """
naming = Naming(producers=("acme",), renames={"linear_proj": "attention_out"})
@hookimpl
def unshard_architectures():
    return [get_spec("qwen2").derive("qwen2", overrides=True, namings=(naming,))]
"""


def test_a_plugin_adds_a_producer_by_naming_it(site, tmp_path, out):
    source, start = CORPUS / CASE / "expected", tmp_path / "start"
    assert "acme" in unshard(site, "to-megatron", source, start, "--producer=acme", status=2).stderr
    install(site, "acme", ACME)
    unshard(site, "to-megatron", source, start, "--producer", "acme")
    metadata = next(start.rglob(".metadata")).read_bytes()
    assert b"attention_out.weight" in metadata
    assert b"linear_proj.weight" not in metadata
    assert json.loads(unshard(site, "inspect", start, "--json").stdout)["producer"] == "acme"
    unshard(site, "convert", start, out)
    assert_converted(out, CASE)


def test_two_plugins_claims_on_a_name_are_an_error_only_for_that_name(site, out):
    for name in "first", "rival":
        install(site, name, providing("get_spec('llama').derive('qwen2')"))
    message = unshard(site, "convert", CORPUS / CASE / "ckpt", out, status=2).stderr
    assert all(word in message for word in ("first", "rival", "overrides=True"))
    assert "conflicts with rival" in unshard(site, "archs").stdout
    unshard(site, "convert", CORPUS / "megatron-dist-qwen3-verl09" / "ckpt", out)


def test_a_spec_that_overrides_wins_and_may_bring_its_own_rule_kind(site, out):
    source = """
    class Rolled(Rule):
        kind: str = "rolled"

        def links(self, scope):
            size = scope.size("hidden_size")
            yield Link(
                megatron=self.megatron + ".weight", megatron_shape=(size,),
                take=(range(1, size), range(1)),
                hf="model.norm.weight", hf_shape=(size,), put=range(size),
            )

    RULE = Rolled(megatron="decoder.final_layernorm")
    SPEC = get_spec("qwen2").derive("qwen2", overrides=True, model=(RULE,))
    """
    install(site, "better", textwrap.dedent(source) + providing("SPEC"))
    unshard(site, "convert", CORPUS / CASE / "ckpt", out, "--arch", "Qwen2ForCausalLM")
    wanted = expected(CASE)
    wanted["model.norm.weight"] = wanted["model.norm.weight"][[*range(1, 32), 0]]
    assert_same(load_tensors(out), wanted)
    assert "overridden by better" in unshard(site, "archs").stdout


def test_a_plugin_adds_the_source_format_that_the_manual_shows(site, tmp_path, out):
    manual = (EXAMPLE.parent / "adding-an-architecture.md").read_text()
    install(site, "raw", manual.partition("## A source format")[2].split("```")[1][len("python") :])
    (tmp_path / "raw").mkdir()
    shutil.copy(CORPUS / CASE / "expected" / "config.json", tmp_path / "raw")
    listing = {}
    for name, tensor in expected(CASE).items():
        (tmp_path / "raw" / name).write_bytes(tensor.tobytes())
        listing[name] = [tensor.shape, tensor.dtype.name]
    (tmp_path / "raw" / "raw.json").write_text(json.dumps(listing))
    assert "(raw)" in unshard(site, "convert", tmp_path / "raw", out).stdout
    assert_converted(out, CASE)
    shutil.rmtree(out)
    (tmp_path / "raw" / "model.norm.weight").write_bytes(b"short")
    assert "truncated" in unshard(site, "convert", tmp_path / "raw", out, status=2).stderr
    assert not out.exists()


def test_a_plugins_format_answers_for_itself_as_a_built_in_one_does(site, tmp_path, out):
    source = """
    from unshard.converters import Catalogue, Checkpoint
    from unshard.converters.sources.hf_folder import read_tensors

    class Snapshots(Checkpoint):
        format, needs_spec, last_resort, state_beside = "snapshot", False, True, "nothing"
        name = "latest.snap.safetensors"

        @classmethod
        def detect(cls, folder, names):
            return cls.name in names

        @classmethod
        def from_file(cls, file):
            picked = cls(file.parent)
            picked.name = file.name
            return picked if ".snap." in file.name else None

        def read(self, hints):
            return Catalogue(naming="hf", tensors=read_tensors(self.path / self.name))

        def files(self):
            return [self.path / self.name]

    @hookimpl
    def unshard_formats(): return [Snapshots]
    """
    install(site, "snapshots", source)
    run = shutil.copytree(CORPUS / CASE / "expected", tmp_path / "run")
    save_file(expected(CASE), run / "best.snap.safetensors")
    save_file({n: t * 2 for n, t in expected(CASE).items()}, run / "latest.snap.safetensors")
    assert "(hf)" in unshard(site, "convert", run, tmp_path / "first", "--allow-lossy").stdout
    assert "(snapshot)" in unshard(site, "convert", run / "best.snap.safetensors", out).stdout
    assert_converted(out, CASE)
    unshard(site, "prune", run / "best.snap.safetensors", "--converted", out, "--yes")
    assert [path.name for path in run.glob("*.snap.*")] == ["latest.snap.safetensors"]


def test_a_plugin_adds_the_trainers_names_that_the_manual_shows(site, tmp_path, out):
    manual = (EXAMPLE.parent / "adding-an-architecture.md").read_text()
    install(site, "mini", manual.partition("## A trainer's")[2].split("```")[1][len("python") :])
    own = {
        name.replace("model.layers", "blocks").replace("model.embed_tokens", "wte"): tensor
        for name, tensor in expected(CASE).items()
    }
    for gate in [name for name in own if ".gate_proj." in name]:
        halves = own.pop(gate), own.pop(gate.replace("gate_proj", "up_proj"))
        own[gate.replace("gate_proj", "gate_up")] = np.concatenate(halves)
    source = model_folder(tmp_path / "run", own, CASE)
    unshard(site, "convert", source, out)
    assert_converted(out, CASE)
    edit_json(source / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    said = unshard(site, "convert", source, tmp_path / "other", status=2).stderr
    assert "minitrain's names, which unshard knows only for Qwen2ForCausalLM" in said


def test_the_example_plugin_installs_and_converts(site, tmp_path, out):
    import torch
    import transformers
    from safetensors.torch import load_file

    package = shutil.copytree(EXAMPLE, tmp_path / "package")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        site,
        package,
    ]
    subprocess.run(pip, check=True)
    assert "unshard-phi3" in unshard(site, "archs").stdout
    # Megatron's model is the same for Llama and Phi-3, so a Llama run serves.
    case = CORPUS / "megatron-dist-llama-padded-run"
    unshard(site, "convert", case / "ckpt", out, "--arch", "phi3")
    assert read_json(out / "config.json")["architectures"] == ["Phi3ForCausalLM"]
    model, info = transformers.Phi3ForCausalLM.from_pretrained(
        out, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    probe = load_file(case / "probe.safetensors")
    logits = model(probe["input_ids"]).logits[..., : probe["logits"].shape[-1]]
    torch.testing.assert_close(logits, probe["logits"], atol=1e-3, rtol=0)


PHI3 = TINY["mistral"] | {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}


def test_check_spec_names_the_keys_and_shapes_that_transformers_has_otherwise():
    unfused = get_spec("mistral").derive("phi3", classes="Phi3")
    with pytest.raises(UnshardError, match=r"(?s)has .*qkv_proj.*makes .*q_proj"):
        check_spec(unfused, PHI3)
    narrow = Norm(megatron="input_layernorm", hf="input_layernorm", width=7)
    with pytest.raises(UnshardError, match=r"input_layernorm.weight \[7\], but \w+ has \[32\]"):
        check_spec(get_spec("mistral").derive("mine", layer=(narrow,)), TINY["mistral"])


def check_against_megatron():
    import torch

    from support import megatron

    megatron.init_parallel(tp=2)
    # As Megatron initialises it, with norms of all ones.
    (model,) = megatron.build_model(TINY["mistral"])
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    gap = check_spec(load_spec(EXAMPLE / "phi3.yaml"), PHI3, model)
    q, k, v = (f"self_attn.{part}_proj" for part in "qkv")
    for rules in (
        [FusedQKV(megatron="self_attention.linear_qkv", q=q, k=v, v=k)],
        [
            Norm(megatron="input_layernorm", hf="post_attention_layernorm"),
            Norm(megatron="pre_mlp_layernorm", hf="input_layernorm"),
        ],
    ):
        with pytest.raises(UnshardError, match="logits differ"):
            check_spec(get_spec("mistral").derive("mine", layer=rules), TINY["mistral"], model)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.named_parameters())
    return gap


def test_check_spec_catches_swapped_rows_by_megatrons_logits():
    import support.megatron  # noqa: F401
    from support.ranks import run_ranks

    assert max(run_ranks(2, check_against_megatron)) < 1e-4
