"""Megatron-LM, Megatron-Bridge and verl start from the folder that `to-megatron` writes."""

import shlex
import shutil

import pytest
from peers.stacks import BRIDGE

from support.corpus import assert_same, expected, folder_of, load_tensors, packed, read_json
from support.folders import model_folder
from support.trainer_stacks import MEGATRON_LM, VERL_091
from unshard.registry import convert, to_megatron

VPP = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
TIED = "megatron-ranks-qwen2-tied-tp2-pp2-vpp2"


def release(case, to):
    """The flags that the summary asks for."""
    notes = to_megatron(folder_of(case) / "expected", to).notes
    assert not any("cannot build" in note for note in notes)
    return [flag for note in notes for flag in shlex.split(note.partition("give them too:")[2])]


def logits_in_megatron_lm(folder, probe, flags):
    import torch
    from safetensors.torch import load_file

    from support import megatron_lm, megatron_models

    megatron_lm.let_local_layers_compute()
    probe = load_file(probe)
    size = probe["logits"].shape[-1]
    models, _ = megatron_lm.start(folder, size, [*flags, "--transformer-impl", "local"])
    for chunk in megatron_models.unwrap(models):
        chunk.unpadded_vocab_size = size
    found = megatron_models.logits(models, probe["input_ids"])
    torch.testing.assert_close(found, probe["logits"], atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "world", "layout"),
    [
        (TIED, 2, VPP),
        ("run-bridge-pretrain-llama3", 2, "--tensor-model-parallel-size 2"),
        ("run-lm-qwen3moe-ep2", 2, "--expert-model-parallel-size 2"),
        ("run-lm-llama-yarn", 1, ""),
        ("run-lm-deepseekv3-yarn-mtp", 1, ""),
        ("run-bridge-import-deepseekv3", 1, ""),
        ("text-gptoss-tp2-ep2", 1, ""),
        ("text-gpt2-lm-defaults-tp2", 1, ""),
    ],
)
def test_megatron_lm_builds_the_model_from_the_checkpoints_arguments(case, world, layout, out):
    flags = [*release(case, out), *layout.split()]
    probe = folder_of(case) / "probe.safetensors"
    MEGATRON_LM.run(logits_in_megatron_lm, out, probe, flags, world=world, layout=None)


def weights_in_megatron_lm(folder, model, flags):
    import warnings

    from peers import judging

    from support import megatron_lm
    from unshard.registry import iter_hf_weights

    config = read_json(model / "config.json")
    models, _ = megatron_lm.start(folder, config["vocab_size"], [*flags, "--bf16"])
    warnings.filterwarnings("error", "The model and its config differ")
    judging.assert_equal(dict(iter_hf_weights(models, config)), judging.read_folder(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["text-nemotron-tp2-pp2", "text-nemotronh-latent-moe-mtp-tp2", "text-qwen3next-tp2-ep2"]
)
def test_megatron_lm_builds_models_that_a_cpu_cannot_run(case, out):
    flags = release(case, out)
    MEGATRON_LM.run(weights_in_megatron_lm, out, folder_of(case) / "expected", flags, layout=None)


def load_in_bridge(folder, model):
    from megatron.bridge.training import checkpointing, config, state
    from peers import bridges, judging

    built = bridges.Bridge(model)
    run = state.GlobalState()
    run.cfg = config.ConfigContainer(
        model=built.provider,
        checkpoint=config.CheckpointConfig(pretrained_checkpoint=str(folder)),
        train=config.TrainingConfig(),
        optimizer=config.OptimizerConfig(),
        scheduler=config.SchedulerConfig(),
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(),
        dataset=None,
    )
    assert checkpointing.load_checkpoint(run, built.models, None, None)[0] == 0
    judging.assert_equal(
        judging.held(built.models), judging.held(bridges.Bridge(model).fill().models)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "folder", "layout"),
    [
        (TIED, "all", {"pp": 2, "vpp": 2}),
        ("text-qwen3next-tp2-ep2", "all", {"tp": 2, "ep": 2}),
        ("vision-qwen25vl-bridge-tp2", "release", {}),
        ("text-qwen35-hybrid-tp2", "all", {}),
    ],
)
def test_bridge_takes_it_as_a_pretrained_checkpoint(case, folder, layout, out):
    model = folder_of(case) / "expected"
    to_megatron(model, out, layout=folder, producer="bridge")
    BRIDGE.run(load_in_bridge, out, model, **layout)


def load_in_verl(folder, model):
    from peers import bridges, judging
    from verl.utils.model import load_mcore_dist_weights

    built = bridges.Bridge(model)
    load_mcore_dist_weights(built.models, str(folder))
    judging.assert_equal(
        judging.held(built.models), judging.held(bridges.Bridge(model).fill().models)
    )


@pytest.mark.slow
def test_verl_takes_the_same_folder(out):
    model = folder_of(TIED) / "expected"
    to_megatron(model, out, producer="bridge")
    VERL_091.run(load_in_verl, out, model, tp=2)


@pytest.mark.parametrize(
    ("case", "lacking"),
    [
        ("text-glm4-swift-pp2", "post_self_attn_layernorm"),
        ("text-gemma-tp2", "gated gelu_pytorch_tanh"),
        ("text-olmoe-ep2", "norm across attention heads"),
    ],
)
def test_the_summary_says_what_megatron_lm_cannot_build(case, lacking, out):
    notes = to_megatron(folder_of(case) / "expected", out).notes
    assert any("cannot build" in note and lacking in note for note in notes)


def test_the_bare_layout_says_who_cannot_load_it(cli, out):
    said = cli("to-megatron", folder_of(TIED) / "expected", out, "--layout", "bare").out
    assert "random weights" in said


def test_a_step_that_a_run_saved_into_the_folder_is_the_one_converted(tmp_path, out):
    run, case = tmp_path / "run", "megatron-dist-qwen2-tied-tp2-pp2"
    untrained = {name: tensor + 1 for name, tensor in expected(case).items()}
    to_megatron(model_folder(tmp_path / "base", untrained, case), run)
    shutil.copytree(folder_of(case) / "ckpt" / "dist_ckpt", run / "iter_0000005")
    (run / "latest_checkpointed_iteration.txt").write_text("5")
    convert(run, out)
    assert_same(load_tensors(out), expected(case))


@pytest.mark.parametrize(
    "case",
    packed("text-gemma3-*", "text-gptoss-*", "text-nemotronh-l*", "text-glm5-*", "vision-qwen35m*"),
)
def test_a_release_converts_back_with_no_flag(case, tmp_path, out):
    to_megatron(folder_of(case) / "expected", tmp_path / "run", layout="release")
    convert(tmp_path / "run", out)
    assert_same(load_tensors(out), expected(case))
