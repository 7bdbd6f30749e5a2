"""Adapters on real Megatron models, saved every way. Megatron's own logits are the truth."""

import json
import shutil

import pytest

from support.families import TINY

pytestmark = pytest.mark.slow

LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
MLA = ("linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj")
CANONICAL = {"canonical": True}
TIED = {"tie_word_embeddings": True}
CRITIC = {"architectures": ["LlamaForTokenClassification"]}
DENSE, EXPERTS = {"tp": 2}, {"tp": 2, "ep": 2, "etp": 1}
# A name: the family, changes to its config, the layout, and how the adapters are made.
RUNS = {
    "fused": ("qwen2", TIED, {"tp": 2, "pp": 2}, {}),
    "canonical": ("qwen3", {}, DENSE, CANONICAL),
    "critic": ("llama", CRITIC, DENSE, CANONICAL | {"targets": ["linear_v", "linear_fc1_up"]}),
    "experts": ("qwen2_moe", {}, {"tp": 2, "ep": 2}, {}),
    "canonical experts": ("mixtral", {}, EXPERTS, CANONICAL),
    "latent attention": ("deepseek_v3", {}, EXPERTS, {"targets": LINEARS + MLA, "rank": 2}),
    "stacked experts": ("gpt_oss", {"layer_types": ["full_attention"] * 2}, EXPERTS, {}),
}
GROUPED = "per expert", "shared", "shared outer"


@pytest.fixture(scope="module")
def hf():
    from support import hf_models

    return hf_models


@pytest.fixture(scope="module")
def saves(hf, tmp_path_factory):
    """A folder for each run, with its logits."""
    from support import lora_saves, megatron
    from support.lora_modules import add_lora
    from support.ranks import run_ranks

    root = tmp_path_factory.mktemp("lora")

    def rank():
        wanted = {}
        for run, (family, changes, layout, lora) in RUNS.items():
            megatron.init_parallel(**layout)
            config, folder = TINY[family] | {"num_hidden_layers": 2} | changes, root / run
            models = megatron.randomize(megatron.build_model(config, value_head=run == "critic"))
            megatron.save_dist(models, folder / "base")
            (folder / "base" / "config.json").write_text(json.dumps(config))
            add_lora(models, alpha=3, **lora)
            wanted[run] = megatron.logits(models, hf.IDS)
            megatron.save_dist(models, folder / "dist/dist_ckpt")
            megatron.save_ranks(models, folder / "ranks")
            lora_saves.save_dist_adapters(models[0], folder / "dist adapters")
            lora_saves.save_adapter_files(models[0], folder / "adapter files")
            for form in ("per expert", "shared outer", "shared") if run == "experts" else ():
                lora_saves.save_adapter_files(models[0], folder / form, form)
                wanted[form] = megatron.logits(models, hf.IDS)
        return wanted

    return root, run_ranks(4, rank, timeout=400)[0]


@pytest.fixture
def base(cli, saves, tmp_path):
    def convert(run):
        cli("convert", saves[0] / run / "base", tmp_path / "base")
        return tmp_path / "base"

    return convert


@pytest.mark.parametrize("run", RUNS)
def test_every_save_merges_and_exports_to_megatrons_logits(cli, hf, saves, base, out, run):
    folder, wanted, hf_base = saves[0] / run, saves[1][run], base(run)
    for save, flags in (
        ("dist", ["--hf-config", hf_base]),
        ("ranks", ["--hf-config", hf_base]),
        ("dist adapters", ["--base", hf_base]),
        ("adapter files", ["--base", folder / "base"]),
    ):
        command = "convert", folder / save, out, *flags, "--lora-alpha", 3, "--overwrite"
        cli(*command)
        hf.assert_logits(hf.load(out), wanted)
        cli(*command, "--lora", "adapter")
        hf.assert_logits(hf.load_adapter(hf_base, out), wanted)


@pytest.mark.parametrize("form", GROUPED)
def test_grouped_experts_may_share_their_factors(cli, hf, saves, base, out, form):
    hf_base = base("experts")
    command = "convert", saves[0] / "experts" / form, out, "--base", hf_base, "--lora-alpha", 3
    cli(*command)
    hf.assert_logits(hf.load(out), saves[1][form])
    cli(*command, "--lora", "adapter", "--overwrite")
    hf.assert_logits(hf.load_adapter(hf_base, out), saves[1][form])


@pytest.mark.parametrize("named", [".", "dist_ckpt", "adapter_checkpoint"])
def test_adapters_stored_twice_are_applied_once(cli, hf, saves, tmp_path, out, named):
    folder, actor = saves[0] / "fused", tmp_path / "actor"
    for save in "dist", "adapter files":
        shutil.copytree(folder / save, actor, dirs_exist_ok=True)
    cli("convert", actor / named, out, "--hf-config", folder / "base", "--lora-alpha", 3)
    hf.assert_logits(hf.load(out), saves[1]["fused"])


def test_megatrons_dora_is_refused_by_name(refused, saves, tmp_path):
    import torch

    folder = shutil.copytree(saves[0] / "fused/adapter files", tmp_path / "dora")
    for path in folder.rglob("*.pt"):
        saved = torch.load(path)
        state, name = saved["adapter_state_dict"], "decoder.layers.0.mlp.linear_fc1.adapter"
        state[f"{name}.weight_magnitude"] = state[f"{name}.linear_out.weight"][:, 0]
        torch.save(saved, path)
    refused(folder, "--base", saves[0] / "fused/base", "--lora-alpha", 3, words="DoRA")
