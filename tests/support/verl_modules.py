"""Stand-ins for verl's old Llama and Qwen2 modules: their tree and attributes, with no forward."""

import torch
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron.core.transformer import TransformerConfig
from torch import nn

from support.families import hf_config
from support.megatron_files import CORPUS, case_config


def load_verl_case(case_name, value_head=False):
    """This rank's chunks of a `verl-legacy-*` case, in the layout that saved it.

    With `value_head`, the head is a critic's, and its one row is `value_row(hidden_size)`.
    """
    pp = mpu.get_pipeline_model_parallel_world_size()
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    name += f"_{mpu.get_pipeline_model_parallel_rank():03d}" if pp > 1 else ""
    states = torch.load(CORPUS / case_name / "ckpt" / "model" / name / "model.pt")
    config = hf_config(case_config(case_name))
    parallel = TransformerConfig(  # verl has a ModelParallelConfig, too little for today's DDP
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        tensor_model_parallel_size=mpu.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=len(states) if len(states) > 1 else None,
        use_cpu_initialization=True,
        perform_initialization=False,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        bf16=True,
    )
    chunks = []
    for state in states:
        first, last = "model.embed_tokens.weight" in state, "model.norm.weight" in state
        chunk = ParallelForCausalLM(config, parallel, first, last, value_head).bfloat16()
        if value_head and last:
            state.pop("lm_head._extra_state", None)
            state["lm_head.weight"] = value_row(config.hidden_size)
        chunk.load_state_dict(state)
        chunks.append(chunk)
    return chunks


def value_row(hidden_size):
    return torch.linspace(-1, 1, hidden_size).bfloat16()[None]


class ParallelForCausalLM(nn.Module):
    """Unlike `GPTModel`'s, its `config` is the Hugging Face one, and it knows no stage number."""

    def __init__(self, config, megatron_config, pre_process, post_process, value_head):
        super().__init__()
        self.config, self.megatron_config = config, megatron_config
        self.pre_process, self.post_process = pre_process, post_process
        self.share_embeddings_and_output_weights = config.tie_word_embeddings and not value_head
        self.vocab_size = config.vocab_size
        self.model = _decoder(config, megatron_config, pre_process, post_process)
        if post_process and value_head:
            self.lm_head = nn.Linear(config.hidden_size, 1, bias=False)
        elif post_process:
            self.lm_head = _column(
                config.hidden_size,
                config.vocab_size,
                megatron_config,
                skip_weight_param_allocation=pre_process
                and self.share_embeddings_and_output_weights,
            )


def _decoder(config, parallel, pre_process, post_process):
    per_stage = config.num_hidden_layers // parallel.pipeline_model_parallel_size
    count = per_stage // (parallel.virtual_pipeline_model_parallel_size or 1)
    embedding = None
    if pre_process:
        embedding = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, init_method=None, config=parallel
        )
    return _module(
        megatron_config=parallel,
        pre_process=pre_process,
        post_process=post_process,
        vocab_size=config.vocab_size,
        num_layer_per_pp=per_stage,
        num_layer_this_model=count,
        embed_tokens=embedding,
        layers=nn.ModuleList(_layer(config, parallel) for _ in range(count)),
        norm=nn.RMSNorm(config.hidden_size) if post_process else None,
    )


def _layer(config, parallel):
    hidden, width = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads + 2 * config.num_key_value_heads
    rows = heads * hidden // config.num_attention_heads
    return _module(
        self_attn=_module(
            qkv_proj=_column(hidden, rows, parallel, bias=config.model_type == "qwen2"),
            o_proj=_row(hidden, hidden, parallel),
        ),
        mlp=_module(
            gate_up_proj=_column(hidden, 2 * width, parallel),
            down_proj=_row(width, hidden, parallel),
        ),
        input_layernorm=nn.RMSNorm(hidden),
        post_attention_layernorm=nn.RMSNorm(hidden),
    )


def _module(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def _column(inputs, outputs, parallel, bias=False, **settings):
    return ColumnParallelLinear(
        inputs, outputs, config=parallel, init_method=None, bias=bias, **settings
    )


def _row(inputs, outputs, parallel):
    settings = {"bias": False, "input_is_parallel": True, "skip_bias_add": False}
    return RowParallelLinear(inputs, outputs, config=parallel, init_method=None, **settings)
