"""Every checkpoint that a real trainer wrote gives the right tensors, and the trainer's logits."""

import pytest

from support.corpus import CASES, assert_converted, case_args, folder_of, packed, read_json
from unshard.converters.files.fast import pickle_templates

ALL = [*CASES, *packed("run-*", "text-*", "vision-*", "names-*")]


@pytest.mark.parametrize("case", ALL)
def test_converts_and_verifies(cli, out, case):
    source = folder_of(case) / "ckpt"
    cli("convert", source, out, *case_args(case))
    assert_converted(out, case)
    hf_class = read_json(folder_of(case) / "case.json")["hf_class"]
    assert read_json(out / "config.json")["architectures"] == [hf_class]
    if case not in CASES:
        base = ("--base", folder_of(case) / "base") if "--base" in case_args(case) else ()
        cli("verify", out, "--source", source, *base)


@pytest.mark.parametrize("case", [*CASES, *packed("run-*", "names-*")])
def test_the_shortcuts_for_large_pickles_read_the_same(cli, out, monkeypatch, case):
    monkeypatch.setattr(pickle_templates, "WORTH_LEARNING", 0)
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case))
    assert_converted(out, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ALL)
def test_transformers_reproduces_the_trainers_logits(cli, out, case):
    import torch
    import transformers
    from safetensors.torch import load_file

    about = read_json(folder_of(case) / "case.json")
    if about.get("remote_code"):
        pytest.skip("transformers has no class for it")
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case), "--max-shard-size", "20KB")
    model, info = getattr(transformers, about["hf_class"]).from_pretrained(
        out, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # transformers builds no multi-token-prediction layers.
    unbuilt = about.get("unexpected_keys") or ()
    info["unexpected_keys"] = [
        key for key in info["unexpected_keys"] if not key.startswith(unbuilt)
    ]
    assert not any(info.values())
    inputs = load_file(folder_of(case) / "probe.safetensors")
    wanted = inputs.pop("logits")
    with torch.no_grad():
        logits = model.eval()(**inputs, use_cache=False).logits
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
