"""Plain torch for the vLLM kernels that cannot take the corpus's small sizes.

vLLM still reads the config, builds the model, loads it, rotates, routes and normalises.
"""

import os

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.attention.backends import cpu_attn


def _attend(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
    """Over one whole prompt."""
    key, value = (x.repeat_interleave(self.num_queries_per_kv, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * self.scale
    if cap := self.logits_soft_cap:
        scores = cap * torch.tanh(scores / cap)
    distance = torch.arange(len(query))[:, None] - torch.arange(len(key))
    window = self.sliding_window if self.sliding_window > 0 else len(key)
    scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
    if self.sinks is not None:
        scores = torch.cat([scores, self.sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
    return output.copy_(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value))


def _activate(fused, name):
    if name == "swigluoai":
        gate, up = fused[..., ::2].clamp(max=7), fused[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = fused.chunk(2, dim=-1)
    return up * {"silu": F.silu(gate), "gelu_tanh": F.gelu(gate, approximate="tanh")}[name]


def _mix(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
    def linear(x, weights, biases):
        product = torch.einsum("tkoi,tki->tko", weights[topk_ids], x)
        return product if biases is None else product + biases[topk_ids]

    inner = _activate(linear(hidden_states[:, None], w1, self.w1_bias), activation.value)
    output.copy_((linear(inner, w2, self.w2_bias) * topk_weights[..., None]).sum(dim=1))


def _route(self, *args, compute=CPURouter._compute_routing, **options):
    """The CPU's router knows a bias or a sigmoid only among groups, so all experts make one."""
    if not self.use_grouped_topk and self.e_score_correction_bias is not None:
        self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1
    return compute(self, *args, **options)


def install():
    CPURouter._compute_routing = _route
    os.environ["VLLM_MLA_DISABLE"] = "1"
    cpu_attn.CPUAttentionBackendImpl.forward = _attend
    cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = lambda *_: None
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    install_experts()


def install_head():
    """The CPU build packs a copy of a tied head, which its reload never refreshes."""

    def unpacked(self, layer):
        layer.cpu_linear = F.linear

    UnquantizedEmbeddingMethod.process_weights_after_loading = unpacked


def install_experts():
    CPUUnquantizedExperts.apply = _mix
    CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
    CPUUnquantizedExperts._supports_grouped_gemm = lambda *_: (True, None)
