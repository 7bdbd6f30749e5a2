"""Weights that are saved beside the model are never taken for the trainer's state."""

import pytest

from support.corpus import assert_same, copy_case, expected, folder_of, load_tensors
from support.folders import model_folder
from unshard.converters.sources.trainer_state import looks_like_weights

LLAMA = "fsdp-v1-llama"
CONFIG = "--hf-config", folder_of(LLAMA) / "expected"
MATRIX, VECTOR = (8, 4), (8,)


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("train_state.ema.3", VECTOR),
        ("train_state.best.3", MATRIX),
        ("train_state.flat", (1 << 20,)),
        ("training_args.reference.model.norm.weight", VECTOR),
        ("optimizer.ema.0", VECTOR),
        ("optimizer.state.0.swa_buffer", MATRIX),
        ("optimizer_states.state.0.slow_param", MATRIX),
        ("optimizer.state.0.ax", MATRIX),
        ("optimizer.state.0.param_exp_avg", MATRIX),
        ("optimizer.backup.lm_head.weight", MATRIX),
        ("lr_scheduler.best_model.lm_head.weight", MATRIX),
        ("callbacks.EMA.shadow_params", VECTOR),
        ("soft_prompt", MATRIX),
        ("value_head.bias", (1,)),
    ],
)
def test_weights_are_weights_under_any_key(key, shape):
    assert looks_like_weights(key, shape)


@pytest.mark.parametrize(
    ("key", "shape", "floating"),
    [
        ("optimizer.state.exp_avg.decoder.final_layernorm.weight", VECTOR, True),
        ("chained_1.optimizer.state.fp32_param.output_layer.weight", MATRIX, True),
        ("optimizer.state.layers.0.ema_gate.weight.exp_avg_sq", MATRIX, True),
        ("optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.param", (1 << 20,), True),
        ("app.state.lm_head.weight.preconditioner", MATRIX, True),
        ("rng_state.torch_rng_state", (5056,), False),
        ("generator", (5056,), False),
        ("dataloader.buffer.pixel_values", MATRIX, True),
        ("train_state.step", (), False),
        ("train_state.tokens_per_rank", VECTOR, True),
        ("loss_history", VECTOR, True),
        ("callbacks.ModelCheckpoint.best_model_score", (), True),
        ("decoder.layers.0.mlp.linear_fc1._extra_state", MATRIX, True),
    ],
)
def test_a_trainers_own_state_is_not(key, shape, floating):
    assert not looks_like_weights(key, shape, floating)


def state_and_average():
    import torch

    state = {name: torch.from_numpy(value) for name, value in expected(LLAMA).items()}
    return state, {name: value + 1 for name, value in state.items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", [dict, lambda d: list(d.values()), lambda d: tuple(d.values())])
@pytest.mark.parametrize("holder", ["train_state", "optimizer"])
def test_an_average_in_a_dcp_needs_the_flag(cli, refused, tmp_path, out, holder, form):
    import torch.distributed.checkpoint as dcp

    state, average = state_and_average()
    dcp.save({"model": state, holder: {"ema": form(average)}}, checkpoint_id=tmp_path / "save")
    refused(tmp_path / "save", *CONFIG, words=[f"{holder}.ema", "--allow-lossy"])
    cli("convert", tmp_path / "save", out, *CONFIG, "--allow-lossy")
    assert_same(load_tensors(out), expected(LLAMA))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "files"),
    [
        ("megatron-ranks-llama-uneven-pp3", "*/mp_rank_*/*.pt"),
        ("megatron-dist-qwen2-tied-tp2-pp2", "*/common.pt"),
        (LLAMA, "extra_state_*.pt"),
        (LLAMA, "optim_*.pt"),
    ],
)
def test_an_average_in_a_file_of_the_trainers_needs_the_flag(refused, tmp_path, case, files):
    import torch

    copy = copy_case(case, tmp_path)
    for path in (copy / "ckpt").glob(files):
        saved = {} if case == LLAMA else torch.load(path, weights_only=False)
        torch.save(saved | {"train_state": {"ema": [torch.rand(4, 4)]}}, path)
    flags = "--hf-config", copy / "expected"
    refused(copy / "ckpt", *flags, words=["train_state.ema", "--allow-lossy"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimizer.bin", "scheduler.pt", "train_state.pt"])
def test_an_average_in_a_file_that_prune_would_delete_needs_the_flag(refused, tmp_path, name):
    import torch

    save = copy_case("trainer-hf-fsdp1-full-llama", tmp_path) / "ckpt/checkpoint-2"
    torch.save({"state": {}, "ema": [torch.rand(4, 4)]}, save / name)
    refused(save, words=[f"ema in {name}", "--allow-lossy"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("trainer-hf-fsdp1-full-llama", "checkpoint-2/custom_checkpoint_0.pkl"),
        ("trainer-hf-fsdp1-full-llama", "checkpoint-2/ema/pytorch_model.bin"),
        ("trainer-deepspeed-zero2-qwen2-tied-bf16", "checkpoint-2/ema.ckpt"),
        ("megatron-dist-qwen3-verl09", "ema.pt"),
    ],
)
def test_an_average_anywhere_in_the_save_needs_the_flag(refused, tmp_path, case, name):
    import torch

    path = copy_case(case, tmp_path) / "ckpt" / name
    path.parent.mkdir(exist_ok=True)
    torch.save({"lm_head.weight": torch.rand(4, 4)}, path)
    refused(tmp_path / case / "ckpt", words="--allow-lossy")


@pytest.mark.slow
def test_a_file_without_weights_beside_an_export_needs_no_flag(cli, tmp_path, out):
    import torch

    model = model_folder(tmp_path / "model")
    torch.save({"step": 2, "generator": torch.get_rng_state()}, model / "step_scheduler.pt")
    cli("convert", model, out)


@pytest.mark.slow
def test_prune_looks_into_every_ranks_state(cli, tmp_path, out):
    import torch

    save = copy_case(LLAMA, tmp_path) / "ckpt"
    torch.save({"ema": [torch.rand(4, 4)]}, save / "extra_state_world_size_2_rank_1.pt")
    cli("convert", save, out)
    assert "ema in extra_state" in cli("prune", save, "--converted", out, "--yes", status=2).err
    assert (save / "extra_state_world_size_2_rank_1.pt").exists()
