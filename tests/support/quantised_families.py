"""Each family that transformers builds, wide enough for every scheme, and outside readers."""

import shutil
from functools import cache, lru_cache
from math import gcd

from support.corpus import CASES, edit_json, folder_of, packed, read_json
from support.families import BY_LOGITS, TINY
from unshard.registry import convert
from unshard.registry.lookup import spec_for

IDS = [[1, 7, 23, 4, 11, 9, 30, 16]]
_WIDTHS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"),
    *("dense_intermediate_size", "shared_intermediate_size", "share_expert_dim", "moe_hidden_size"),
    *("q_lora_rank", "kv_lora_rank", "o_lora_rank", "hidden_size_per_layer_input", "hc_lowrank"),
    *("routed_expert_hidden_size", "ple_embed_dim", "out_hidden_size"),
)
_PACKED = "int4", "nvfp4"
FAILS_IN_TRANSFORMERS = {
    "ernie4_5_vl_moe": ("fp8", "fp8-rows", "mxfp8", *_PACKED),
    **dict.fromkeys(("glm5_next", "minimax_m3_vl", "qwen4_exp", "qwen4_moe"), _PACKED),
}
"""transformers raises for these, because it cannot join their tensors while it dequantises."""


@cache
def configs():
    """A tiny config for each family, by the family's name."""
    found = [*TINY.values(), *(getattr(each, "config", each) for each in BY_LOGITS.values())]
    for case in (*packed("text-*", "vision-*", "peer-*"), *CASES):
        if (path := folder_of(case) / "expected" / "config.json").exists():
            found.append(read_json(path))
    families = {
        "gemma4-moe": read_json(folder_of("peer-gemma4moe-bridge") / "expected/config.json")
    }
    for config in found:
        families.setdefault(spec_for(config).name, config)
    return families


def _widen(text):
    """Make each projection's inputs a multiple of 128. Heads keep their size, which RoPE needs."""

    def heads(size):
        return 128 // gcd(128, size)

    head = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    if "mrope_section" in (text.get("rope_scaling") or {}) and not text.get("head_dim"):
        head, text["rope_scaling"]["mrope_section"] = 16, [2, 3, 3]
    for name in _WIDTHS:
        if isinstance(text.get(name), list):
            text[name] = [128 for _ in text[name]]
        elif text.get(name):
            text[name] = 128
    count = heads(text.get("v_head_dim") or head)
    counts = "attention_heads", "key_value_heads", "attention_groups", "index_n_heads"
    for name in list(text):
        if name.endswith(counts) and text[name]:
            text[name] = count
    if "swa_rope_theta" in text:
        text["num_key_value_heads"] //= 2
    if isinstance(sliding := text.get("attention_other_setting"), dict):
        sliding |= {"num_attention_heads": count, "num_attention_groups": count}
    if text.get("linear_value_head_dim"):
        count = heads(gcd(text["linear_value_head_dim"], text["linear_key_head_dim"]))
        text["linear_num_key_heads"] = text["linear_num_value_heads"] = count
    if text.get("mamba_n_heads"):
        text |= {"mamba_d_ssm": 128, "mamba_d_head": 16, "mamba_n_heads": 8, "mamba_n_groups": 1}
    if text.get("mamba_num_heads"):
        text["mamba_num_heads"] = heads(text["mamba_head_dim"])
    if text.get("linear_num_heads"):
        text |= {"linear_num_heads": 4, "linear_head_dim": 32}
        text["linear_attn_config"] |= {"num_heads": 4, "head_dim": 32}


def save_wide(family, folder):
    """Save a wide model with random weights. Return False if transformers lacks the family."""
    import copy

    import torch
    import transformers

    config = copy.deepcopy(configs()[family])
    spec = spec_for(config)
    hf_class = getattr(transformers, spec.hf_class(), None)
    if hf_class is None or config["model_type"] not in transformers.CONFIG_MAPPING:
        return False
    if "hidden_size" in (text := spec.language_config(config)):
        _widen(text)
    for tower in (config.get(name) or {} for name in ("vision_config", "audio_config")):
        tower |= {name: 128 for name in ("out_hidden_size", "text_hidden_size") if name in tower}
    if family == "nemotron_h_omni":
        config["vision_config"]["video_temporal_patch_size"] = 2
    text.pop("time_step_limit", None)  # Its infinity has a spelling that only files may have.
    if spec.language.mtp:
        text[spec.language.mtp_count] = 0
    torch.manual_seed(0)
    model = hf_class(hf_class.config_class.from_dict(config)).bfloat16()
    for weight in (each for each in model.parameters() if each.dim() > 1):
        # Rows of different sizes, so that a scale in the wrong place shows.
        weight.data.normal_(std=0.05).mul_(torch.rand(*weight.shape[:-1], 1) + 0.5)
    model.save_pretrained(folder)
    return True


def load(folder):
    """The model as transformers loads it, with no weight left out, and with plain activations."""
    import torch
    import transformers
    from compressed_tensors.quantization import disable_quantization

    hf_class = getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    # Qwen2.5-Omni's own method also loads voices, and cannot report on the weights.
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
    model, info = from_pretrained(hf_class, folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(info.values()), info
    return model.apply(disable_quantization)


load_source = lru_cache(maxsize=1)(load)


def logits(model):
    import torch

    if hasattr(
        model, "thinker"
    ):  # compressed-tensors decodes when the outer model is first called.
        for hook in list(model._forward_pre_hooks.values()):
            hook(model, ())
    with torch.no_grad():
        return getattr(model, "thinker", model)(torch.tensor(IDS)).logits.float()


def decompress(folder, to):
    """Write the plain model that the compressed-tensors library makes of a folder's matrices."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from safetensors.torch import load_file, save_file

    stated = read_json(folder / "config.json")["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(stated).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(stated["format"])
    tensors = load_file(folder / "model.safetensors")
    for module in [n.removesuffix(".weight_scale") for n in tensors if n.endswith("weight_scale")]:
        names = [name for name in tensors if name.startswith(f"{module}.weight")]
        parts = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
        tensors[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"].bfloat16()
    to.mkdir()
    shutil.copy(folder / "config.json", to)
    edit_json(to / "config.json", drop=["quantization_config"])
    save_file(tensors, to / "model.safetensors", {"format": "pt"})
    return to


def confirm(family, scheme, source, scratch):
    """Require that an outside reader makes the model of a scheme that unshard means by it."""
    import torch

    out, meant = scratch / scheme, scratch / f"{scheme}-meant"
    notes = " ".join(convert(source, out, quantize=scheme, fsync=False).notes)
    convert(out, meant, quantize="none", fsync=False)
    if "misreads experts" in notes or scheme in FAILS_IN_TRANSFORMERS.get(family, ()):
        out = decompress(out, scratch / f"{scheme}-decompressed")
        # transformers takes some families' experts only as stacks, into which this copies them.
        convert(out, out := scratch / f"{scheme}-stacked", fsync=False)
    original, meant = load_source(source), load(meant)
    got, wanted = logits(load(out)), logits(meant)
    assert (got - wanted).norm() < 0.02 * wanted.norm()
    errors = [
        (own.float() - was.float()).norm() / was.float().norm()
        for own, was in zip(meant.parameters(), original.parameters())
        if not torch.equal(own, was)
    ]
    assert errors and max(errors) < (0.03 if "8" in scheme else 0.13)
