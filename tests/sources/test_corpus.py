import pytest

from support.corpus import CASES, CORPUS, assert_converted, case_args, read_json


@pytest.mark.parametrize("case", CASES)
def test_converts(cli, out, case):
    cli("convert", CORPUS / case / "ckpt", out, *case_args(case))
    assert_converted(out, case)
    hf_class = read_json(CORPUS / case / "case.json")["hf_class"]
    assert read_json(out / "config.json")["architectures"] == [hf_class]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_transformers_reproduces_the_trainers_logits(cli, out, case):
    import torch
    import transformers
    from safetensors.torch import load_file

    cli("convert", CORPUS / case / "ckpt", out, *case_args(case), "--max-shard-size", "20KB")
    kind = getattr(transformers, read_json(out / "config.json")["architectures"][0])
    model, info = kind.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    probe = load_file(CORPUS / case / "probe.safetensors")
    logits = model.eval()(probe["input_ids"]).logits
    torch.testing.assert_close(logits, probe["logits"], atol=1e-3, rtol=0)
