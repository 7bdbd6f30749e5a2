"""Tiny models as transformers saves them."""

import copy
import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from unshard.arch.language import linking
from unshard.converters.configs.hf_config import levels, normalised
from unshard.registry.lookup import spec_for

_CLASSES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
)
_VOICES = "talker_config", "token2wav_config", "code2wav_config"


def saved(model_type, fields, hub_class=None, as_in_memory=False):
    """`as_in_memory` is for the classes whose `save_pretrained` does not give the Hub's form."""

    def model():
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
        with tempfile.TemporaryDirectory() as folder:
            made = getattr(transformers, _CLASSES[model_type])(config)
            made.save_pretrained(folder, save_original_format=not as_in_memory)
            written = json.loads(Path(folder, "config.json").read_text())
            tensors = load_file(Path(folder, "model.safetensors"))
        written = {name: value for name, value in written.items() if name not in _VOICES}
        written |= {"architectures": [hub_class]} if hub_class else {}
        return written, {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    return model


def write(model, folder):
    """With random values. transformers has no MTP layers, so theirs are the spec's names.

    The peer's import then fails unless those are the names that it knows.
    """
    config, shapes = model()
    for level in levels(config):
        level |= {"dtype": "bfloat16"} if "model_type" in level else {}
    fields = normalised(config)
    spec = spec_for(fields)
    shapes |= {k.hf: k.hf_shape for k in spec.links(fields) if ".mtp." in f".{k.megatron}"}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        values = (torch.randn(shape, generator=generator) * 0.2 + ("norm" in name)).bfloat16()
        is_router_bias = name.endswith(("e_score_correction_bias", "expert_bias"))
        tensors[name] = values.float() if is_router_bias else values
    for name, role in linking.mtp_copies(spec, fields).items():
        tensors[name] = tensors[spec.role_names(fields)[role]].clone()
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
