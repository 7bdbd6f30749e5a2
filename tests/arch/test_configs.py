"""What specs say of configs, against transformers."""

import pytest

from support.corpus import folder_of, load_tensors, packed, read_json
from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import normalised
from unshard.registry import convert
from unshard.registry.lookup import all_specs, spec_for

pytestmark = pytest.mark.slow


def _with_inner(spec):
    yield spec
    parts = spec.text, *spec.parts, *(part for naming in spec.namings for part in naming.parts)
    for part in parts:
        if part and part.spec:
            yield from _with_inner(part.spec)


SPECS = {inner.name: inner for spec, _ in all_specs() for inner in _with_inner(spec)}
OWN_CODE = {
    *("bailing_moe_v2", "deepseek", "internvl_chat", "kimi_k2", "kimi_vl", "mimo", "nemotron_nas"),
    *("kimi_k3", "kimi_k3_text", "mimo_v2", "mimo_v2_text", "qwen3_asr_text"),
    *("nemotron_omni", "nemotron_super_omni", "nemotron_vl"),
}
# Fields that transformers changes as it loads them, or reads from an outer config.
REWRITTEN = {
    "ernie4_5_moe": ["moe_layer_end_index"],
    "mimo_v2_flash": ["sliding_window"],
    "qwen2_moe": ["sliding_window"],
    "qwen2_5_omni_text": ["tie_word_embeddings"],
    "qwen3_vl_moe_text": ["tie_word_embeddings"],
}
TYPES = {
    "qwen2_audio_text": "qwen2",
    "exaone4_5_text": "exaone4",
    "minimax_m3_indexers": "minimax_m3_vl_text",
}


@pytest.mark.parametrize("name", sorted(SPECS.keys() - OWN_CODE))
def test_an_absent_field_means_what_it_means_to_transformers(name):
    from transformers import AutoConfig

    stock = AutoConfig.for_model(TYPES.get(name, name))
    fields = normalised(stock.to_dict())
    fields |= {alias: fields.get(own) for alias, own in stock.attribute_map.items()}
    fields.setdefault("num_experts", fields.get("num_local_experts"))
    # Where the spec says None, transformers works the value out, as the spec's `values` do.
    stated = {k: v for k, v in SPECS[name].defaults.items() if None not in (v, fields.get(k))}
    stated = {k: v for k, v in stated.items() if k not in REWRITTEN.get(name, ())}
    if isinstance(scaling := stated.pop("rope_scaling", None), dict):
        assert scaling.items() <= fields["rope_scaling"].items()
    found = {k: list(v) if isinstance(v := fields[k], tuple) else v for k in stated}
    assert stated == found


def _logits(folder, tokens):
    import torch
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    with torch.no_grad():
        return model(torch.from_numpy(tokens), use_cache=False).logits


UNDERIVED = {
    # ms-swift's arguments do not hold the model's sizes.
    **dict.fromkeys(packed("text-*swift*"), r"does not record .*hidden_size.*--hf-config"),
    **dict.fromkeys(packed("text-bailing*", "text-gemma4*", "text-mimo*"), "does not follow"),
    **dict.fromkeys(
        packed("text-beam*", "text-deepseekv4-ep2*", "text-step35*"), "does not follow"
    ),
    "text-deepseekv4-swift-ep2": "nor its run's arguments",
    **dict.fromkeys(packed("text-qwen35*-hybrid*"), "does not record rope_scaling"),
    "text-qwen3next-slime-tp2": "layer_types",
    "text-ernie45moe-tp2-ep2": "moe_router_score_function",
}


@pytest.mark.parametrize("case", packed("text-*"))
def test_arch_alone_gives_the_same_logits_or_names_what_is_missing(case, out):
    import torch

    folder = folder_of(case)
    arch = spec_for(read_json(folder / "expected" / "config.json")).name
    if case in UNDERIVED:
        with pytest.raises(UnshardError, match=UNDERIVED[case]):
            convert(folder / "ckpt", out, arch=arch)
        return
    convert(folder / "ckpt", out, arch=arch)
    probe = load_tensors(folder)
    wanted = torch.from_numpy(probe["logits"])
    logits = _logits(out, probe["input_ids"])[..., : wanted.shape[-1]]
    torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=1e-4)
