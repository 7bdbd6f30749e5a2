"""`average` sums in float32 and rounds once, whatever formats its sources have."""

import ml_dtypes
import numpy as np
import pytest

from support.corpus import (
    assert_same,
    case_args,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    read_json,
    snapshot,
)
from support.faults import flip
from support.folders import LLAMA, Q_PROJ, adapter_folder, model_folder, noise, write_tokenizer
from unshard.registry import UnshardError, average, to_megatron


def weights_at(step, dtype=ml_dtypes.bfloat16):
    tensors = enumerate(expected(LLAMA).items())
    return {name: noise(*t.shape, seed=100 * step + n).astype(dtype) for n, (name, t) in tensors}


def mean(sets, weights, dtype=ml_dtypes.bfloat16):
    def of(name):
        total = sum(np.float32(w) * own[name].astype(np.float32) for own, w in zip(sets, weights))
        return (total / np.float32(sum(weights))).astype(dtype)

    return {name: of(name) for name in sets[0]}


@pytest.fixture
def run(tmp_path):
    for step in 10, 20, 30, 40:
        model_folder(tmp_path / f"run/checkpoint-{step}", weights_at(step))
    return tmp_path / "run"


@pytest.mark.slow
def test_it_equals_torchs_average_of_saves_in_three_formats(cli, tmp_path, out):
    import torch
    from safetensors.torch import load_file

    folders = [model_folder(tmp_path / f"hf{step}", weights_at(step)) for step in range(3)]
    states = [load_file(folder / "model.safetensors") for folder in folders]
    to_megatron(folders[1], tmp_path / "megatron")
    (tmp_path / "fsdp").mkdir()
    torch.save(states[2], tmp_path / "fsdp/model_world_size_1_rank_0.pt")
    sources = folders[0], tmp_path / "megatron", tmp_path / "fsdp"
    cli("average", *sources, out)
    formats = [source["format"] for source in read_json(out / "unshard.json")["sources"]]
    assert formats == ["hf", "torch_dist", "fsdp"]
    for name, got in load_file(out / "model.safetensors").items():
        assert torch.equal(got, torch.stack([s[name].float() for s in states]).mean(0).bfloat16())
    cli("verify", out, *(word for source in sources for word in ("--source", source)))


@pytest.mark.parametrize(
    ("flags", "steps", "weights"),
    [
        (["--last", "3"], [20, 30, 40], [1, 1, 1]),
        (["--steps", "10:30:20", "--weights", "1,3"], [10, 30], [1, 3]),
        (["--last", "3", "--ema", "0.5"], [20, 30, 40], [0.25, 0.25, 0.5]),
        (["--steps", ":", "--weights", "1,0,2,5"], [10, 20, 30, 40], [1, 0, 2, 5]),
    ],
)
def test_a_runs_saves_are_chosen_and_weighted(cli, run, out, flags, steps, weights):
    cli("average", run, out, *flags)
    assert_same(load_tensors(out), mean(list(map(weights_at, steps)), weights))
    assert str(run) not in (out / "unshard.json").read_text()
    cli("verify", out, "--source", run)
    flip(out / "model.safetensors", -1)
    cli("verify", out, "--source", run, status=1)


def test_verify_takes_the_saves_in_any_order_and_asks_for_all_of_them(cli, run, out):
    first, second = run / "checkpoint-10", run / "checkpoint-20"
    average([first, second], out, weights=[1, 4])
    cli("verify", out, "--source", second, "--source", first)
    cli("verify", out, "--source", first, "--source", run / "checkpoint-30", status=1)
    assert "average of 2" in cli("verify", out, "--source", first, status=2).err


def test_a_cast_rounds_the_sum_only_once(run, out):
    average(run, out, last=3, dtype="float32")
    wanted = mean([weights_at(step) for step in (20, 30, 40)], [1, 1, 1], np.float32)
    assert_same(load_tensors(out), wanted)
    assert read_json(out / "config.json")["dtype"] == "float32"


def test_hundreds_of_saves_are_averaged(tmp_path, out):
    sources = [model_folder(tmp_path / f"hf{n}", weights_at(n, np.float32)) for n in range(3)] * 100
    average(sources, out)
    wanted = mean([weights_at(n, np.float32) for n in range(3)], [1, 1, 1], np.float32)
    assert_same(load_tensors(out), wanted, atol=1e-4)


def test_adapters_are_merged_first(tmp_path, out):
    changes = [adapter_folder(tmp_path / f"lora{n}", lora_alpha=n) * n / 4 for n in (4, 12)]
    average([tmp_path / "lora4", tmp_path / "lora12"], out, base=model_folder(tmp_path / "base"))
    name, base = f"{Q_PROJ}.weight", expected(LLAMA)
    assert_same(load_tensors(out), base | {name: base[name] + sum(changes) / 2}, atol=1e-5)


def test_integer_tensors_must_agree(tmp_path, out):
    def save(name, table):
        tensors = {"w": noise(3, 4, seed=len(name)), "table": np.array(table, np.int64)}
        return model_folder(tmp_path / name, tensors, model_type="any", architectures=["Any"])

    with pytest.raises(UnshardError, match="table holds int64"):
        average([save("a", [1, 2]), save("bb", [1, 3])], out)
    average([tmp_path / "a", save("ccc", [1, 2])], out)
    assert load_tensors(out)["table"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "odd", ["rms_norm_eps", "eos_token_id", "tokenizer.json", "chat templates"]
)
def test_models_that_differ_in_config_or_tokenizer_are_refused(cli, run, out, odd):
    for save in run.iterdir():
        write_tokenizer(save, 40)
    edit_json(run / "checkpoint-40/tokenizer.json", padding={"direction": "Left"})
    edit_json(run / "checkpoint-40/config.json", use_cache=False, transformers_version="5.1")
    save = run / "checkpoint-20"
    if odd == "tokenizer.json":
        write_tokenizer(save, 41)
    elif odd == "chat templates":
        (save / "chat_template.jinja").write_text("{{ messages }}")
    else:
        edit_json(save / "config.json", **{odd: 7})
    assert odd in cli("average", run, out, "--last", 3, status=2).err
    assert not out.exists()
    cli("average", run, out, "--last", 2)


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ([], "at least two"),
        (["--last", "5"], "only 4"),
        (["--last", "2", "--weights", "1,2,3"], "3 weights"),
        (["--last", "2", "--weights", "1,nan"], "from 0 up"),
        (["--last", "2", "--weights", "0,0"], "above 0"),
        (["--last", "2", "--weights", "1;2"], "commas"),
        (["--last", "2", "--ema", "1"], "between 0 and 1"),
        (["--last", "2", "--lora", "adapter"], "merge"),
    ],
)
def test_bad_options_are_refused(cli, run, out, flags, word):
    assert word in cli("average", run, out, *flags, status=2).err
    assert not out.exists()


def test_a_forgotten_output_does_not_replace_the_last_save(cli, tmp_path):
    saves = [model_folder(tmp_path / name, weights_at(step)) for step, name in enumerate("abc")]
    before = (saves[-1] / "model.safetensors").read_bytes()
    assert "last argument is the output" in cli("average", *saves, "--overwrite", status=2).err
    assert (saves[-1] / "model.safetensors").read_bytes() == before
    for _ in range(2):  # An earlier average may be replaced.
        cli("average", *saves, tmp_path / "mean", "--overwrite")


def test_no_source_is_ever_overwritten(cli, run):
    saves = sorted(run.iterdir())
    assert "not an average" in cli("average", *saves, saves[0], "--overwrite", status=2).err
    assert_same(load_tensors(saves[0]), weights_at(10))
    cli("average", *saves, run / "mean")
    assert "input" in cli("average", *saves, *[run / "mean"] * 2, "--overwrite", status=2).err


def test_the_saves_of_two_runs_are_not_mixed(cli, tmp_path, out):
    for name in "a/checkpoint-30", "b/checkpoint-10":
        model_folder(tmp_path / "runs" / name)
    assert "several runs" in cli("average", tmp_path / "runs", out, "--last", "2", status=2).err


def test_a_moving_average_refuses_the_order_of_a_shells_glob(cli, run, out):
    model_folder(run / "checkpoint-5", weights_at(5))
    saves = sorted(map(str, run.iterdir()))
    assert "oldest save first" in cli("average", *saves, out, "--ema", "0.5", status=2).err


def test_of_a_ppo_run_the_actors_are_averaged(cli, tmp_path, out):
    for step in 1, 2:
        for role, seed in ("actor", step), ("critic", step + 10):
            model_folder(tmp_path / f"run/global_step_{step}/{role}", weights_at(seed))
    cli("average", tmp_path / "run", out, "--last", "2")
    assert_same(load_tensors(out), mean([weights_at(1), weights_at(2)], [1, 1]))
    cli("verify", out, "--source", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer_config.json", {"extra_special_tokens": ["<tool>"]}),
        (
            "tokenizer.json",
            {"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}]}},
        ),
    ],
)
def test_tokenizers_that_give_other_ids_are_refused(cli, run, out, name, fields):
    for step in 30, 40:
        write_tokenizer(run / f"checkpoint-{step}", 40)
    edit_json(run / "checkpoint-40" / name, **fields)
    assert "tokenizers" in cli("average", run, out, "--last", "2", status=2).err


def test_the_options_of_an_adapter_suit_an_average_with_a_plain_save(cli, out):
    case = folder_of("megatron-lora-dist-tp2")
    cli("average", case / "ckpt", case / "expected", out, *case_args(case))
    assert_same(load_tensors(out), expected(case.name), atol=1e-5)


def test_an_average_follows_a_quantised_release(cli, tmp_path, out):
    case = folder_of("quantised-fp8-qwen3-ue8m0")
    flags = "--quantize", "config", "--hf-config", case / "quantised"
    cli("average", case / "source", case / "source", out, *flags)
    cli("convert", case / "source", tmp_path / "one", *flags)
    assert snapshot(out)["model.safetensors"] == snapshot(tmp_path / "one")["model.safetensors"]
