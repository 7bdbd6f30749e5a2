"""Models as Megatron-Bridge and ms-swift's bridge build and fill them. For use inside a job."""

import zlib

import torch
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_sequence_parallel_region,
)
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
    "moe_token_dispatcher_type": "alltoall",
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


def _randomise_adapters(models):
    """Shards differ, and copies do not."""
    for name, module in (pair for chunk in models for pair in chunk.named_modules()):
        cut = getattr(module, "parallel_mode", None) in ("column", "row")
        cut |= isinstance(module, ColumnParallelLinear | RowParallelLinear)
        rank = mpu.get_tensor_model_parallel_rank() if cut and ".experts." not in name else 0
        for key, weight in module.named_parameters(recurse=False):
            if weight.requires_grad:
                torch.manual_seed(zlib.crc32(f"{name} {key} {rank}".encode()))
                weight.data.normal_(std=0.3)


def _with_rows(factor, rows):
    """The forward pass gathers the outputs of a factor that has fewer."""
    return (factor if len(factor) == rows else gather_from_sequence_parallel_region(factor)).float()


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
        # Bridge assumes the published sections, which a tiny model cannot have.
        if sections := (getattr(text, "rope_parameters", None) or {}).get("mrope_section"):
            settings = {"mrope_section": sections} | settings
        settings = _settings() | settings
        if getattr(self.bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False):
            self._build_from_model_config(settings)
        else:
            self._build_from_provider(settings)

    def _build_from_model_config(self, settings):
        """As Bridge 0.8 builds most families. The model config takes the provider's place."""
        self.provider = config = self.bridge.get_model_config()
        for name, value in ({"bf16": True, "params_dtype": torch.bfloat16} | settings).items():
            setattr(config if hasattr(config, name) else config.transformer, name, value)
        self.models = self.bridge.get_model(config, load_weights=False, wrap_with_ddp=False)

    def _build_from_provider(self, settings):
        self.provider = self.bridge.to_megatron_provider(load_weights=False)
        for name, value in settings.items():
            setattr(self.provider, name, value)
        self.provider.finalize()
        self.models = self.provider.provide_distributed_model(
            wrap_with_ddp=False, use_cpu_initialization=True
        )

    def fill(self):
        self.bridge.load_hf_weights(self.models, self.folder)
        return self

    def add_lora(self, targets, **options):
        from megatron.bridge.peft.lora import LoRA

        self.models = LoRA(target_modules=targets, dim=4, alpha=6, **options)(self.models)
        _randomise_adapters(self.models)

    def add_value_head(self):
        """As verl makes its critics."""
        from megatron.bridge.training.utils.train_utils import make_value_model

        bare = [getattr(chunk.module, "language_model", chunk.module) for chunk in self.models]
        make_value_model(self.provider.hidden_size, False)(bare)

    def export(self):
        """It merges any adapters into each rank's shards, which is what the model computes.

        Bridge's own export merges after the rows are reordered, and errs where they have sections.
        """
        from megatron.bridge.peft.lora_layers import LoRALinear

        for module in (module for chunk in self.models for module in chunk.modules()):
            if isinstance(module, LoRALinear):
                own = module.adapter
                for key, weight in module.to_wrap.named_parameters():
                    if key.startswith("weight"):
                        down = _with_rows(own.linear_in.weight.data, own.dim)
                        up = _with_rows(own.linear_out.weight.data, len(weight))
                        weight.data += own.alpha / own.dim * (up @ down)
        pairs = self.bridge.export_hf_weights(
            self.models, show_progress=False, merge_adapter_weights=False
        )
        pairs = ((name.replace(".base_layer", ""), tensor) for name, tensor in pairs)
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
        for chunk in self.models:
            chunk.state_dict()  # Makes routers' biases fp32 again, or this peer would round them.
        self.bridge.load_weights(self.models, str(self.folder))
        return self

    def add_lora(self, targets, **options):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(target_modules=targets, r=4, lora_alpha=6, **options)
        for chunk in self.models:
            chunk.module = get_peft_model(chunk.module, config, autocast_adapter_dtype=False)
        _randomise_adapters(self.models)

    def export(self):
        """It merges any adapters into the model, as ms-swift does before it syncs weights."""
        for chunk in self.models:
            if hasattr(chunk.module, "merge_adapter"):
                chunk.module.merge_adapter()
        return {name: tensor.clone() for name, tensor in self.bridge.export_weights(self.models)}
