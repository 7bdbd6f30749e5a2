"""What large jobs turn on, and what would then go wrong without a word."""

import time
from contextlib import nullcontext
from unittest import mock

import pytest

from support.families import TINY
from unshard.registry import iter_hf_weights, load_hf, save_hf

pytestmark = pytest.mark.slow

CONFIG = TINY["qwen2"] | {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def wrapper_class(name, **methods):
    """A tensor with no bytes of its own, as TransformerEngine's are."""
    import torch

    def new(cls, plain):
        made = torch.Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype)
        made.plain = plain
        return made

    def dispatch(cls, operation, types, args=(), kwargs=None):
        assert operation is torch.ops.aten.detach.default, operation
        return cls(args[0].plain)

    own = {"__new__": new, "__torch_dispatch__": classmethod(dispatch)}
    return type(name, (torch.Tensor,), own | methods)


def wrap_linears(models, kind):
    for name, module in models[0].decoder.named_modules():
        if name.rpartition(".")[2].startswith("linear_"):
            module._parameters["weight"] = kind(module.weight.data)


def test_fp8_parameters_are_exported_through_their_own_dequantize(live, out):
    import torch

    fp8 = wrapper_class("Float8BlockwiseQTensor", dequantize=lambda self: self.plain.float())

    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(CONFIG, dtype=torch.bfloat16)
        wanted = dict(iter_hf_weights(models, CONFIG))
        wrap_linears(models, fp8)
        live.assert_exports(models, CONFIG, wanted, out, bucket_size="6KB")
        with live.refused("linear_", "FP8"):
            load_hf(models, CONFIG, out)


def blockwise(weight):
    """A weight as TransformerEngine's `Float8BlockwiseQTensor` holds it, with padded scales."""
    import torch

    rows, columns = weight.shape
    peaks = weight.float().abs().view(rows // 128, 128, columns // 128, 128).amax((1, 3))
    scales = 2 ** (peaks / 448).log2().ceil()
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    kind = wrapper_class("Float8BlockwiseQTensor", dequantize=lambda self: self.plain)
    made = kind((codes.float() * spread).to(weight.dtype))
    made._rowwise_data, made._fp8_dtype, made._is_2D_scaled = codes.view(torch.uint8), "kE4M3", True
    padding = 0, -scales.shape[1] % 4
    made._rowwise_scale_inv = torch.nn.functional.pad(scales, padding, value=float("nan"))
    return made


@pytest.mark.parametrize("head_dim", [128, 64])
def test_fp8_blocks_pass_through_where_they_line_up(live, head_dim):
    import torch

    config = TINY["llama"] | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": head_dim}

    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(config, dtype=torch.bfloat16)
        for parameter in models[0].parameters():  # So that each block has a scale of its own.
            parameter.data.t().mul_(2 ** (torch.arange(len(parameter)) // 128))
        wrap_linears(models, blockwise)
        trained = dict(iter_hf_weights(models, config))
        with live.warns_on_rank_zero("second time") if head_dim == 64 else nullcontext():
            sent = dict(iter_hf_weights(models, config, quantize="fp8", bucket_size="100KB"))
        inexact = []
        for name in (name for name in trained if f"{name}_scale_inv" in sent):
            spread = sent[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            if not torch.equal(sent[name].float() * spread, trained[name].float()):
                inexact.append(name.split(".")[-2])
        assert len(sent) == len(trained) + 7
        assert inexact == ([] if head_dim == 128 else ["k_proj", "v_proj"])


def test_single_grouped_weights_are_read_and_loaded(live, out):
    import torch

    config = TINY["qwen3_moe"] | {"num_hidden_layers": 1}
    quantised = wrapper_class("MXFP8Tensor", dequantize=lambda self: self.plain)
    kind = wrapper_class("GroupedTensor", split_into_quantized_tensors=None)

    def group(models, quantizer):
        """Replace `weight0`, `weight1` and so on by one parameter, as TransformerEngine does."""
        for linear in models[0].decoder.layers[0].mlp.experts.values():
            members = [parameter.data for parameter in linear._parameters.values()]
            grouped = kind(torch.stack(members))
            grouped.quantizer, grouped.rowwise_data = quantizer, grouped.plain.view(-1)
            grouped.quantized_tensors = list(map(quantised, members))
            linear._parameters = dict.fromkeys(linear._parameters) | {"weight": grouped}
        return models

    @live.on_ranks(4, tp=2, ep=2, etp=2)
    def _():
        wanted = dict(iter_hf_weights(live.random_model(config), config))
        for quantizer in (object(), None):
            models = group(live.use_transformer_engine_names(live.random_model(config)), quantizer)
            live.assert_exports(models, config, wanted, out)
        other = group(live.use_transformer_engine_names(live.random_model(config, seed=1)), None)
        load_hf(other, config, out)
        live.assert_equal(dict(iter_hf_weights(other, config)), wanted)


def test_a_slow_write_keeps_no_rank_waiting_in_a_collective(live, out):
    import torch.distributed as dist

    from unshard.converters.live.save import _Files

    @live.on_ranks(2, tp=2)
    def _():
        models, write, stalled = live.random_model(CONFIG), _Files.write, []

        def write_slowly(sink):
            """Hold the first blocks back until the ranks have been through two more collectives."""
            if sink._unwritten and dist.get_rank() == 1 and not stalled:
                stalled.append(reductions.call_count)
                while reductions.call_count < stalled[0] + 3:
                    time.sleep(0.02)
            write(sink)

        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
            mock.patch.object(_Files, "write", write_slowly),
        ):
            save_hf(models, CONFIG, out, max_shard_size="20KB", bucket_size="20KB")
        assert len(stalled) == dist.get_rank()
        live.assert_equal(live.read_folder(out), dict(iter_hf_weights(models, CONFIG)))


def test_a_tensor_subclass_that_is_not_known_is_refused_both_ways(live, out):
    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(CONFIG)
        save_hf(models, CONFIG, out)
        wrap_linears(models, wrapper_class("GroupedTensor"))
        for call in (iter_hf_weights, lambda *both: load_hf(*both, out)):
            with live.refused("is a GroupedTensor"):
                call(models, CONFIG)


def test_a_gather_buffer_that_holds_gradients_is_refilled_first_or_not_sent(live, out):
    from unshard.tools import CheckpointManager

    @live.on_ranks(2)
    def _():
        overlap = {"overlap_param_gather": True, "overlap_grad_reduce": True}
        models, optimizer, _ = live.mcore.make_optimizer(live.random_model(CONFIG), **overlap)
        calls = mock.Mock()
        models[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag = True
        models[0].start_param_sync = calls.gather
        manager = CheckpointManager(
            model=models, hf_config=CONFIG, optimizer=optimizer, checkpoint_contents=["model"]
        )
        for call in (lambda: iter_hf_weights(models, CONFIG), lambda: manager.save_checkpoint(out)):
            with live.refused("reuse_grad_buf_for_mxfp8_param_ag"):
                call()
        assert not calls.mock_calls
        optimizer.prepare_model_params_for_param_sync = calls.refill  # From megatron-core 0.18.
        manager.save_checkpoint(out)
        assert calls.mock_calls == [mock.call.refill(), mock.call.gather(force_sync=True)]


def test_a_router_bias_keeps_its_bits_in_a_model_that_was_just_wrapped(live, out):
    import torch
    from megatron.core.transformer.module import Float16Module

    config, name = TINY["deepseek_v3"], "model.layers.1.mlp.gate.e_score_correction_bias"
    reference, bias = live.hf_model(config), torch.tensor([4.900, 4.903, 4.906, 4.909])
    reference.state_dict()[name].copy_(bias)
    reference.save_pretrained(out)

    @live.on_ranks(1)
    def _():
        (chunk,) = live.mcore.build_model(config, dtype=torch.bfloat16)
        load_hf(Float16Module(chunk.config, chunk), config, out)
        assert torch.equal(chunk.decoder.layers[1].mlp.router.expert_bias, bias)


def test_no_rank_waits_in_a_collective_while_another_is_slow(live, tmp_path):
    import torch.distributed as dist

    from unshard.converters.live.torch_group import TorchGroup

    @live.on_ranks(2)
    def _():
        group, reduce = TorchGroup(), dist.all_reduce
        for attempt in ("works", "fails"):
            done = tmp_path / attempt

            def only_afterwards(*args, done=done):
                assert done.exists()
                dist.all_reduce = reduce
                return reduce(*args)

            with (
                live.refused("slow") if attempt == "fails" else nullcontext(),
                group.sync_errors_slow(),
            ):
                dist.all_reduce = only_afterwards
                if group.rank == 0:
                    time.sleep(0.3)
                    done.touch()
                    if attempt == "fails":
                        raise live.UnshardError("too slow.")


def test_a_read_that_fails_on_one_rank_of_a_tp_group_is_raised_on_all(live, out):
    import torch.distributed as dist

    from unshard.converters.reading.open_files import OpenFiles

    live.hf_model(CONFIG).save_pretrained(out)

    @live.on_ranks(2, tp=2)
    def _():
        if dist.get_rank() == 1:
            OpenFiles.read_into = mock.Mock(side_effect=live.UnshardError("the disk is gone."))
        with live.refused("the disk is gone"):
            load_hf(live.mcore.build_model(CONFIG), CONFIG, out)
