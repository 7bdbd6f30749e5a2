"""What unshard quantises loads in the libraries that own the formats."""

import pytest

from support.corpus import folder_of
from unshard.converters.checks.logits import TEXT
from unshard.converters.storage import hub
from unshard.registry import UnshardError, convert

pytestmark = pytest.mark.slow


def logits(folder, **options):
    import torch
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(info.values())
    with torch.no_grad():
        return model(torch.tensor([[1, 7, 23, 4, 41, 9, 30, 16]])).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("fp8-qwen3-ue8m0", "fp8"),
        ("fp8-qwen3-ue8m0", "config"),
        ("mxfp4-gptoss", "mxfp4"),
        ("int4-deepseekv3", "int4"),
    ],
)
def test_transformers_loads_it_and_gives_the_logits_of_its_values(tmp_path, out, name, scheme):
    import torch

    folder = folder_of(f"quantised-{name}")
    config = folder / ("quantised" if scheme == "config" else "source")
    convert(folder / "source", out, quantize=scheme, hf_config=config)
    convert(out, tmp_path / "plain", quantize="none")
    got = logits(out)
    torch.testing.assert_close(got, logits(tmp_path / "plain"), atol=1e-4, rtol=0)
    assert not torch.allclose(got, logits(folder / "source"), atol=1e-4)


def test_smollm2_in_fp8_keeps_its_loss(out):
    """transformers misreads short blocks, so the judge is torch's own cast, times the scales."""
    try:
        original = hub.local_path("HuggingFaceTB/SmolLM2-135M-Instruct", "the model", weights=True)
    except UnshardError as error:
        pytest.skip(f"cannot download it: {error}")
    import torch
    import transformers
    from safetensors.torch import load_file

    convert(original, out, quantize="fp8")
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids
    tensors = load_file(out / "model.safetensors")
    codes = [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]
    with torch.no_grad():
        before = model(ids, labels=ids).loss.item()
        for name in codes:
            scales = tensors[f"{name}_scale_inv"].kron(torch.ones(128, 128))
            rows, columns = tensors[name].shape
            model.get_parameter(name).copy_(tensors[name].float() * scales[:rows, :columns])
        after = model(ids, labels=ids).loss.item()
    print(f"loss {before:.4f}, and in FP8 {after:.4f}")
    assert len(codes) == 30 * 7 and after != before
    assert after == pytest.approx(before, rel=0.02)
