"""Models that the real Megatron-Bridge and ms-swift's bridge built and filled."""

import pytest

from peers.stacks import BRIDGE, SWIFT
from support.corpus import folder_of
from unshard.registry import UnshardError, iter_hf_weights, save_hf

pytestmark = pytest.mark.slow

STACKS = {"Bridge": BRIDGE, "Swift": SWIFT}


def _filled(peer, folder, settings):
    from peers import bridges

    return getattr(bridges, peer)(folder, **settings).fill()


def both_ways(peer, folder, settings, out):
    from peers import judging

    built = _filled(peer, folder, settings)
    arch = built.config.architectures[0]
    judging.assert_exports(built.models, built.config, judging.read_folder(folder), out, arch)
    judging.assert_loads(built.models, built.config, folder, arch)


@pytest.mark.parametrize(
    ("peer", "case", "layout"),
    [
        ("Bridge", "text-qwen3next-tp2-ep2", {"tp": 2, "ep": 2}),
        ("Bridge", "text-nemotronh-latent-moe-mtp-tp2", {"tp": 2, "ep": 2}),
        ("Bridge", "vision-qwen25vl-bridge-tp2", {"tp": 2}),
        ("Bridge", "vision-qwen35moe-bridge-tp2-ep2", {"tp": 2, "ep": 2}),
        ("Bridge", "text-qwen35moe-hybrid-ep2-mtp", {"pp": 2, "ep": 2}),
        ("Bridge", "text-ernie45moe-bridge08", {}),
        ("Swift", "text-qwen3next-swift-tp2", {"tp": 2, "pp": 2, "ep": 2}),
        ("Swift", "text-nemotronh-swift-tp2", {"tp": 2, "ep": 2}),
        ("Swift", "vision-qwen25vl-swift-tp2", {"tp": 2, "pp": 2}),
    ],
)
def test_exports_and_loads_agree_with_the_peer(peer, case, layout, out):
    STACKS[peer].run(both_ways, peer, folder_of(case) / "expected", {}, out, **layout)


def test_an_ngram_table_that_the_expert_ranks_share_goes_out_and_comes_back(out):
    folder = folder_of("vision-qwen4exp-bridge-tp2-ep2") / "expected"
    settings = {
        "ple_embedding_sharding": "ep",
        "ple_freeze_ngram_embeddings": True,
        "sequence_parallel": True,
    }
    BRIDGE.run(both_ways, "Bridge", folder, settings, out, world=4, tp=2, ep=2)


INTERLEAVED = {"moe_mlp_glu_interleave_size": 2}


def test_interleaved_gate_and_up_rows_go_out_and_come_back(out):
    folder = folder_of("text-qwen3next-tp2-ep2") / "expected"
    BRIDGE.run(both_ways, "Bridge", folder, INTERLEAVED, out, tp=2, etp=2)


def test_adapters_on_interleaved_rows_merge_as_the_model_computes(out):
    folder = folder_of("text-qwen3next-tp2-ep2") / "expected"
    (names,) = BRIDGE.run(with_adapters, "Bridge", folder, ["linear_fc1"], {}, out, INTERLEAVED)
    assert any("experts.1.up_proj" in name for name in names)


def with_adapters(peer, folder, targets, options, out, settings=None):
    from peers import judging

    built, base = _filled(peer, folder, settings or {}), judging.read_folder(folder)
    built.add_lora(targets, **options)
    models, config = built.models, built.config
    judging.assert_equal(dict(iter_hf_weights(models, config, lora="base")), base)
    save_hf(models, config, out, lora="adapter")
    merged, wanted = dict(iter_hf_weights(models, config)), built.export()
    judging.assert_equal(merged, wanted, tolerance=0.02)
    if peer == "Swift":
        with pytest.raises(UnshardError, match="unmerge_adapter"):
            iter_hf_weights(models, config)
    return {name for name in base if (merged[name] - base[name]).abs().max() > 0.2}


LINEARS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LATENT = ["linear_q_down_proj", "linear_kv_down_proj", "linear_kv_up_proj"]


@pytest.mark.parametrize(
    ("peer", "case", "targets", "options", "changed"),
    [
        ("Bridge", "text-qwen3next-tp2-ep2", [*LINEARS, "in_proj", "out_proj"], {}, "in_proj_ba"),
        ("Bridge", "text-nemotronh-tp2", [*LINEARS, "in_proj", "out_proj"], {}, "mixer.in_proj"),
        ("Bridge", "vision-qwen3vl-bridge-tied-tp2", LINEARS, {}, "visual.blocks.0.attn.qkv"),
        ("Bridge", "text-glm47flash-tp2-ep2-mtp", LATENT, {}, "kv_a_proj"),
        ("Swift", "text-qwen3next-swift-tp2", [*LINEARS, "in_proj"], {}, "experts.1.up_proj"),
        ("Swift", "vision-qwen25vl-swift-tp2", [*LINEARS, "qkv"], {"use_rslora": True}, "attn.qkv"),
        # Its adapters on the down projections are copies, as those of Bridge 0.8 are.
        ("Swift", "text-deepseekv2-tp2", LATENT, {}, "kv_a_proj"),
    ],
)
def test_adapters_merge_as_the_peer_merges_them(peer, case, targets, options, changed, out):
    folder = folder_of(case) / "expected"
    layout = {"tp": 2, "ep": 2 if "next" in case or "ep2" in case else 1}
    names, _ = STACKS[peer].run(with_adapters, peer, folder, targets, options, out, **layout)
    assert any(changed in name for name in names), names
    assert (out / "adapter_config.json").exists()


def as_critic(folder, out):
    import torch

    from peers import judging

    built, wanted = _filled("Bridge", folder, {}), judging.read_folder(folder)
    built.add_value_head()
    row = torch.linspace(-1, 1, built.provider.hidden_size)[None].bfloat16()
    for name, weight in built.models[0].named_parameters():
        if name.endswith("output_layer.weight"):
            weight.data = row.clone()
    wanted = {name: tensor for name, tensor in wanted.items() if name != "lm_head.weight"}
    wanted |= {"score.weight": row, "score.bias": row.new_zeros(1)}
    arch = built.config.architectures[0]
    judging.assert_exports(built.models, built.config, wanted, out, arch)
    judging.assert_loads(built.models, built.config, out, arch)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("text-qwen3next-tp2-ep2", {"tp": 2, "pp": 2, "ep": 2}),
        ("text-nemotronh-tp2", {"tp": 2}),
        ("vision-qwen25vl-bridge-tp2", {"tp": 2}),
    ],
)
def test_a_value_head_goes_out_and_comes_back(case, layout, out):
    BRIDGE.run(as_critic, folder_of(case) / "expected", out, **layout)
