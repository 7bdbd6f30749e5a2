"""`unshard merge` and `unshard test`, called as verl's scripts call its model merger."""

import shutil

import ml_dtypes
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    CORPUS,
    assert_same,
    case_args,
    copy_case,
    expected,
    load_tensors,
    read_json,
    snapshot,
)

TIED, UNTIED, CRITIC = "fsdp-v2-qwen2-tied", "fsdp-v1-llama", "megatron-dist-qwen2-critic"
BESIDE = "--lora", "beside"


def in_bf16(tensors):
    return {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}


def source(case):
    backend = "fsdp" if str(case).rpartition("/")[2].startswith("fsdp") else "megatron"
    return "--backend", backend, "--local_dir", CORPUS / case / "ckpt"


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        (UNTIED, ["--trust-remote-code", "--use_cpu_initialization"]),
        (TIED, ["--tie-word-embedding"]),
        ("fsdp-critic", ["--is-value-model"]),
        ("megatron-dist-qwen2-tied-tp2-pp2", ["--tie-word-embedding"]),
        (CRITIC, ["--is-value-model", "--tie-word-embedding"]),
        ("fsdp-dcp", ["--hf_model_path", CORPUS / "fsdp-dcp/expected"]),
    ],
)
def test_merge_writes_bf16_and_test_accepts_it(cli, out, case, flags):
    cli("merge", *source(case), *flags, "--target_dir", out)
    assert_same(load_tensors(out), in_bf16(expected(case)))
    assert read_json(out / "config.json")["dtype"] == "bfloat16"
    for reference in out, CORPUS / case / "expected":
        cli("test", *source(case), *flags, "--test_hf_dir", reference)


def test_the_default_target_is_tmp(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cli("merge", *source(TIED))
    assert_same(load_tensors(tmp_path / "tmp"), in_bf16(expected(TIED)))


@pytest.mark.parametrize("case", [TIED, "fsdp-lora", CRITIC])
def test_the_actors_own_huggingface_folder_can_be_the_target_twice(cli, tmp_path, out, case):
    copy = copy_case(case, tmp_path)
    (target,) = (copy / "ckpt").rglob("huggingface")
    (target / "tokenizer.json").write_text("{}")
    before = snapshot(copy)
    cli("merge", *source(copy), "--target_dir", out)
    for flags in [], ["--overwrite"]:
        cli("merge", *source(copy), "--target_dir", target, *flags)
        assert "--overwrite" in cli("merge", *source(copy), "--target_dir", target, status=2).err
        assert_same(load_tensors(target), load_tensors(out))
        cli("test", *source(copy), "--test_hf_dir", target)
    assert set(before.values()) <= set(snapshot(copy).values())


def test_someone_elses_model_is_not_replaced(cli, out):
    shutil.copytree(CORPUS / UNTIED / "expected", out)
    assert "--overwrite" in cli("merge", *source(TIED), "--target_dir", out, status=2).err
    assert snapshot(out) == snapshot(CORPUS / UNTIED / "expected")


def test_a_model_that_unshard_wrote_is_replaced_only_when_told(cli, out):
    cli("merge", *source(UNTIED), "--target_dir", out)
    before = snapshot(out)
    assert "--overwrite" in cli("merge", *source(TIED), "--target_dir", out, status=2).err
    assert snapshot(out) == before
    cli("merge", *source(TIED), "--target_dir", out, "--overwrite")
    assert_same(load_tensors(out), in_bf16(expected(TIED)))


@pytest.mark.parametrize("case", ["fsdp-lora", "megatron-lora-ranks-tp2-pp2"])
def test_a_lora_run_gives_the_trained_model_and_no_adapter(cli, out, case):
    cli("merge", *source(case), *case_args(case), "--target_dir", out)
    trained = {name: tensor.astype("float32") for name, tensor in load_tensors(out).items()}
    assert trained.keys() == expected(case).keys()
    for name, tensor in expected(case).items():
        assert trained[name] == pytest.approx(tensor, rel=2**-7, abs=1e-6)
    assert not [name for name in snapshot(out) if "adapter" in name]
    cli("test", *source(case), *case_args(case), "--test_hf_dir", out)


def test_verls_form_is_the_base_and_its_adapter(cli, out):
    said = cli("merge", *source("fsdp-lora"), *BESIDE, "--target_dir", out).out
    assert "`unshard convert` folds it in" in said
    config = read_json(out / "lora_adapter/adapter_config.json")
    assert (config["r"], config["lora_alpha"]) == (4, 6)
    factors = load_tensors(CORPUS / "fsdp-lora/expected_adapter")
    assert_same(load_tensors(out / "lora_adapter"), in_bf16(factors))
    module = "model.layers.1.mlp.up_proj"
    a, b = (factors[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
    base = expected("fsdp-lora")[f"{module}.weight"] - 6 / 4 * b @ a
    written = load_tensors(out)[f"{module}.weight"].astype("float32")
    assert written == pytest.approx(base, rel=2**-7, abs=1e-6)
    cli("test", *source("fsdp-lora"), "--test_hf_dir", out)
    shutil.rmtree(out / "lora_adapter")
    cli("test", *source("fsdp-lora"), "--test_hf_dir", out, status=1)
    assert "only the base" in cli("test", *source("fsdp-lora"), *BESIDE, "--test_hf_dir", out).out


def test_convert_folds_in_what_merge_left_apart(cli, tmp_path, out):
    cli("merge", *source("fsdp-lora"), *BESIDE, "--target_dir", tmp_path / "apart")
    cli("convert", tmp_path / "apart", out, "--dtype", "float32")
    assert_same(load_tensors(out), expected("fsdp-lora"), atol=0.01)
    assert not (out / "lora_adapter").exists()


def test_megatron_adapters_are_written_beside_the_base_that_is_given(cli, out):
    case = "megatron-lora-ranks-tp2-pp2"
    cli("merge", *source(case), *case_args(case), *BESIDE, "--target_dir", out)
    assert_same(load_tensors(out), in_bf16(load_tensors(CORPUS / case / "base")))
    assert read_json(out / "lora_adapter/adapter_config.json")["lora_alpha"] == 6


NORM = "model.norm.weight"
FLAWS = {
    "missing": lambda tensors: tensors.pop(NORM),
    "extra": lambda tensors: tensors.update({f"{NORM}2": tensors[NORM]}),
    "value": lambda tensors: tensors.update({NORM: tensors[NORM] * 2}),
    "shape": lambda tensors: tensors.update({NORM: tensors[NORM][1:]}),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_test_exits_1_on_any_difference(cli, out, flaw):
    tensors = expected(UNTIED)
    FLAWS[flaw](tensors)
    out.mkdir()
    save_file(tensors, out / "model.safetensors")
    assert NORM in cli("test", *source(UNTIED), "--test_hf_dir", out, status=1).out


def test_test_reads_sharded_references(cli, out):
    cli("convert", CORPUS / UNTIED / "ckpt", out, "--max-shard-size", "10KB")
    cli("test", *source(UNTIED), "--test_hf_dir", out)
    *_, last = sorted(out.glob("model-*.safetensors"))
    last.write_bytes(last.read_bytes()[:-2] + b"\x70\x42")
    cli("test", *source(UNTIED), "--test_hf_dir", out, status=1)


@pytest.mark.parametrize("case", [TIED, "megatron-dist-qwen2-tied-tp2-pp2"])
@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_a_reference_may_store_its_tied_head_if_it_is_equal(cli, out, case, factor, status):
    tensors = expected(case)
    out.mkdir()
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor}
    save_file(tensors | head, out / "model.safetensors")
    cli("test", *source(case), "--test_hf_dir", out, status=status)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        (UNTIED, ["--tie-word-embedding"]),
        (UNTIED, ["--is-value-model"]),
        (UNTIED, ["--backend", "megatron"]),
        (CRITIC, ["--backend", "fsdp"]),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_is_an_error(cli, out, case, flags):
    reference = "--test_hf_dir", CORPUS / case / "expected"
    assert flags[0] in cli("merge", *source(case), *flags, "--target_dir", out, status=2).err
    assert flags[0] in cli("test", *source(case), *flags, *reference, status=2).err
    assert not out.exists()
