"""The folder that a user names leads to the model that the run ended with."""

import json
import os
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import edit_json, expected, load_tensors, read_json
from support.folders import LLAMA, Q_PROJ, adapter_folder, model_folder, noise, write_tokenizer
from unshard.registry import convert

Q = f"{Q_PROJ}.weight"


def save_at(folder, step, **state):
    """A model that shows its step in its weights."""
    model_folder(folder, expected(LLAMA) | {Q: expected(LLAMA)[Q] + step})
    if state:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, **state}))


def step_of(folder):
    return round(float((load_tensors(folder)[Q] - expected(LLAMA)[Q]).mean()))


@pytest.fixture
def run(tmp_path):
    for step in 2, 4:
        save_at(tmp_path / f"run/checkpoint-{step}", step, max_steps=5)
    return tmp_path / "run"


def offered(message):
    return [shlex.split(line)[1:] for line in message.splitlines() if line.startswith("  unshard")]


def test_a_finished_run_means_its_final_model(run, out):
    save_at(run, 5)
    save_at(run / "merged", 9)
    convert(run, out)
    assert step_of(out) == 5


def test_so_it_does_when_the_final_model_is_only_in_the_last_save(run, out):
    save_at(run / "checkpoint-5", 5, max_steps=5)
    convert(run, out)
    assert step_of(out) == 5


@pytest.mark.parametrize("evidence", ["state", "time"])
def test_a_final_model_that_a_resumed_run_left_behind_is_one_choice(cli, refused, run, evidence):
    save_at(run, 1, **({"max_steps": 1} if evidence == "state" else {}))
    if evidence == "time":
        os.utime(run / "model.safetensors", (0, 0))
    steps = []
    for command in offered(refused(run, "--overwrite", words="older than"))[:-1]:
        cli(*command)
        steps.append(step_of(run.with_name("out")))
    assert steps == [2, 4, 1]


def test_every_command_that_a_refusal_offers_works(cli, refused, run, out):
    save_at(run / "checkpoint-3", 3)
    (run / "checkpoint-3/.incomplete").touch()
    *singles, everything = offered(refused(run, "--dtype", "fp16", "--overwrite"))
    assert [command[1] for command in singles] == [str(run / f"checkpoint-{n}") for n in (2, 4)]
    for command in singles:
        assert "float16" in cli(*command).out
    assert everything[-1] == "--all"


def test_a_frozen_reference_adapter_is_never_the_result(refused, tmp_path, out):
    base, save = model_folder(tmp_path / "base"), tmp_path / "checkpoint-2"
    adapter_folder(save / "ref", lora_alpha=40)
    refused(save, "--base", base, words="holds no checkpoint")
    update = adapter_folder(save)
    convert(save, out, base=base)
    np.testing.assert_allclose(load_tensors(out)[Q], expected(LLAMA)[Q] + update, atol=1e-5)


@pytest.mark.parametrize("place", ["absolute", "relative", "cache"])
def test_the_base_that_the_run_names_is_used(cli, tmp_path, out, monkeypatch, place):
    repository = tmp_path / "hub/models--team--base"
    base = model_folder(repository / "snapshots" / ("0" * 40))
    write_tokenizer(base, 40)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(base.name)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    name = {"absolute": base, "relative": base.relative_to(tmp_path), "cache": "team/base"}[place]
    update = adapter_folder(tmp_path / "runs/a", base_model_name_or_path=str(name))
    assert "which the run names" in cli("convert", tmp_path / "runs/a", out).out
    np.testing.assert_allclose(load_tensors(out)[Q], expected(LLAMA)[Q] + update, atol=1e-5)
    assert (out / "tokenizer.json").exists()
    cli("verify", out, "--source", tmp_path / "runs/a")


def test_an_adapter_is_not_merged_into_its_own_earlier_merge(refused, tmp_path):
    base, merged = model_folder(tmp_path / "base"), tmp_path / "merged"
    update = adapter_folder(tmp_path / "first", base_model_name_or_path="/elsewhere/base")
    convert(tmp_path / "first", merged, base=base)
    refused(tmp_path / "first", "--base", merged, words="merged twice")

    more = adapter_folder(tmp_path / "second", base_model_name_or_path="/elsewhere/merged")
    convert(tmp_path / "second", tmp_path / "both", base=merged)
    wanted = expected(LLAMA)[Q] + update + more
    np.testing.assert_allclose(load_tensors(tmp_path / "both")[Q], wanted, atol=1e-5)


def test_a_base_that_is_not_at_hand_is_asked_for(refused, tmp_path):
    adapter_folder(tmp_path / "run", base_model_name_or_path="team/absent")
    refused(tmp_path / "run", words="--base team/absent")


HEAD = {"v_head.summary.weight": noise(1, 16), "v_head.summary.bias": noise(1)}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("state", "hf_class"),
    [
        ({"train_batch_size": 2, "log_history": [{"loss": 1}]}, "LlamaForTokenClassification"),
        ({"train_batch_size": None, "log_history": [{"reward": 1}]}, "LlamaForCausalLM"),
        (None, "LlamaForCausalLM"),
    ],
    ids=["reward", "end of PPO", "save of PPO"],
)
def test_the_runs_state_tells_a_reward_model_from_a_policy(tmp_path, out, lora, state, hf_class):
    save, base = tmp_path / "checkpoint-2", model_folder(tmp_path / "base")
    (adapter_folder if lora else model_folder)(save)
    save_file(HEAD, save / "value_head.safetensors")
    (save / "training_args.bin").touch()
    if state:
        (save / "trainer_state.json").write_text(json.dumps(state))
    assert convert(save, out, base=base).architecture == hf_class
    wanted = {"lm_head.weight", *HEAD} if "Causal" in hf_class else {"score.weight", "score.bias"}
    assert load_tensors(out).keys() >= wanted


@pytest.mark.parametrize(("pad", "wanted"), [("t3", 3), (None, 39)])
def test_a_reward_model_gets_the_pad_token_that_it_was_trained_with(tmp_path, out, pad, wanted):
    base = model_folder(tmp_path / "base", pad_token_id=None)
    write_tokenizer(base, 40)
    edit_json(base / "tokenizer_config.json", pad_token=pad)
    tensors = {name: value for name, value in expected(LLAMA).items() if "lm_head" not in name}
    save = model_folder(tmp_path / "checkpoint-2", tensors | {"score.weight": noise(1, 16)})
    (save / "config.json").unlink()
    (save / "trainer_state.json").write_text("{}")
    convert(save, out, hf_config=base)
    assert read_json(out / "config.json")["pad_token_id"] == wanted
