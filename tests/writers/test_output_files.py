"""The files of an output: shards, index, side files and the record."""

import json
import re
from importlib.metadata import version

import pytest
from safetensors.numpy import load_file

from support.corpus import (
    CORPUS,
    assert_converted,
    copy_case,
    edit_json,
    expected,
    read_json,
    snapshot,
)
from unshard.arch import UnshardError
from unshard.converters.writers.output_files import parse_size

CASE = "fsdp-v1-llama"
SOURCE = CORPUS / CASE / "ckpt"


@pytest.mark.parametrize("most", [1, 3000, 8192, 20_000])
def test_files_keep_to_the_shard_size_and_the_index_is_true(cli, out, most):
    cli("convert", SOURCE, out, "--max-shard-size", most)
    files, held = sorted(out.glob("*.safetensors")), {}
    for number, file in enumerate(files, 1):
        assert file.name == f"model-{number:05}-of-{len(files):05}.safetensors"
        tensors = load_file(file)
        assert len(tensors) == 1 or 0 < file.stat().st_size <= most
        held |= dict.fromkeys(tensors, file.name)
    total = sum(tensor.nbytes for tensor in expected(CASE).values())
    index = read_json(out / "model.safetensors.index.json")
    assert index == {"metadata": {"total_size": total}, "weight_map": held}
    assert_converted(out, CASE)


def test_a_small_model_is_one_file_with_no_index(cli, out):
    cli("convert", SOURCE, out)
    files = ["config.json", "generation_config.json", "model.safetensors", "unshard.json"]
    assert list(snapshot(out)) == files


def test_sizes_are_decimal_or_binary():
    sizes = "2GB", "500MiB", "1.5 kb", "12", 12, "1T"
    assert list(map(parse_size, sizes)) == [2 * 10**9, 500 << 20, 1500, 12, 12, 10**12]


@pytest.mark.parametrize("size", ["0", "-1", "big", "", "1e9", "9" * 400], ids=lambda s: s[:5])
def test_anything_else_is_no_size(size):
    with pytest.raises(UnshardError, match="is not a size"):
        parse_size(size)


def test_side_files_are_copied_byte_for_byte_and_stale_weights_are_not(cli, tmp_path, out):
    own = copy_case(CASE, tmp_path) / "ckpt" / "huggingface"
    (own / "additional_chat_templates").mkdir()
    wanted = (
        *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
        *("special_tokens_map.json", "added_tokens.json", "x.tiktoken", "generation_config.json"),
        *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tools.jinja"),
        "preprocessor_config.json",
    )
    files = {name: b'\xef\xbb\xbf{"name":\r\n"%b"}' % name.encode() for name in wanted}
    edit_json(own / "config.json", auto_map={"AutoModel": "modeling_x.X"})
    files["modeling_x.py"] = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    stale = "model-00001-of-00009.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
    for name, data in (files | dict.fromkeys([*stale, "optimizer.pt"], b"stale")).items():
        (own / name).write_bytes(data)
    (own / "vocab.json").rename(own.parent / "blob")
    (own / "vocab.json").symlink_to(own.parent / "blob")
    assert "no tokenizer" not in cli("convert", own.parent, out).out
    written = snapshot(out)
    for name in "config.json", "model.safetensors", "unshard.json":
        del written[name]
    assert written == files
    assert not (out / "vocab.json").is_symlink()
    assert not (tmp_path / "ran").exists()


def test_the_summary_says_what_was_read_and_written_and_that_there_is_no_tokenizer(cli, out):
    result = cli("convert", SOURCE, out, "--dtype", "float16")
    read, wrote, note = result.out.splitlines()
    assert read == f"Read   {SOURCE} (fsdp)"
    tensors = expected(CASE)
    size = 2 * sum(tensor.size for tensor in tensors.values()) / 1000
    assert wrote.startswith(
        f"Wrote  {out}: LlamaForCausalLM, {len(tensors)} tensors, float16, {size:.3g} kB in "
    )
    assert "no tokenizer" in note
    assert result.err == ""


def test_the_record_says_how_the_output_was_made(cli, out):
    case = CORPUS / "megatron-dist-llama-padded-run"
    cli("convert", case / "ckpt", out, "--hf-config", case / "hf", "--dtype", "float32")
    record = read_json(out / "unshard.json")
    assert re.fullmatch("[0-9a-f]{64}", record.pop("config_sha256"))
    assert record == {
        "format_version": 3,
        "unshard": version("unshard"),
        "architecture": "llama",
        "source_format": "torch_dist",
        "iteration": 10,
        "side_files": ["generation_config.json"],
        "options": {
            "allow_lossy": False,
            "allow_mismatch": False,
            "config": "given",
            "dtype": "float32",
            "producer": None,
            "quantize": "keep",
            "head": "lm",
            "lora": None,
            "lora_alpha": None,
            "lora_experts": None,
            "qlora": None,
            "max_shard_size": 2_000_000_000,
        },
    }


@pytest.mark.parametrize("lora", ["merge", "adapter"])
def test_no_file_names_a_private_path_so_equal_runs_give_equal_folders(cli, tmp_path, lora):
    outputs = []
    for home in tmp_path / "secret-one", tmp_path / "secret-two":
        case = copy_case("megatron-lora-dist-tp2", home)
        config = case / "base" / "config.json"
        config.write_text(json.dumps(read_json(config) | {"_name_or_path": str(home)}))
        flags = "--base", case / "base", "--hf-config", case / "base", "--lora-alpha", 6
        cli("convert", case / "ckpt", home / "out", *flags, "--lora", lora)
        outputs.append(snapshot(home / "out"))
    assert outputs[0] == outputs[1]
    assert not any(b"secret-" in data or bytes(tmp_path) in data for data in outputs[0].values())


def test_a_processors_other_tokenizers_go_with_it(cli, tmp_path, out):
    ckpt = copy_case("fsdp-v1-llama", tmp_path) / "ckpt"
    names = "qformer_tokenizer/vocab.txt", "audio_tokenizer_config.json"
    for name in names:
        (ckpt / "huggingface" / name).parent.mkdir(exist_ok=True)
        (ckpt / "huggingface" / name).write_text("{}")
    for flags in [], ["--overwrite"]:
        cli("convert", ckpt, out, *flags)
        assert all((out / name).is_file() for name in names)
