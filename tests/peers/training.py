"""A `GPTModel` on TransformerEngine's layer spec and its optimizer, in any megatron-core."""

import inspect

import torch
from megatron.core import parallel_state as mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer.module import Float16Module

from support.megatron_config import position_settings, transformer_config


def build(hf_config, **settings):
    """This rank's bf16 chunks, each in a `Float16Module`. `load_hf` can fill them."""
    usual = {"perform_initialization": False, "gradient_accumulation_fusion": False}
    usual["sequence_parallel"] = mpu.get_tensor_model_parallel_world_size() > 1
    config = transformer_config(hf_config, torch.bfloat16, **usual | settings)
    config.moe_grouped_gemm = settings.get("moe_grouped_gemm", bool(config.num_moe_experts))
    tp, vpp = config.tensor_model_parallel_size, config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(vpp) if vpp else [None]:
        staged = {"vp_stage": stage}
        if "vp_stage" not in inspect.signature(GPTModel).parameters:
            mpu.set_virtual_pipeline_model_parallel_rank(staged.pop("vp_stage"))
        chunk = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, use_transformer_engine=True, **staged),
            vocab_size=-(-hf_config["vocab_size"] // tp) * tp,
            max_sequence_length=hf_config["max_position_embeddings"],
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, **staged),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, **staged),
            share_embeddings_and_output_weights=hf_config.get("tie_word_embeddings", False),
            **position_settings(hf_config) | staged,
        )
        for parameter in chunk.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        chunks.append(Float16Module(config, chunk))
    return chunks


def with_optimizer(models, **ddp):
    """The filled chunks in Megatron's DDP, and its distributed optimizer."""
    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True, **ddp
    )
    wrapped = [DistributedDataParallel(chunk.config, settings, chunk) for chunk in models]
    config = OptimizerConfig(
        lr=0.01,
        min_lr=0.0,
        clip_grad=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_distributed_optimizer=True,
    )
    return wrapped, get_megatron_optimizer(config, wrapped)


def step(models, optimizer):
    """One step on gradients that follow from the weights, so that all copies stay equal."""
    optimizer.zero_grad()
    for chunk in models:
        chunk.zero_grad_buffer()
        for parameter in chunk.parameters():
            parameter.main_grad.copy_((parameter.data.float() * 50).sin())
    assert optimizer.step()[0]
