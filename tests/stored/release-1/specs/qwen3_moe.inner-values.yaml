extends: qwen3_moe
name: mine
classes: Mine
without: [self_attention.q_layernorm, softmax_scale, mlp_only_layers]
values: {dense: layer == 0, o_bias: true, window: 7, rotary_share: 0.5}
layer:
  - {kind: direct, megatron: mlp.router.scale, hf: mlp.gate.scale, shape: [num_experts], when: not dense}
