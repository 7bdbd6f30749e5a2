"""What unshard quantises loads in the libraries that own the formats."""

import pytest

from support import quantised_families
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("qwen3", scheme) for scheme in ("fp8-rows", "mxfp8", "nvfp4")),
        *(("qwen3_5_moe", scheme) for scheme in ("fp8", "int4", "nvfp4")),
        ("llama4", "nvfp4"),
        ("deepseek_v3", "fp8"),
    ],
)
def test_an_outside_reader_gives_the_expected_logits(tmp_path, family, scheme):
    """tests/consumers/test_quantised.py does this for every family and every scheme."""
    assert quantised_families.save_wide(family, tmp_path / "source")
    quantised_families.confirm(family, scheme, tmp_path / "source", tmp_path)


def test_smollm2_in_fp8_keeps_its_loss(out):
    try:
        original = hub.local_path("HuggingFaceTB/SmolLM2-135M-Instruct", "the model", weights=True)
    except UnshardError as error:
        pytest.skip(f"cannot download it: {error}")
    import torch
    import transformers

    convert(original, out, quantize="fp8-rows")
    ids = transformers.AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        before, after = (
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
                ids, labels=ids
            ).loss.item()
            for folder in (original, out)
        )
    assert after != before and after == pytest.approx(before, rel=0.02)
