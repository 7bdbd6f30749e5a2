"""What runs in transformers 4's environment."""

import torch
import transformers
import transformers.generation
import transformers.modeling_utils
from transformers import CONFIG_MAPPING

assert transformers.__version__.startswith("4.")


def logits(folder, inputs):
    """With the keys that loading missed or left over. `None` if the class is newer."""
    config = transformers.PretrainedConfig.get_config_dict(folder)[0]
    kind = getattr(transformers, config["architectures"][0], None)
    language = config.get("text_config", config)["model_type"]
    if not kind or (config["model_type"] == "mistral3" and language not in CONFIG_MAPPING):
        return None
    model, keys = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # With no mask, it takes an image's repeated positions for the starts of packed sequences.
    inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
    with torch.no_grad():
        return model.eval()(**inputs, use_cache=False).logits, keys
