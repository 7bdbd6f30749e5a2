format_version: 1
extends: mistral
name: phi3
classes: Phi3
defaults: {num_key_value_heads: null, rms_norm_eps: 1.0e-5, sliding_window: null}
from_run: {pad_token_id: None}
layer:
  - kind: fused_qkv
    megatron: self_attention.linear_qkv
    q: self_attn.qkv_proj
    k: self_attn.qkv_proj
    v: self_attn.qkv_proj
  - kind: gate_up
    megatron: mlp.linear_fc1
    gate: mlp.gate_up_proj
    up: mlp.gate_up_proj
