"""SmolLM2 into Megatron, through one training step, and back to a model that chats.

unshard to-megatron HuggingFaceTB/SmolLM2-135M-Instruct out/start
torchrun --nproc-per-node 2 docs/examples/round_trip.py out
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel as DDP
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from unshard.registry import convert
from unshard.tools import CheckpointManager


def load(start: Path) -> GPTModel:
    """This rank's part of the model that `unshard to-megatron` wrote."""
    hf = AutoConfig.from_pretrained(start / "huggingface")
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=hf.vocab_size,
        max_sequence_length=hf.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
    ).to(torch.cuda.current_device())
    loaded = dist_checkpointing.load(model.sharded_state_dict(), str(start))
    del loaded["args"], loaded["checkpoint_version"], loaded["iteration"]  # For Megatron-LM.
    model.load_state_dict(loaded)
    return model


def train_and_save(model: GPTModel, start: Path, save: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(start / "huggingface")
    tokens = tokenizer("Shards go in, and one model comes out.", return_tensors="pt").input_ids
    tokens = tokens.to(torch.cuda.current_device())

    def forward(_, model):
        places = torch.arange(tokens.shape[1] - 1, device=tokens.device)[None]
        losses = model(tokens[:, :-1], places, None, labels=tokens[:, 1:])
        return losses, lambda losses: (losses.mean(), {})

    chunks = [
        DDP(model.config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
    ]
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-5, use_distributed_optimizer=True), chunks
    )
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=chunks,
        num_microbatches=1,
        seq_length=tokens.shape[1] - 1,
        micro_batch_size=1,
    )
    optimizer.step()
    manager = CheckpointManager(model=chunks, hf_config=start / "huggingface", optimizer=optimizer)
    manager.save_checkpoint(save, global_step=1)


def chat(folder: Path, question: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    answer = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=12)
    return tokenizer.decode(answer[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    train_and_save(load(out / "start"), out / "start", out / "global_step_1")
    if dist.get_rank() == 0:
        convert(out / "global_step_1", out / "trained")
        print(chat(out / "trained", "What is the capital of France?"))
    dist.destroy_process_group()
