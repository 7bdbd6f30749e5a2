"""QLoRA. bitsandbytes itself quantises and dequantises, on the CPU."""

import json

import pytest

from support.corpus import assert_same, case_args, expected, folder_of, load_tensors, read_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
DOUBLE = {"bnb_4bit_use_double_quant": True}
CONFIGS = {
    "nf4": NF4,
    "nf4-double": NF4 | DOUBLE,
    "fp4": {"load_in_4bit": True},
    "fp4-double": {"load_in_4bit": True} | DOUBLE,
    "int8": {"load_in_8bit": True},
}
# With these widths, blocks of 64 run across rows, and double quantisation has two groups.
SIZES = {"hidden_size": 48, "intermediate_size": 360}


@pytest.fixture(autouse=True)
def without_compiling():
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def quantised(hf, base):
    """Write a plain `base/`, and return it as transformers loads it for QLoRA."""
    import transformers

    def load(config, dtype="float32", family="llama", sizes=SIZES):
        import torch

        hf.tiny(family, **sizes).to(getattr(torch, dtype)).save_pretrained(base)
        kind = getattr(transformers, read_json(base / "config.json")["architectures"][0])
        config = transformers.BitsAndBytesConfig(**config)
        return kind.from_pretrained(base, quantization_config=config, dtype=dtype, device_map="cpu")

    return load


def dequantised(model):
    """Return the plain weights that a model computes with, with its adapters added in fp32."""
    import bitsandbytes as bnb
    from peft.utils.integrations import dequantize_bnb_weight

    dtype, weights = model.get_input_embeddings().weight.dtype, {}
    for name, parameter in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(parameter, bnb.nn.Params4bit | bnb.nn.Int8Params):
            parameter = dequantize_bnb_weight(parameter, getattr(layer, "state", None)).to(dtype)
        if ".base_layer.weight" in name:
            wrapper = model.get_submodule(name.removesuffix(".base_layer.weight"))
            parameter = (parameter.float() + wrapper.get_delta_weight("default")).to(dtype)
        if name.endswith("weight") and "Conv1D" in str(getattr(layer, "source_cls", "")):
            parameter = parameter.T
        if ".lora_" not in name:
            weights[name.removeprefix("base_model.model.").replace(".base_layer", "")] = parameter
    return weights


def assert_weights(judging, folder, wanted, atol=0.0):
    import torch

    torch.testing.assert_close(
        judging.load_file(folder / "model.safetensors"), wanted, rtol=0, atol=atol
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", [*CONFIGS, "stored as floats"])
def test_a_quantised_model_is_decoded_exactly(cli, judging, quantised, tmp_path, out, kind, dtype):
    model = quantised(CONFIGS.get(kind, NF4 | {"bnb_4bit_quant_storage": dtype}), dtype)
    model.save_pretrained(tmp_path / "saved")
    cli("convert", tmp_path / "saved", out, "--quantize", "none")
    assert_weights(judging, out, dequantised(model))
    assert "quantization_config" not in read_json(out / "config.json")


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_conv1d_is_transposed_back(cli, judging, quantised, tmp_path, out, kind):
    model = quantised(CONFIGS[kind], family="gpt2", sizes={})
    model.save_pretrained(tmp_path / "saved")
    cli("convert", tmp_path / "saved", out, "--quantize", "none")
    assert_weights(judging, out, dequantised(model))


def test_the_option_is_refused_for_a_class_whose_layers_are_not_known(hf, refused, adapter, base):
    model = hf.tiny("clip")
    model.save_pretrained(base)
    hf.adapted(model, target_modules=["q_proj"], task_type=None).save_pretrained(adapter)
    refused(adapter, "--base", base, "--qlora", "nf4", words="which layers of CLIPModel")


@pytest.mark.parametrize("kind", ["nf4-double", "int8"])
def test_every_save_of_a_qlora_run_gives_the_trained_weights(
    cli, hf, judging, refused, quantised, adapter, base, tmp_path, out, kind
):
    model = quantised(CONFIGS[kind])
    model.save_pretrained(tmp_path / "quantised")
    model = hf.adapted(model, target_modules=["q_proj", "down_proj"])
    model.save_pretrained(adapter)
    shards = hf.save_alone(model.state_dict(), tmp_path / "shards", model.config, lora_alpha=5)
    trained_only = judging.save_trained_only(model, tmp_path / "deepspeed")
    for source, *flags in (
        [adapter, "--base", tmp_path / "quantised"],
        [shards],
        [trained_only, "--base", tmp_path / "quantised"],
        [trained_only, "--base", base, "--qlora", kind],
    ):
        cli("convert", source, out, *flags, "--overwrite")
        assert_weights(judging, out, dequantised(model), atol=1e-6)
    cli("verify", out, "--source", trained_only, "--base", base)
    plain = cli("convert", trained_only, tmp_path / "plain", "--base", base)
    assert f"--qlora {kind}" in plain.out + plain.err
    cli("convert", trained_only, tmp_path / "alone", "--base", base, "--lora", "adapter")
    hf.assert_logits(
        hf.load_adapter(base, tmp_path / "alone"), hf.logits(hf.load(tmp_path / "plain"))
    )

    refused(trained_only, "--base", base, "--qlora", "fp4", "--overwrite", words=f"says {kind}")
    refused(shards, "--qlora", kind, "--overwrite", words="plain base")
    hf.scramble(hf.load(base), lambda *_: True, seed=5).save_pretrained(tmp_path / "other")
    refused(trained_only, "--base", tmp_path / "other", "--overwrite", words="not the model")


@pytest.mark.parametrize(
    ("kind", "dtype", "family"),
    [
        *((kind, "bfloat16", "llama") for kind in ("nf4", "fp4", "int8")),
        ("nf4", "float32", "gpt2"),
        ("nf4", "float32", "qwen2_moe"),
        ("nf4", "float32", "llava"),
        ("nf4", "float32", "t5"),
        ("nf4", "float32", "falcon"),
    ],
)
def test_the_option_rounds_a_plain_base_as_bitsandbytes_does(
    cli, hf, quantised, adapter, base, out, kind, dtype, family
):
    import torch

    model = quantised(CONFIGS[kind], dtype, family, SIZES if family == "llama" else {})
    model = hf.adapted(model, target_modules=["o_proj", "c_fc", "o", "dense"], task_type=None)
    for name, parameter in model.named_parameters():
        parameter.data *= ".lora_B." not in name  # Merging would hide a difference in the last bit.
    model.save_pretrained(adapter)
    cli("convert", adapter, out, "--base", base, "--qlora", kind)
    wanted = {name: weight.float() for name, weight in dequantised(model).items()}
    torch.testing.assert_close(dict(hf.load(out).named_parameters()), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["nf4-double", "fp4-double"])
def test_double_quantisation_is_repeated(cli, hf, judging, quantised, adapter, base, out, kind):
    model = hf.adapted(quantised(CONFIGS[kind]), target_modules=["q_proj"])
    model.save_pretrained(adapter)
    cli("convert", adapter, out, "--base", base, "--qlora", kind)
    got = judging.load_file(out / "model.safetensors")
    far = [
        (got[name] - weight).abs().flatten() > 1e-6 for name, weight in dequantised(model).items()
    ]
    # bitsandbytes' CPU kernel finds a scale's code in a coarse table, and misses a few.
    assert sum(each.sum() for each in far) < 0.01 * sum(map(len, far))


def test_blocks_are_decoded_and_rounded_alike_in_any_box_and_with_torch(judging, tmp_path):
    import bitsandbytes.functional as bnb
    import torch

    from unshard.converters.live.torch_math import TorchMath
    from unshard.converters.lora.frozen import values_of
    from unshard.converters.quant.bitsandbytes import BitsAndBytes
    from unshard.converters.quant.bnb_rounding import rounded_as
    from unshard.converters.sources.hf_folder import read_tensors

    matrix = torch.randn(1501, 777, generator=torch.Generator().manual_seed(0))
    codes, state = bnb.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
    parts = {f"w.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    judging.store(parts | {"w": codes, "plain": matrix}, tmp_path / "w.safetensors")
    stored = BitsAndBytes({}).decoded(read_tensors(tmp_path / "w.safetensors"))
    single = bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, quant_type="nf4"))
    for lazy, wanted, atol in (
        (stored["w"], bnb.dequantize_4bit(codes, state), 0),
        (rounded_as("nf4", "w", stored["plain"]), single, 0),
        (rounded_as("nf4-double", "w", stored["plain"]), bnb.dequantize_4bit(codes, state), 0.03),
    ):
        for rows in range(1501), range(70, 200), range(1499, 1501):
            got = torch.from_numpy(values_of(lazy.crop((rows, range(5, 700)))))
            torch.testing.assert_close(got, wanted[list(rows), 5:700], rtol=0, atol=atol)
        step, box = lazy.pieces[0].store, lazy.pieces[0].box
        blocks = [torch.from_numpy(values_of(each)) for each in step.inputs(box)]
        got = step.compute(TorchMath(), blocks, box, lazy.dtype)
        torch.testing.assert_close(got, wanted, rtol=0, atol=atol)


def test_ms_swifts_arguments_say_how_the_run_rounded(cli, refused, train, adapter, base, out):
    train("llama")
    arguments = {"swift_version": "4.6.0", "quant_method": "bnb", "quant_bits": 4} | DOUBLE
    (adapter / "args.json").write_text(json.dumps(arguments))
    refused(adapter, "--base", base, "--qlora", "nf4", words="says nf4-double")
    assert "--qlora nf4-double" in cli("convert", adapter, out, "--base", base).out


@pytest.mark.parametrize("storage", ["uint8", "float32"])
def test_the_base_stands_in_for_codes_that_were_saved_without_their_scales(
    cli, hf, judging, quantised, base, tmp_path, out, storage
):
    model = quantised(NF4 | {"bnb_4bit_quant_storage": storage})
    model = hf.adapted(model, target_modules=["q_proj"])
    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    shards = hf.save_alone(parameters, tmp_path / "shards", model.config, lora_alpha=5)
    cli("convert", shards, out, "--base", base, "--qlora", "nf4")
    assert_weights(judging, out, dequantised(model), atol=1e-6)


def test_trls_qlora_run_under_zero2_gives_the_trainers_model(cli, out):
    case = "qlora-trl-zero2"
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case))
    assert_same(load_tensors(out), expected(case), atol=1e-6)
