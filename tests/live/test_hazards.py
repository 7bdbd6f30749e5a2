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
