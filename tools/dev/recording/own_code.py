"""Families whose repositories bring their own code, which the tests cannot fetch.

Their language models are transformers' equivalents. A tower is a stand-in that only has tensors,
which is all that a peer needs of it in order to import and save.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

from recording.models import saved

MIMO = {
    "hybrid_layer_pattern": [1, 0],
    "moe_layer_freq": [0, 1],
    "swa_num_key_value_heads": 4,
    "scoring_func": "sigmoid",
    "swa_rope_theta": 1e4,
    "layernorm_epsilon": 1e-5,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
}
"""Fields of the Hub's config that Megatron-Bridge reads."""


def _modules(prefix, **shapes):
    """A weight and a bias for each. `__` stands for a dot."""
    return {
        f"{prefix}{name.replace('__', '.')}.{kind}": size
        for name, shape in shapes.items()
        for kind, size in (("weight", shape), ("bias", shape[:1]))
    }


def _named(model_type, hub_class):
    return {"model_type": model_type, "architectures": [hub_class]}


def _around(text, shapes, key="text_config", **fields):
    def model():
        config, own = text()
        inner = {f"language_model.{name}": shape for name, shape in own.items()}
        return fields | {key: config, "tie_word_embeddings": False}, inner | shapes

    return model


def _moon_vit():
    shapes = _modules("vision_tower.", patch_embed__proj=(4, 3, 2, 2))
    for block in range(2):
        sizes = {"norm0": (4,), "wqkv": (12, 4), "wo": (4, 4), "mlp__fc0": (6, 4)}
        shapes |= _modules(f"vision_tower.encoder.blocks.{block}.", **sizes)
    return shapes


def kimi_vl(text):
    return _around(
        saved("deepseek_v3", text),
        _moon_vit() | _modules("multi_modal_projector.", pre_norm=(4,), linear_2=(16, 16)),
        vision_config={"num_hidden_layers": 2},
        **_named("kimi_vl", "KimiVLForConditionalGeneration"),
    )


def kimi_k25(text):
    return _around(
        saved("deepseek_v3", text),
        _moon_vit() | _modules("mm_projector.", pre_norm=(4,), proj__2=(16, 16)),
        vision_config={"vt_num_hidden_layers": 2, "mm_projector_type": "patchmerger"},
        **_named("kimi_k25", "KimiK25ForConditionalGeneration"),
    )


def internvl(text, vision):
    shapes = _modules("mlp1.", **{"0": (32,), "1": (16, 32), "3": (16, 16)})
    shapes["vision_model.embeddings.class_embedding"] = 1, 1, 8
    for layer in range(2):
        shapes |= _modules(f"vision_model.encoder.layers.{layer}.", norm1=(8,), attn__qkv=(24, 8))
    return _around(
        saved("qwen3", text),
        shapes,
        "llm_config",
        vision_config=vision,
        downsample_ratio=0.5,
        select_layer=-1,
        ps_version="v2",
        **_named("internvl_chat", "InternVLChatModel"),
    )


def bailing(text):
    def model():
        config, shapes = saved("sarvam_moe", text)()
        rope = config.pop("rope_parameters")["rope_theta"]
        own = {
            "num_experts": config.pop("n_routed_experts"),
            "num_shared_experts": config.pop("n_shared_experts"),
            "rope_theta": rope,
            "partial_rotary_factor": 1.0,
            "score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "use_qkv_bias": False,
            "num_nextn_predict_layers": text["num_nextn_predict_layers"],
        }
        return config | own | _named("bailing_moe_v2", "BailingMoeV2ForCausalLM"), shapes

    return model


def deepseek_moe(text):
    def model():
        shapes = saved("glm4_moe", text)()[1]
        config = {k: v for k, v in text.items() if "group" not in k and "scaling" not in k}
        config |= {"norm_topk_prob": False, "hidden_act": "silu", "rms_norm_eps": 1e-6}
        config |= {
            "rope_theta": 1e4,
            "attention_bias": False,
            **_named("deepseek", "DeepseekForCausalLM"),
        }
        return config, {name: shape for name, shape in shapes.items() if "e_score" not in name}

    return model


def llama_nemotron(text):
    """Three layers: a whole one, one with no attention, and one with no MLP."""

    def layer(group):
        sizes = {"hidden_size": 4, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 1}
        return saved("llama", text | sizes | {"num_key_value_heads": 4 // (group or 1)})()

    def model():
        config, shapes = layer(2)
        blocks = []
        for number, (group, width) in enumerate([(2, 0.5), (None, 0.5), (1, None)]):
            absent = ("self_attn", "input") * (not group) + ("mlp", "post") * (not width)
            for name, shape in layer(group)[1].items():
                if name.startswith(prefix := f"model.layers.{number}."):
                    shapes[name] = None if name[len(prefix) :].startswith(absent) else shape
            plain = {"replace_with_linear": False}
            attention = plain | {"n_heads_in_group": group, "no_op": not group}
            ffn = plain | {"ffn_mult": width, "no_op": not width}
            blocks.append({"attention": attention, "ffn": ffn})
        config |= {"block_configs": blocks, "num_key_value_heads": None, "intermediate_size": None}
        config |= _named("nemotron-nas", "DeciLMForCausalLM")
        return config, {name: shape for name, shape in shapes.items() if shape}

    return model


def mimo_v2(text):
    """The language model's fields are at the top of its config, beside `vision_config`."""

    def model():
        config, shapes = saved("mimo_v2_flash", text)()
        tower = _modules("visual.", patch_embed__proj=(4, 3, 2, 2), blocks__0__norm1=(4,))
        tower |= {"visual.merger.ln_q.weight": (4,), "visual.merger.mlp.0.weight": (16, 4)}
        for name in "rope_parameters", "layer_types", "mlp_layer_types":
            del config[name]
        config |= {f"swa_{n}": config[n] for n in ("num_attention_heads", "head_dim", "v_head_dim")}
        config |= {"rope_theta": 5e6, "partial_rotary_factor": 0.334, "sliding_window_size": 5}
        config |= _named("mimo_v2", "MiMoV2ForCausalLM") | {"vision_config": {"depth": 1}}
        return config, shapes | tower

    return model


def qwen3_asr(text):
    """The tower is the one that Megatron-Bridge has a copy of."""

    def model():
        config, shapes = saved("qwen3", text)()
        tower = _modules(
            "thinker.audio_tower.",
            **{f"layers__0__self_attn__{name}_proj": (4, 4) for name in ("q", "k", "v", "out")},
            **dict.fromkeys(
                ("layers__0__self_attn_layer_norm", "layers__0__final_layer_norm"), (4,)
            ),
            **dict.fromkeys(("conv2d2", "conv2d3"), (2, 2, 3, 3)),
            layers__0__fc1=(6, 4),
            layers__0__fc2=(4, 6),
            ln_post=(4,),
            conv2d1=(2, 1, 3, 3),
            proj1=(4, 4),
            proj2=(16, 4),
        ) | {"thinker.audio_tower.conv_out.weight": (4, 2)}
        audio = {
            "d_model": 4,
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 6,
        }
        audio |= {"num_mel_bins": 8, "downsample_hidden_size": 2, "output_dim": 16}
        rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True}
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": rope}
        thinker = {"text_config": config, "audio_config": audio, "dtype": "bfloat16"}
        outer = _named("qwen3_asr", "Qwen3ASRForConditionalGeneration") | {
            "thinker_config": thinker
        }
        return outer, {f"thinker.{name}": shape for name, shape in shapes.items()} | tower

    return model


RADIO = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "max_img_size": 64}
"""Megatron-Bridge always builds RADIO at its full size, so `install` shrinks it to this."""


def nemotron(text, model_type, hub_class, class_tokens=10, video=True, **fields):
    width, root = RADIO["hidden_size"], "vision_model.radio_model.model."
    shapes = {
        f"{root}patch_generator.cls_token.token": (class_tokens, width),
        f"{root}patch_generator.pos_embed": (1, 16, width),
        f"{root}patch_generator.embedder.weight": (width, 768),
        "mlp1.0.weight": (4 * width,),
        "mlp1.1.weight": (6, 4 * width),
        "mlp1.3.weight": (16, 6),
    }
    if video:
        shapes[f"{root}patch_generator.video_embedder.weight"] = width, 1536
    if model_type == "nemotron_h_omni":
        shapes |= _modules("vision_projector.", vision_final_layernorm=(width,))
    for block in range(RADIO["num_hidden_layers"]):
        shapes |= _modules(
            f"{root}blocks.{block}.",
            **dict.fromkeys(("norm1", "norm2"), (width,)),
            attn__qkv=(3 * width, width),
            attn__proj=(width, width),
            mlp__fc1=(4 * width, width),
            mlp__fc2=(width, 4 * width),
        )
    return _around(
        saved("nemotron_h", text),
        shapes,
        "llm_config",
        vision_config=RADIO | {"separate_video_embedder": video},
        vit_hidden_size=width,
        projector_hidden_size=6,
        **_named(model_type, hub_class) | fields,
    )


def _shrink_radio():
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector
    from megatron.core.models.vision.radio import RADIOViTModel

    build_tower, build_projector = RADIOViTModel.__init__, MultimodalProjector.__init__

    def tower(self, config, *args, **kwargs):
        vars(config).update(num_layers=2, hidden_size=8, ffn_hidden_size=32, kv_channels=4)
        vars(config).update(num_attention_heads=2, num_query_groups=2)
        sizes = dict.fromkeys(("img_h", "img_w", "max_img_h", "max_img_w"), RADIO["max_img_size"])
        build_tower(self, config, *args, **kwargs | sizes)

    def projector(self, config, submodules, projector_type, input_size, **kwargs):
        config.ffn_hidden_size = 6
        build_projector(self, config, submodules, projector_type, 32, **kwargs)

    RADIOViTModel.__init__, MultimodalProjector.__init__ = tower, projector


class _Config(PretrainedConfig):
    def __post_init__(self, **fields):
        for name in {"text_config", "llm_config"} & fields.keys():
            fields[name] = AutoConfig.for_model(**fields[name])
        for name in {"vision_config", "thinker_config", "audio_config"} & fields.keys():
            # MiMo-V2's own config class leaves this a dict.
            if self.model_type != "mimo_v2":
                fields[name] = _Config(**fields[name])
        super().__post_init__(**fields)

    def get_text_config(self, *args, **kwargs):
        inner = getattr(self, "thinker_config", self)
        return getattr(inner, "text_config", None) or getattr(inner, "llm_config", inner)


_PREFIXES = {
    "MoonVitPretrainedModel": "vision_tower.",
    "MoonViT3dPretrainedModel": "vision_tower.",
    "KimiVLMultiModalProjector": "multi_modal_projector.",
    "PatchMergerMLP": "mm_projector.",
    "InternVisionModel": "vision_model.",
    "MiMoVisionTransformer": "visual.",
    "Qwen3ASRAudioEncoder": "thinker.audio_tower.",
}


class MoonViT3dEncoder:
    """Megatron-Bridge patches the class of this name beside the tower's."""


def _stand_in(reference, folder, **_):
    prefix = _PREFIXES.get(reference.partition(".")[2], "(none)")

    class Tensors(torch.nn.Module):
        dtype, _supports_flash_attn = torch.bfloat16, True
        _from_config = classmethod(lambda kind, config: kind())

        def __init__(self, *config):
            super().__init__()
            for name, tensor in load_file(Path(folder, "model.safetensors")).items():
                if name.startswith(prefix):
                    self._add(name.removeprefix(prefix).split("."), torch.zeros_like(tensor))

        def _add(self, path, tensor):
            module = self
            for step in path[:-1]:
                if not hasattr(module, step):
                    module.add_module(step, torch.nn.Sequential())
                module = getattr(module, step)
            module.register_parameter(path[-1], torch.nn.Parameter(tensor))

    return Tensors


_MODEL_TYPES = (
    *(
        "kimi_k25",
        "kimi_vl",
        "internvl_chat",
        "nemotron-nas",
        "deepseek",
        "bailing_moe_v2",
        "mimo_v2",
    ),
    *(
        "NemotronH_Nano_VL_V2",
        "NemotronH_Nano_Omni_Reasoning_V3",
        "NemotronH_Super_Omni_Reasoning_V3",
        "nemotron_h_omni",
    ),
)


def install(folder):
    """Supply the missing code, in a process that has imported a peer. `folder` has the model."""
    swift = "mcore_bridge" in sys.modules
    for name in (*_MODEL_TYPES, "qwen3_asr") if swift else _MODEL_TYPES:
        CONFIG_MAPPING._extra_content[name] = type(name, (_Config,), {"model_type": name})
    _shrink_radio()
    # ms-swift imports this tower from the `qwen_asr` package.
    tower = _stand_in("modeling.Qwen3ASRAudioEncoder", folder)
    package = SimpleNamespace(
        Qwen3ASRAudioEncoder=tower, Qwen3ASRThinkerForConditionalGeneration=None
    )
    sys.modules["qwen_asr.core.transformers_backend.modeling_qwen3_asr"] = package
    for name, module in list(sys.modules.items()):
        if name.startswith(("mcore_bridge.model.mm_gpts.", "megatron.bridge.models.kimi_vl.")):
            module.get_class_from_dynamic_module = _stand_in
            module.AutoTokenizer = SimpleNamespace(from_pretrained=lambda *args, **kwargs: None)
