"""The parameters of TransformerEngine's modules, without their kernels.

Megatron's own wrappers subclass these, so Megatron decides each name, shape and shard.
"""

from importlib import import_module
from types import SimpleNamespace

import torch
from torch import nn

from support.fused_adam import FusedAdam


def _new(shape, dtype, axis=None):
    weight = nn.Parameter(torch.zeros(shape, dtype=dtype))
    if axis is not None:
        vars(weight).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
    return weight


class Base(nn.Module):
    fp8, fp8_calibration, primary_weights_in_fp8 = False, False, False

    def __init__(self):
        nn.Module.__init__(self)
        self.fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass

    def init_fp8_metadata(self, *args, **kwargs):
        pass

    def set_tensor_parallel_group(self, group):
        self.tp_group = group


class _Linear(Base):
    def __init__(self, in_features, out_features, **options):
        super().__init__()
        self._before_weights(in_features, options)
        self.tp_group, mode = options.get("tp_group"), options.get("parallel_mode")
        self.tp_size = self.tp_group.size() if self.tp_group else options.get("tp_size", 1)
        self.parallel_mode, self.use_bias = mode, options.get("bias", True)
        self.return_bias = options.get("return_bias", False)
        self.sequence_parallel = self.tp_size > 1 and options.get("sequence_parallel", False)
        rows = self.out_features = out_features // (self.tp_size if mode == "column" else 1)
        columns = self.in_features = in_features // (self.tp_size if mode == "row" else 1)
        dtype = options.get("params_dtype")
        for number in range(options["num_gemms"]) if "num_gemms" in options else [""]:
            setattr(self, f"weight{number}", _new((rows, columns), dtype, int(mode == "row")))
            bias = _new(rows, dtype, 0 if mode == "column" else None)
            setattr(self, f"bias{number}", bias if self.use_bias else torch.empty(0))

    def _before_weights(self, width, options):
        pass


class Linear(_Linear):
    pass


class LayerNormLinear(_Linear):
    def _before_weights(self, width, options):
        self.eps, self.normalization = options["eps"], options.get("normalization", "LayerNorm")
        self.zero_centered_gamma = options.get("zero_centered_gamma", False)
        dtype, centred = options.get("params_dtype"), self.normalization == "LayerNorm"
        self.layer_norm_weight = _new(width, dtype)
        self.layer_norm_bias = _new(width, dtype) if centred else None


class GroupedLinear(_Linear):
    def __init__(self, num_gemms, in_features, out_features, **options):
        super().__init__(in_features, out_features, num_gemms=num_gemms, **options)
        self.num_gemms = num_gemms


class _Norm(Base):
    names = ()

    def __init__(self, normalized_shape=None, eps=1e-5, **options):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, options.get("zero_centered_gamma", False)
        dtype = options.get("params_dtype") or options.get("dtype")
        for name in self.names:
            setattr(self, name, _new(normalized_shape or options["hidden_size"], dtype))


class RMSNorm(_Norm):
    names = ("weight",)


class LayerNorm(_Norm):
    names = "weight", "bias"


class DotProductAttention(Base):
    def __init__(self, num_attention_heads, kv_channels, **options):
        super().__init__()
        self.window_size = options.get("window_size")
        heads = num_attention_heads // options.get("tp_size", 1)
        sinks = options.get("softmax_type") == "learnable"
        self.softmax_offset = _new(heads, torch.float32) if sinks else None

    def set_context_parallel_group(self, *args):
        pass

    def forward(self, *args, **kwargs):
        """megatron-core reads this signature."""


class MambaNorm(nn.Module):
    def __init__(self, hidden_size, eps=1e-5, group_size=None, norm_before_gate=False, **options):
        super().__init__()
        self.weight = _new(hidden_size, options.get("dtype"))
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate


_MODULES = Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention
_CONTENTS = {
    "transformer_engine.pytorch": {kind.__name__: kind for kind in _MODULES},
    "transformer_engine.pytorch.module.base": {"TransformerEngineBaseModule": Base},
    "transformer_engine.pytorch.optimizers": {"FusedAdam": FusedAdam},
    "transformer_engine.pytorch.fp8": {
        "FP8GlobalStateManager": SimpleNamespace(is_fp8_enabled=lambda: False)
    },
    "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": MambaNorm},
    # Megatron uses these without importing them.
    "transformer_engine.common.recipe": {},
    "transformer_engine.pytorch.distributed": {},
    "transformer_engine.pytorch.ops": {},
    "transformer_engine.pytorch.tensor": {},
    "triton.language": {},
}


def install():
    for module, contents in _CONTENTS.items():
        vars(import_module(module)).update(contents)
