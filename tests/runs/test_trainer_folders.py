"""The folder that a user names leads to the model that the run ended with."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import edit_json, expected, load_tensors, read_json
from support.folders import LLAMA, Q_PROJ, adapter_folder, model_folder, noise, write_tokenizer
from unshard.registry import convert, inspect, verify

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


@pytest.fixture
def finished(run):
    save_at(run / "checkpoint-5", 5, max_steps=5)
    return run


def sources(message):
    return [os.path.basename(command[1]) for command in offered(message) if "--all" not in command]


def test_a_final_model_may_have_a_folder_of_its_own(finished, out):
    save_at(finished / "final", 7)
    convert(finished, out)
    assert step_of(out) == 7


def test_any_other_model_in_the_run_is_a_choice_unless_unshard_wrote_it(refused, finished):
    convert(finished / "checkpoint-2", finished / "final")
    (finished / "last").symlink_to("checkpoint-5")
    assert convert(finished, finished.with_name("first")).source.name == "checkpoint-5"
    save_at(finished / "best", 7)
    assert sources(refused(finished)) == ["checkpoint-5", "best"]


@pytest.mark.slow
@pytest.mark.parametrize(("loads_best", "wanted"), [(True, 2), (False, 5)])
def test_a_run_may_end_on_its_best_save(refused, finished, out, loads_best, wanted):
    import torch
    import transformers

    last = finished / "checkpoint-5"
    edit_json(last / "trainer_state.json", best_model_checkpoint="/elsewhere/checkpoint-2")
    assert sources(refused(finished)) == ["checkpoint-2", "checkpoint-5"]
    arguments = transformers.TrainingArguments(
        finished, load_best_model_at_end=loads_best, eval_strategy="steps", use_cpu=True
    )
    torch.save(arguments, last / "training_args.bin")
    convert(finished, out)
    assert step_of(out) == wanted


@pytest.mark.parametrize(("age", "first_loss"), [(86400, 3.5), (60, 2.5)])
def test_a_longer_run_that_used_the_folder_before_is_only_a_choice(refused, run, age, first_loss):
    save_at(run / "checkpoint-4", 4, max_steps=4, log_history=[{"loss": 3.5}])
    save_at(run / "checkpoint-6", 6, max_steps=6, log_history=[{"loss": first_loss}, {"loss": 1}])
    for step, time in (2, 0), (6, 10), (4, 10 + age):
        os.utime(run / f"checkpoint-{step}/trainer_state.json", (time, time))
    assert sources(refused(run, words="another run")) == ["checkpoint-4", "checkpoint-6"]


def test_a_run_may_have_been_copied_in_any_order(run, out):
    save_at(run / "checkpoint-4", 4, max_steps=4, log_history=[{"loss": 3.5}])
    save_at(run / "checkpoint-6", 6, max_steps=6, log_history=[{"loss": 3.5}, {"loss": 1}])
    for step, time in (2, 0), (6, 10), (4, 70):
        os.utime(run / f"checkpoint-{step}/trainer_state.json", (time, time))
    convert(run, out)
    assert step_of(out) == 6


def test_each_of_several_adapters_is_a_choice(cli, refused, tmp_path, out):
    base, save = model_folder(tmp_path / "base"), tmp_path / "checkpoint-2"
    update = adapter_folder(save)
    adapter_folder(save / "dpo", lora_alpha=12)
    adapter_folder(save / "saved_apart")
    (save / "saved_apart/README.md").touch()
    commands = offered(refused(save, "--base", base, "--overwrite", words="several adapters"))
    for command, scale in zip(commands, (1, 3), strict=True):
        cli(*command)
        wanted = expected(LLAMA)[Q] + scale * update
        np.testing.assert_allclose(load_tensors(out)[Q], wanted, atol=1e-5)


def test_the_reward_model_of_a_ppo_run_is_no_choice(tmp_path, out):
    save = tmp_path / "checkpoint-2"
    adapter_folder(save)
    adapter_folder(save / "reward", lora_alpha=12)
    save_file(HEAD, save / "value_head.safetensors")
    assert convert(save, out, base=model_folder(tmp_path / "base")).source == save


@pytest.mark.parametrize(("card", "wanted"), [("library_name: peft", "<own>"), ("Mine", "<eos>")])
def test_the_tokenizer_above_an_adapter_counts_if_peft_wrote_there(tmp_path, out, card, wanted):
    write_tokenizer(base := model_folder(tmp_path / "base"), 40)
    adapter_folder(tmp_path / "models/dpo")
    write_tokenizer(tmp_path / "models", 40, eos="<own>")
    (tmp_path / "models/README.md").write_text(card)
    convert(tmp_path / "models/dpo", out, base=base)
    assert read_json(out / "tokenizer_config.json")["eos_token"] == wanted


@pytest.mark.parametrize(("given", "is_noted"), [("base", False), ("instruct", True)])
def test_another_base_than_the_runs_gets_a_note(tmp_path, out, given, is_noted):
    adapter_folder(tmp_path / "run", base_model_name_or_path="team/Base")
    notes = convert(tmp_path / "run", out, base=model_folder(tmp_path / given)).notes
    assert any("names 'team/Base'" in note for note in notes) == is_noted


def test_a_relative_base_is_the_one_folder_of_that_name_with_a_model(refused, tmp_path):
    adapter_folder(run := tmp_path / "project/run", base_model_name_or_path="start")
    model_folder(tmp_path / "project/start")
    (tmp_path / "start/notes").mkdir(parents=True)
    convert(run, tmp_path / "first")
    model_folder(tmp_path / "start")
    refused(run, words="may be any of")


def rope(kind, factor):
    scaling = {"rope_type": kind, "factor": factor, "rope_theta": 1e4}
    return {"rope_parameters": scaling, "rope_scaling": None, "rope_theta": 1e4}


@pytest.mark.parametrize("given", [{}, rope("yarn", 2.0), rope("linear", 4.0)])
def test_a_given_config_may_not_lose_the_runs_rope_scaling(refused, tmp_path, given):
    save = model_folder(tmp_path / "run", **rope("yarn", 4.0))
    refused(save, "--hf-config", model_folder(tmp_path / "base", **given), words="RoPE scaling")


@pytest.mark.parametrize("own", [{}, rope("yarn", 2.0), rope("yarn", 4.0)])
def test_a_given_config_may_add_yarn(tmp_path, out, own):
    longer = model_folder(tmp_path / "longer", **rope("yarn", 4.0))
    convert(model_folder(tmp_path / "run", **own), out, hf_config=longer)
    assert read_json(out / "config.json")["rope_parameters"]["factor"] == 4


def test_a_copy_of_the_bases_config_does_not_hide_an_adapters_pad_token(tmp_path, out):
    tensors = {name: value for name, value in expected(LLAMA).items() if "lm_head" not in name}
    config = {"pad_token_id": None, "architectures": ["LlamaForSequenceClassification"]}
    config["id2label"] = {"0": "reward"}
    base = model_folder(tmp_path / "base", tensors | {"score.weight": noise(1, 16)}, **config)
    adapter_folder(save := tmp_path / "run")
    shutil.copy(base / "config.json", save)
    write_tokenizer(save, 40)
    edit_json(save / "tokenizer_config.json", pad_token="t17")
    convert(save, out, base=base)
    assert read_json(out / "config.json")["pad_token_id"] == 17
    edit_json(out / "config.json", pad_token_id=None)
    assert "pad_token_id" in str(verify(out, source=save, base=base).problems)


@pytest.mark.parametrize(
    ("flag", "placeholder"), [("--base", "BASE"), ("--hf-config", "CONFIG")], ids=["lora", "whole"]
)
def test_inspect_gives_the_command_with_a_placeholder(cli, tmp_path, out, flag, placeholder):
    save, base = tmp_path / "run", model_folder(tmp_path / "base")
    (adapter_folder if flag == "--base" else model_folder)(save)
    (save / "config.json").unlink(missing_ok=True)
    facts = inspect(save)
    assert facts["command"] is None
    words = shlex.split(facts["command_to_fill_in"])[1:]
    cli(*({"DST": out, placeholder: base}.get(word, word) for word in words))
