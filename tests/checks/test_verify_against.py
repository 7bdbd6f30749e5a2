"""`verify --against` compares two models, and `--logits` runs them."""

import json
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.corpus import CORPUS, case_args, edit_json, expected, read_json
from support.folders import model_folder
from unshard.converters.checks.logits import TEXT
from unshard.registry import verify

CASE = "fsdp-v1-llama"


@pytest.fixture
def compare(cli, tmp_path):
    def run(model, reference, *flags, status):
        for name, tensors in ("model", model), ("reference", reference):
            (tmp_path / name).mkdir(exist_ok=True)
            save_file(tensors, tmp_path / name / "model.safetensors")
        args = "verify", tmp_path / "model", "--against", tmp_path / "reference", *flags
        shown = cli(*args, status=status).out
        return json.loads(shown, parse_constant=pytest.fail) if "--json" in flags else shown

    return run


def test_equal_values_pass_in_any_dtype_and_shape(compare):
    narrow = np.random.default_rng(0).normal(size=(5, 7)).astype(ml_dtypes.bfloat16)
    rest = {"scalar": np.array(3), "empty": np.ones((0, 4), "f4"), "mask": np.array([True, False])}
    shown = compare({"w": narrow, **rest}, {"w": narrow.astype("f4"), **rest}, status=0)
    assert shown == "Compared 4 tensors: none differ.\nVerified.\n"


def test_keys_and_shapes_are_compared(compare):
    ones = np.ones((2, 3), "f4")
    found = compare(
        {"a": ones, "w": ones}, {"b": ones, "w": ones.reshape(3, 2)}, "--json", status=1
    )
    assert found["ok"] is False
    assert (found["tensors"]["missing"], found["tensors"]["extra"]) == (["b"], ["a"])
    assert found["tensors"]["mismatched"] == ["w is float32 [2, 3], not float32 [3, 2]"]


@pytest.mark.parametrize(
    ("flags", "differing"),
    [((), 2), (("--atol", 0.25), 1), (("--rtol", 0.01), 1), (("--atol", 0.25, "--rtol", 0.01), 0)],
)
def test_tolerances_are_absolute_and_relative(compare, flags, differing):
    model, reference = ({"w": np.array(v, "f4")} for v in ([1.25, 1004, 7], [1, 1000, 7]))
    found = compare(model, reference, *flags, "--json", status=min(differing, 1))
    change = found["tensors"]["findings"][0].pop("relative_change")
    assert change == pytest.approx(np.hypot(0.25, 4) / np.linalg.norm([1, 1000, 7]))
    assert found["tensors"]["findings"] == [
        {"name": "w", "elements": 3, "differing": differing, "max_abs_diff": 4, "nan": 0, "inf": 0}
    ]


def test_the_table_has_the_worst_tensors_first(compare):
    model = {f"t{gap}": np.array([0, gap], "f4") for gap in range(14)}
    lines = compare(model, dict.fromkeys(model, model["t0"]), status=1).splitlines()
    assert lines[0] == "Compared 14 tensors: 13 differ."
    rows = [[f"t{gap}", "1", "of", "2", str(gap)] for gap in range(13, 0, -1)]
    assert [line.split() for line in lines[2:-1]] == rows


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_nan_and_inf_are_reported_on_either_side_and_on_both(compare, dtype):
    bad, good = ({"w": np.array(v, dtype)} for v in ([np.nan, np.inf, -np.inf, 1], [0, 0, 0, 1]))
    for model, reference, differing in (bad, good, 3), (good, bad, 3), (bad, bad, 0):
        (found,) = compare(model, reference, "--json", "--atol", 9, status=1)["tensors"]["findings"]
        assert (found["nan"], found["inf"], found["differing"]) == (1, 2, differing)
    assert "1 tensors hold NaN or inf" in compare(bad, bad, status=1)


@pytest.mark.slow
def test_a_large_tensor_is_compared_in_little_memory(compare):
    reference = {"w": np.zeros((4096, 4096), "f4")}
    model = {"w": reference["w"].copy()}
    model["w"][::512, -1] = 1
    compare(model, reference, status=1)
    tracemalloc.start()
    try:
        found = compare(model, reference, "--json", "--workers", 1, status=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found["tensors"]["findings"][0]["differing"] == 8
    assert peak < model["w"].nbytes / 3


def test_verify_needs_something_to_go_by(cli, tmp_path):
    assert "--source, --against or --logits" in cli("verify", tmp_path, status=2).err
    assert "no checkpoint" in cli("verify", tmp_path, "--logits", status=2).err


def test_logits_need_a_whole_model(cli, out):
    cli("convert", CORPUS / "fsdp-lora" / "ckpt", out, "--lora", "adapter")
    assert "is an adapter" in cli("verify", out, "--logits", status=2).err


def logits(cli, model, *flags, status=0):
    return json.loads(cli("verify", model, "--logits", *flags, "--json", status=status).out)[
        "logits"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "megatron-dist-deepseekv3-ep2",
        "megatron-dist-qwen2-critic",
        "megatron-dist-qwen3moe-ep2-tp2",
        "megatron-ranks-mixtral-tp2-ep2",
    ],
)
def test_experts_and_critics_run_alone_and_beside_their_own_values_in_fp32(cli, tmp_path, case):
    for dtype in "keep", "float32":
        cli("convert", CORPUS / case / "ckpt", tmp_path / dtype, *case_args(case), "--dtype", dtype)
    alone = logits(cli, tmp_path / "keep")
    assert (alone["loss"] is None) == ("critic" in case)
    assert logits(cli, tmp_path / "keep", "--against", tmp_path / "float32")["max_abs_diff"] == 0


@pytest.mark.slow
def test_the_loss_is_the_one_that_transformers_computes(cli, out):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    cli("convert", CORPUS / CASE / "ckpt", out)
    assert "was not judged" in cli("verify", out, "--logits").out
    vocab = {"?": 0, "the": 1, "and": 2, "their": 3, "had": 4}
    tokenizer = Tokenizer(models.WordLevel(vocab, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(out)
    config = read_json(out / "config.json")
    words = TEXT.split()[: config["max_position_embeddings"]]
    ids = torch.tensor([[vocab.get(word, 0) for word in words]])
    loss = AutoModelForCausalLM.from_pretrained(out)(ids, labels=ids).loss.item()
    found = logits(cli, out, "--allow-mismatch")
    assert found["tokenized"] and found["loss"] == pytest.approx(loss, rel=1e-4)
    assert found["chance_loss"] == pytest.approx(np.log(config["vocab_size"]))


@pytest.mark.slow
def test_logits_catch_what_equal_tensors_hide(cli, tmp_path, out):
    cli("convert", CORPUS / CASE / "ckpt", out)
    reference = shutil.copytree(out, tmp_path / "reference")
    edit_json(out / "config.json", rms_norm_eps=0.5)
    cli("verify", out, "--against", reference)
    found = logits(cli, out, "--against", reference, status=1)
    assert "logits differ" in found["problems"][0]
    logits(cli, out, "--against", reference, "--logits-atol", found["max_abs_diff"])


@pytest.mark.slow
def test_missing_and_unexpected_keys_fail(cli, out):
    cli("convert", CORPUS / CASE / "ckpt", out)
    tensors = load_file(out / "model.safetensors")
    tensors["model.spare.weight"] = tensors.pop("model.norm.weight")
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    missing, unexpected = logits(cli, out, status=1)["problems"]
    assert "missing" in missing and "model.norm.weight" in missing
    assert "unexpected" in unexpected and "model.spare.weight" in unexpected


@pytest.mark.slow
def test_logits_never_run_remote_code(cli, tmp_path, out):
    cli("convert", CORPUS / CASE / "ckpt", out)
    (out / "modeling_x.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoModelForCausalLM": "modeling_x.X", "AutoConfig": "modeling_x.C"}
    edit_json(out / "config.json", architectures=["X"], model_type="x", auto_map=auto_map)
    assert "runs no remote code" in cli("verify", out, "--logits", status=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("flipped", [False, True])
def test_it_gives_each_tensors_relative_change_with_a_checkpoint_on_either_side(
    cli, tmp_path, flipped
):
    before, factors = expected(CASE), {"model.norm.weight": 1.25, "lm_head.weight": 0.5}
    after = {name: tensor * np.float32(factors.get(name, 1)) for name, tensor in before.items()}
    sides = model_folder(tmp_path / "trained", after), CORPUS / CASE / "ckpt"
    model, reference = sides[::-1] if flipped else sides
    found = verify(model, against=reference).tensors.findings
    wanted = {name: abs(by - 1) / (by if flipped else 1) for name, by in factors.items()}
    assert {f.name: f.relative_change for f in found} == pytest.approx(wanted, rel=1e-5)
    shown = cli("verify", model, "--against", reference, status=1).out
    assert "Relative change" in shown and f"{wanted['model.norm.weight']:.3g}" in shown
