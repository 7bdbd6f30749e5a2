"""`verify --source` passes what `convert` wrote, and nothing that differs from it."""

import json
import random
import shutil

import pytest
from safetensors.numpy import save_file

from support.corpus import (
    CASES,
    CORPUS,
    case_args,
    copy_case,
    edit_json,
    folder_of,
    load_tensors,
    read_json,
)
from support.faults import flip, tensor_spans
from support.folders import model_folder, write_tokenizer

CASE = "megatron-dist-qwen2-tied-tp2-pp2"
SOURCE = CORPUS / CASE / "ckpt"
GIVEN = "megatron-dist-llama-padded-run"


def source_args(case):
    """The record stands in for every flag but the base's path."""
    flags = case_args(case)
    return "--source", CORPUS / case / "ckpt", *(flags[:2] if "--base" in flags else ())


def choices(case):
    yield "--max-shard-size", "8kB"
    yield "--dtype", random.Random(case).choice(["bfloat16", "float16", "float32"])
    if "critic" in case:
        yield "--head", "sequence", "--allow-lossy"


def assert_passes_until_flipped(cli, out, *args):
    assert cli("verify", out, *args).out.endswith("Verified.\n")
    chance = random.Random(str(args[1])[-30:])
    file = chance.choice(sorted(out.rglob("*.safetensors")))
    name, span = chance.choice(list(tensor_spans(file).items()))
    flip(file, chance.choice(span), 1 << chance.randrange(8))
    (found,) = json.loads(cli("verify", out, *args, "--json", status=1).out)["tensors"]["findings"]
    assert found["name"].endswith(name) and found["differing"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_case_passes_under_each_option_until_a_bit_is_flipped(cli, out, case):
    for flags in choices(case):
        cli("convert", CORPUS / case / "ckpt", out, *case_args(case), *flags, "--overwrite")
        assert_passes_until_flipped(cli, out, *source_args(case))


@pytest.mark.parametrize("case", [case for case in CASES if "lora" in case])
def test_adapters_pass_alone_and_beside_their_base(cli, out, case):
    ckpt = CORPUS / case / "ckpt"
    cli("convert", ckpt, out, *case_args(case), "--lora", "adapter")
    assert_passes_until_flipped(cli, out, *source_args(case))
    backend = "fsdp" if "fsdp" in case else "megatron"
    flags = *case_args(case), "--lora", "beside", "--overwrite"
    cli("merge", "--backend", backend, "--local_dir", ckpt, "--target_dir", out, *flags)
    edit_json(out / "lora_adapter" / "adapter_config.json", lora_alpha=7)
    assert "lora_alpha = 7" in cli("verify", out, *source_args(case), status=1).out
    edit_json(out / "lora_adapter" / "adapter_config.json", lora_alpha=6)
    assert_passes_until_flipped(cli, out, *source_args(case))


def test_a_derived_config_passes(cli, out):
    ckpt = CORPUS / "megatron-ranks-llama-uneven-pp3" / "ckpt"
    cli("convert", ckpt, out, "--arch", "llama")
    assert_passes_until_flipped(cli, out, "--source", ckpt)


def test_a_spec_file_passes(cli, tmp_path, out):
    ckpt, spec = copy_case(CASE, tmp_path) / "ckpt", tmp_path / "spec.json"
    spec.write_text(json.dumps({"extends": "qwen2", "name": "mine", "classes": "Mine"}))
    edit_json(ckpt / "huggingface" / "config.json", model_type="mine", architectures=None)
    cli("convert", ckpt, out, "--spec", spec)
    assert_passes_until_flipped(cli, out, "--source", ckpt, "--spec", spec)


def test_the_recorded_architecture_serves_a_config_that_names_none(cli, tmp_path, out):
    ckpt = copy_case(CASE, tmp_path) / "ckpt"
    edit_json(ckpt / "huggingface" / "config.json", drop=["model_type", "architectures"])
    cli("convert", ckpt, out, "--arch", "qwen2")
    assert_passes_until_flipped(cli, out, "--source", ckpt)


def test_another_tools_output_passes(cli, out):
    out.mkdir()
    save_file(load_tensors(CORPUS / CASE / "expected"), out / "model.safetensors")
    config = read_json(shutil.copy(SOURCE / "huggingface" / "config.json", out))
    edit_json(out / "config.json", drop=["rms_norm_eps"], hidden_act="gelu")
    assert "hidden_act = 'gelu'" in cli("verify", out, "--source", SOURCE, status=1).out
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    edit_json(out / "config.json", **config | {"head_dim": head_dim})
    assert_passes_until_flipped(cli, out, "--source", SOURCE)


@pytest.mark.slow
def test_a_flip_in_the_header_or_at_either_end_of_a_tensor_fails(cli, out):
    source = CORPUS / "fsdp-world1" / "ckpt"
    cli("convert", source, out)
    file = out / "model.safetensors"
    spans = list(tensor_spans(file).values())
    header = [*range(48), *range(48, spans[0].start, 97)]
    for at in (*header, *(end for span in spans[::4] for end in (span[0], span[-1]))):
        flip(file, at)
        statuses = (1, 2) if at < spans[0].start else (1,)
        assert cli("verify", out, "--source", source, status=None).status in statuses, at
        flip(file, at)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"rms_norm_eps": 0.5}, "rms_norm_eps = 0.5"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"drop": ["tie_word_embeddings"]}, "tie_word_embeddings"),
        ({"drop": ["num_attention_heads"]}, "num_attention_heads"),
        ({"drop": ["rope_parameters"], "rope_theta": 5.0}, "rope_theta = 5.0"),
        ({"drop": ["rope_parameters"], "rope_scaling": {"type": "linear"}}, "rope_scaling"),
    ],
)
def test_the_right_bytes_under_a_wrong_config_fail(cli, out, changes, word):
    cli("convert", SOURCE, out)
    edit_json(out / "config.json", **changes)
    assert word in cli("verify", out, "--source", SOURCE, status=1).out


def test_an_edit_to_a_config_that_the_checkpoint_lacks_is_noticed(cli, out):
    cli("convert", CORPUS / GIVEN / "ckpt", out, *case_args(GIVEN))
    edit_json(out / "config.json", eos_token_id=7)
    cli("verify", out, *source_args(GIVEN))
    edit_json(out / "config.json", max_position_embeddings=7)
    assert "has been edited" in cli("verify", out, *source_args(GIVEN), status=1).out
    shown = cli("verify", out, *source_args(GIVEN), *case_args(GIVEN), status=1).out
    assert "max_position_embeddings = 7" in shown
    cli("verify", out, *source_args(GIVEN), "--hf-config", out)


def test_missing_extra_and_recast_tensors_are_named(cli, out):
    cli("convert", SOURCE, out)
    tensors = load_tensors(out)
    tensors["spare"] = tensors.pop("model.norm.weight")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].astype("f8")
    save_file(tensors, out / "model.safetensors")
    found = json.loads(cli("verify", out, "--source", SOURCE, "--json", status=1).out)["tensors"]
    assert (found["missing"], found["extra"]) == (["model.norm.weight"], ["spare"])
    assert found["mismatched"][0].startswith("model.embed_tokens.weight is float64")


def test_a_stale_shard_beside_the_model_fails(cli, out):
    cli("convert", SOURCE, out)
    stale = shutil.copy(out / "model.safetensors", out / "model-00001-of-00002.safetensors")
    assert stale.name in cli("verify", out, "--source", SOURCE, status=1).out


def test_a_checkpoint_that_was_damaged_after_the_conversion_fails_its_checksum(cli, tmp_path, out):
    ckpt = copy_case(CASE, tmp_path) / "ckpt"
    listed = json.loads(cli("inspect", ckpt, "--pieces", "model.norm.weight", "--json").out)
    (piece,) = listed["pieces"]["model.norm.weight"]
    cli("convert", ckpt, out)
    flip(piece["file"], piece["byte"])
    found = json.loads(cli("verify", out, "--source", ckpt, "--json", status=1).out)
    assert piece["file"] in found["problems"][0] and "checksum" in found["problems"][0]


def test_a_model_is_not_its_own_source(cli, tmp_path):
    ckpt = copy_case(CASE, tmp_path) / "ckpt"
    cli("convert", ckpt, ckpt / "huggingface")
    shutil.rmtree(ckpt / "dist_ckpt")
    assert read_json(ckpt / "huggingface" / "unshard.json")["source_format"] == "torch_dist"
    assert "itself" in cli("verify", ckpt / "huggingface", "--source", ckpt, status=2).err


def test_another_tools_config_may_give_a_field_under_its_other_name(cli):
    case = folder_of("text-gptoss-tp2-ep2")
    assert "num_experts" not in read_json(case / "expected" / "config.json")
    cli("verify", case / "expected", "--source", case / "ckpt", *case_args(case.name))


@pytest.mark.parametrize("fault", ["lacks the run's tokenizer.json", "is not the run's"])
def test_a_vocabulary_that_is_gone_or_is_another_fails(cli, tmp_path, out, fault):
    source = model_folder(tmp_path / "in")
    write_tokenizer(source, 30)
    cli("convert", source, out)
    cli("verify", out, "--source", source)
    if "lacks" in fault:
        (out / "tokenizer.json").unlink()
    else:
        (out / "tokenizer.json").write_text(
            (out / "tokenizer.json").read_text().replace("t7", "u7")
        )
    assert fault in cli("verify", out, "--source", source, status=1).out
