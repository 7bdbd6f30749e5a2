"""An export is the model that the job has trained, and leaves the training as it was."""

from itertools import product
from unittest import mock

import pytest

from support.corpus import edit_json, read_json
from support.families import TINY
from unshard.registry import (
    WeightDeltas,
    get_weight_loader,
    get_weight_saver,
    iter_hf_weights,
    list_hf_weights,
    load_hf,
    save_hf,
)

pytestmark = pytest.mark.slow

CONFIG = TINY["qwen2"] | {"num_hidden_layers": 2}
OVERLAP = {"overlap_param_gather": True, "overlap_grad_reduce": True}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def test_an_overlapped_gather_is_finished_and_leaves_no_trace(live):
    import torch

    batch = torch.arange(16).view(2, 8)

    def train(export):
        """Take two steps, and export before and after each of the optimizer's."""
        bare = live.random_model(CONFIG, dtype=torch.bfloat16)
        wrapped, optimizer, _ = live.mcore.make_optimizer(bare, **OVERLAP)
        step, losses, exports = optimizer.step, [], []
        optimizer.step = lambda: (exports.append(export(bare, optimizer)), step())[1]
        for _ in range(2):
            losses.append(live.mcore.train_step(wrapped, optimizer, batch))
            exports.append(export(bare, optimizer))
        wrapped[0].start_param_sync(force_sync=True)
        return losses, exports, dict(iter_hf_weights(wrapped, CONFIG)), (wrapped, optimizer)

    @live.on_ranks(2)
    def _():
        losses, _, last, _ = train(lambda *_: None)
        same, exports, _, job = train(lambda bare, _: dict(iter_hf_weights(bare, CONFIG)))
        assert same == losses
        live.assert_equal(exports[-1], last)
        live.assert_equal(exports[1], exports[2])

        # Without its hooks, only the optimizer leads from a bare chunk to its wrapper.
        wrapped, optimizer = job
        optimizer.step = type(optimizer).step.__get__(optimizer)
        live.mcore.train_step(wrapped, optimizer, batch)
        wrapped[0].disable_forward_pre_hook(param_sync=False)
        bare = live.mcore.unwrap(wrapped)
        with live.refused("copies of", "optimizer="):
            iter_hf_weights(bare, CONFIG)
        found = dict(iter_hf_weights(bare, CONFIG, optimizer=optimizer))
        live.assert_equal(found, dict(iter_hf_weights(wrapped, CONFIG)))


def test_a_gather_through_the_gradients_buffer_keeps_the_gradients(live):
    @live.on_ranks(2)
    def _():
        models, optimizer, _ = live.mcore.make_optimizer(live.random_model(CONFIG), **OVERLAP)
        models[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag = True
        # megatron-core has this method from 0.18, and it begins by zeroing the buffer.
        refill = mock.Mock(side_effect=models[0].zero_grad_buffer)
        optimizer.prepare_model_params_for_param_sync = refill
        gradients = models[0].buffers[0].grad_data.normal_()
        before = gradients.clone()
        dict(iter_hf_weights(models, CONFIG, optimizer=optimizer))
        refill.assert_called_once()
        assert models[0].buffers[0].buckets[0].grad_data.equal(before)


def test_copies_that_differ_are_refused_or_read_from_the_first(live, out):
    import torch
    import torch.distributed as dist

    def swap_rows(weight):
        weight[[0, 1]] = weight[[1, 0]]

    def move_one_bit_each_way(weight):
        weight.view(torch.int32).view(-1)[[0, 2]] += torch.tensor([1, -1], dtype=torch.int32)

    def flip_two_signs(weight):
        weight.view(-1)[[1, 3]] *= -1

    faults = [
        (3, "layers.1.mlp.linear_fc2", swap_rows),  # A data-parallel copy of the second TP shard.
        (2, "layers.0.self_attention.linear_qkv", move_one_bit_each_way),
        (1, "final_layernorm", flip_two_signs),  # TP ranks hold copies of a norm.
    ]

    @live.on_ranks(4, tp=2)
    def _():
        for rank, module, spoil in faults:
            models = live.random_model(CONFIG)
            wanted = dict(iter_hf_weights(models, CONFIG))
            if dist.get_rank() == rank:
                spoil(models[0].decoder.get_submodule(module).weight.data)
            for export in (iter_hf_weights, WeightDeltas, lambda *both: save_hf(*both, out)):
                with live.refused(module, "allow_mismatch"):
                    export(models, CONFIG)
            with live.warns_on_rank_zero("first copy"):
                live.assert_equal(
                    dict(iter_hf_weights(models, CONFIG, allow_mismatch=True)), wanted
                )
        assert not out.exists()


def test_a_tied_head_that_drifts_needs_allow_mismatch_and_is_then_written(live, out):
    config = CONFIG | {"tie_word_embeddings": True}

    @live.on_ranks(2, pp=2)
    def logits():
        (model,) = live.random_model(config)
        assert "lm_head.weight" not in dict(iter_hf_weights(model, config))
        if model.post_process:
            model.output_layer.weight.data[7] += 1
        with live.refused("its two copies differ", "allow_mismatch"):
            iter_hf_weights(model, config)
        with live.warns_on_rank_zero("drifted apart"):
            save_hf(model, config, out, allow_mismatch=True)
        return live.mcore.logits([model], live.TOKENS)

    live.assert_logits(live.from_pretrained(out), logits[0])


def test_a_config_that_contradicts_the_model_is_refused_at_every_call(live, out):
    import torch

    wrong, source = CONFIG | {"rope_theta": 7.0}, out / "source"
    live.hf_model(CONFIG).save_pretrained(source)
    state = live.read_folder(source)
    calls = [
        lambda models, **flag: dict(iter_hf_weights(models, wrong, **flag)),
        lambda models, **flag: list_hf_weights(models, wrong, **flag),
        lambda models, **flag: save_hf(models, wrong, out / "saved", **flag),
        lambda models, **flag: WeightDeltas(models, wrong, **flag),
        lambda models, **flag: get_weight_saver("qwen2", **flag)(models, wrong, torch.float32),
        lambda models, **flag: get_weight_loader("qwen2", **flag)(state, models, wrong, None),
        lambda models, **flag: load_hf(models, wrong, source, **flag),
    ]

    @live.on_ranks(1)
    def _():
        for call in calls:
            models = live.random_model(CONFIG)
            for _ in range(2):
                with live.refused("rope_theta is 7.0", "allow_mismatch=True"):
                    call(models)
            call(models, allow_mismatch=True)


def test_rope_scaling_is_read_from_the_models_own_frequencies(live):
    import torch
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    from unshard.registry.api.live.check_config import check_config

    config = TINY["llama"] | {"num_hidden_layers": 1, "rope_theta": 5e5, "head_dim": 32}
    config["max_position_embeddings"], length = 1 << 15, {"original_max_position_embeddings": 8192}
    llama3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **length}
    scalings = {
        "none": None,
        "llama3": llama3 | {"factor": 8.0},
        "llama3-32": llama3 | {"factor": 32.0},
        "linear": {"rope_type": "linear", "factor": 4.0},
        "yarn": {"rope_type": "yarn", "factor": 4.0, **length},
    }
    configs = {name: config | {"rope_scaling": scaling} for name, scaling in scalings.items()}
    yarn = ROPE_INIT_FUNCTIONS["yarn"](live.hf_config(configs["yarn"]), "cpu")[0]
    cases = [
        ({}, ["none", "linear", "yarn"]),
        ({"rope_scaling": True}, ["llama3"]),
        ({"rope_scaling": True, "rope_scaling_factor": 32.0}, ["llama3-32"]),
        ({"seq_len_interpolation_factor": 4.0}, ["linear"]),
    ]

    @live.on_ranks(1)
    def _():
        (model,) = live.random_model(config)
        for keywords, agreeing in cases:
            rotary = model.rotary_pos_emb = RotaryEmbedding(32, 1.0, rotary_base=5e5, **keywords)
            for name in configs.keys() - agreeing:
                for call in (iter_hf_weights, check_config):
                    with live.refused("rope_scaling", "the model's RoPE is", "allow_mismatch"):
                        call(model, configs[name])
            table = rotary.inv_freq
            for dtype, name in product((torch.float32, torch.bfloat16, torch.float16), agreeing):
                rotary.inv_freq = table.to(dtype)
                list_hf_weights(model, configs[name])
        # A trainer may put in a table that transformers made.
        rotary.inv_freq, rotary.seq_len_interpolation_factor = yarn, None
        list_hf_weights(model, configs["yarn"])
        with live.refused("scaled otherwise"):
            list_hf_weights(model, configs["none"])


def test_the_runs_routing_is_written_but_cannot_be_streamed(live, out):
    config = TINY["deepseek_v3"] | {"num_hidden_layers": 2}
    given = config | {"routed_scaling_factor": 1.5}

    @live.on_ranks(1)
    def _():
        models = live.random_model(config)
        with live.refused("scaling_factor is 2.5"):
            iter_hf_weights(models, given)
        save_hf(models, given, out)
        assert read_json(out / "config.json")["routed_scaling_factor"] == 2.5
        edit_json(out / "config.json", routed_scaling_factor=1.5)
        load_hf(models, given, out)
        with live.refused("scaling_factor is 2.5"):
            load_hf(models, config, out)


def test_a_source_may_differ_only_in_its_context(live, out):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    for name, fields in [("short", {}), ("gelu", {"hidden_act": "gelu"})]:
        live.hf_model(CONFIG).save_pretrained(out / name)
        edit_json(out / name / "config.json", **fields)

    @live.on_ranks(1)
    def _():
        longer = CONFIG | {"rope_scaling": yarn, "max_position_embeddings": 256}
        for config in (longer, CONFIG):
            load_hf(live.mcore.build_model(longer), config, out / "short")
        models = live.random_model(CONFIG)
        before = live.snapshot(models)
        with live.refused("gelu", "allow_mismatch"):
            load_hf(models, CONFIG, out / "gelu")
        live.assert_equal(live.snapshot(models), before)
        load_hf(models, CONFIG, out / "gelu", allow_mismatch=True)
        live.assert_equal(dict(iter_hf_weights(models, CONFIG)), live.read_folder(out / "gelu"))


def test_a_trained_bias_is_dropped_only_on_request(live, out):
    @live.on_ranks(2, pp=2)
    def _():
        critic = live.random_model(CONFIG, value_head=True)
        with live.refused("trained bias", "allow_lossy=True"):
            iter_hf_weights(critic, CONFIG, head="sequence")
        kept = dict(iter_hf_weights(critic, CONFIG, head="sequence", allow_lossy=True))
        assert "score.weight" in kept and "score.bias" not in kept

        save_hf(critic, CONFIG, out)
        without_bias = live.random_model(CONFIG, value_head=True, value_bias=False)
        with live.refused("trained bias", "allow_lossy=True"):
            load_hf(without_bias, CONFIG, out)
        # A head with no bias is written with a bias of zero, which may be dropped.
        save_hf(without_bias, CONFIG, out, overwrite=True, head="token")
        load_hf(without_bias, CONFIG, out)


def test_the_managers_check_reads_no_parameter(live):
    from unshard.registry.api.live.check_config import check_config

    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(CONFIG)
        for parameter in models[0].parameters():
            parameter.untyped_storage().resize_(0)
        for exports in (False, True):
            check_config(models, CONFIG, exports=exports)
            with live.refused("rms_norm_eps"):
                check_config(models, CONFIG | {"rms_norm_eps": 0.1}, exports=exports)
        check_config(models, CONFIG | {"model_type": "unheard_of", "architectures": None})
        assert len(list_hf_weights(models, CONFIG)) == 27
