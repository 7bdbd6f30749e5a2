format_version: 1
extends: deepseek_v3
name: mine
without: [mlp.router.expert_bias, shared_head.head.weight, rope_interleave, hnorm]
layer_prefix: transformer.blocks
expects: {moe_router_score_function: "'softmax'"}
layer:
  - {kind: linear, megatron: self_attention.linear_q_up_proj, hf: attn.wq_b, shape: [q_width, q_lora_rank]}
mtp:
  - {kind: norm, megatron: enorm, hf: token_norm, zero_centered: true}
