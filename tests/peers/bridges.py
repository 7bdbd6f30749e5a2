"""Models as Megatron-Bridge and ms-swift's bridge build and fill them. For use inside a job."""

import torch
from megatron.core import parallel_state as mpu
from transformers import AutoConfig

# Each of these needs a GPU, and none changes a parameter.
_PLAIN = {
    "use_cpu_initialization": True,
    "perform_initialization": False,
    "pipeline_dtype": torch.bfloat16,
    "gradient_accumulation_fusion": False,
    "apply_rope_fusion": False,
    "moe_permute_fusion": False,
    "moe_shared_expert_overlap": False,
}


def _settings():
    vpp = mpu.get_virtual_pipeline_model_parallel_world_size()
    return _PLAIN | {
        "tensor_model_parallel_size": mpu.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": mpu.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": mpu.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": mpu.get_expert_tensor_parallel_world_size(),
    }


class Bridge:
    """The model of an HF folder, in the current layout and not yet filled."""

    def __init__(self, folder, **settings):
        from megatron.bridge import AutoBridge

        self.folder, self.config = folder, AutoConfig.from_pretrained(folder)
        self.bridge = AutoBridge.from_hf_pretrained(folder)
        # Bridge looks for this where transformers had it before 5.13.
        text = self.bridge.hf_pretrained.config.get_text_config()
        if factor := (getattr(text, "rope_parameters", None) or {}).get("partial_rotary_factor"):
            text.partial_rotary_factor = factor
        self.provider = self.bridge.to_megatron_provider(load_weights=False)
        for name, value in (_settings() | settings).items():
            setattr(self.provider, name, value)
        self.provider.finalize()
        self.models = self.provider.provide_distributed_model(
            wrap_with_ddp=False, use_cpu_initialization=True
        )

    def fill(self):
        self.bridge.load_hf_weights(self.models, self.folder)
        return self

    def export(self):
        pairs = self.bridge.export_hf_weights(self.models, show_progress=False)
        return {name: tensor.clone() for name, tensor in pairs}


class Swift:
    def __init__(self, folder, **settings):
        from mcore_bridge import ModelConfig, get_mcore_model, hf_to_mcore_config
        from megatron.core.transformer.module import Float16Module

        self.folder, self.config = folder, AutoConfig.from_pretrained(folder)
        usual = {"bf16": True, "params_dtype": torch.bfloat16, "moe_grouped_gemm": True}
        own = ModelConfig(**hf_to_mcore_config(self.config) | usual | _settings() | settings)
        self.bridge = own.bridge
        self.models = [Float16Module(own, chunk) for chunk in get_mcore_model(own)]

    def fill(self):
        self.bridge.load_weights(self.models, str(self.folder))
        return self

    def export(self):
        return {name: tensor.clone() for name, tensor in self.bridge.export_weights(self.models)}
