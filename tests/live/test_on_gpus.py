"""On GPUs under NCCL, every live function gives the bytes that it gives on the CPU.

The GPUs are fake, unless `tests/live/run-on-gpus` runs this file.
"""

from unittest import mock

import pytest

from support.corpus import folder_of, read_json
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

DENSE = TINY["qwen2"] | {"num_hidden_layers": 1}
WIDE = {"hidden_size": 256, "intermediate_size": 128, "num_key_value_heads": 8}
JOBS = {
    "tp": (DENSE, {"tp": 2}, [{}, {"dtype": "float16"}]),
    "pp-tied": (DENSE | {"num_hidden_layers": 2, "tie_word_embeddings": True}, {"pp": 2}, [{}]),
    "lora": (DENSE, {"tp": 2}, [{}, {"lora": "adapter"}]),
    # A rank holds whole blocks of the attention, and half of a block of the MLP.
    "fp8": (DENSE | WIDE, {"tp": 2}, [{"quantize": "fp8"}]),
    "int4-deepseekv3": (None, {"ep": 2}, [{"quantize": "int4"}]),
    "mxfp4-gptoss": (None, {"tp": 2, "etp": 1}, [{"quantize": "mxfp4"}]),
}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


@pytest.fixture(scope="module")
def gpus():
    from support import gpus

    return gpus


@pytest.fixture
def fake(gpus):
    if gpus.REAL:
        pytest.skip("only the fake device counts its work and sees races")
    return gpus.fake_cuda


def check_exports(live, gpus, models, config, wanted, out, **options):
    import torch.distributed as dist

    size = {"bucket_size": "1MB" if "quantize" in options else "32KB"}
    streamed = dict(iter_hf_weights(models, config, **options, **size))
    assert {tensor.device for tensor in streamed.values()} == {gpus.device()}
    live.assert_same_bits(streamed, wanted)
    assert [info.name for info in list_hf_weights(models, config, **options)] == list(wanted)
    if "quantize" not in options:
        first = dict(iter_hf_weights(models, config, ranks=[0], **options))
        live.assert_same_bits(first, {} if dist.get_rank() else wanted)
    save_hf(models, config, out, max_shard_size="20KB", overwrite=True, **options, **size)
    live.assert_same_bits(live.read_folder(out), wanted)


def check_loaders_and_deltas(live, modules, models, config, out, **group):
    """Spoil the model, follow that with deltas, and load the model again in both ways."""
    import torch

    def exported():
        return dict(iter_hf_weights(models, config, lora="base", **group))

    def spoil():
        for parameter in (p for module in modules for p in module.parameters()):
            with torch.no_grad():
                getattr(parameter, "_local_tensor", parameter)[::3].neg_()

    before, family = exported(), config["model_type"]
    save_hf(models, config, out / "base", lora="base", **group)
    deltas = WeightDeltas(models, config, lora="base", bucket_size="32KB", **group)
    spoil()
    changes, spoilt = list(deltas.changes()), exported()
    assert all(change.indices.is_cuda and change.values.is_cuda for change in changes)
    live.assert_same_bits(live.patched(before, changes), spoilt)
    patch = deltas.write(out / "patches", 1)
    live.assert_same_bits(live.patched(before, live.read_patch(patch)), spoilt)
    load_hf(models, config, out / "base", **group)
    live.assert_same_bits(exported(), before)
    spoil()
    get_weight_loader(family, **group)(before, models, config, None)
    live.assert_same_bits(exported(), before)
    assert not any(
        t.is_cuda for t in get_weight_saver(family, **group)(models, config, None).values()
    )


@pytest.mark.parametrize("job", JOBS)
def test_a_megatron_model(live, gpus, job, out):
    import torch
    import torch.distributed as dist

    from support.lora_modules import add_lora

    config, layout, choices = JOBS[job]
    config = config or read_json(folder_of(f"quantised-{job}") / "source" / "config.json")

    @live.on_ranks(2, **layout)
    def _():
        models = live.random_model(config, dtype=torch.bfloat16)
        models = add_lora(models) if job == "lora" else models
        wanted = [dict(iter_hf_weights(models, config, **options)) for options in choices]
        gpus.switch(models)
        gpus.move(models)
        for number, options in enumerate(choices):
            check_exports(live, gpus, models, config, wanted[number], out / str(number), **options)
        if job == "tp":
            check_loaders_and_deltas(live, models, models, config, out)
            with live.refused("nonsense"):
                iter_hf_weights(models, config, dtype="nonsense" if dist.get_rank() else None)
        assert not gpus.fake_cuda.in_flight


def test_a_model_under_fsdp2_that_is_offloaded_and_then_not(live, gpus, out):
    from support import fsdp
    from support.ranks import run_ranks

    config = TINY["qwen3_moe"] | {"num_hidden_layers": 1}

    def rank():
        model = fsdp.sharded(live.hf_model(config))
        wanted = dict(iter_hf_weights(model, config, dtype="bfloat16"))
        group = gpus.switch(default=False)
        options = {"dtype": "bfloat16", "group": group}
        live.assert_same_bits(dict(iter_hf_weights(model, config, **options)), wanted)
        gpus.move([model.model.layers])
        live.assert_same_bits(dict(iter_hf_weights(model, config, **options)), wanted)
        gpus.move([model])
        check_exports(live, gpus, model, config, wanted, out / "cast", **options)
        check_loaders_and_deltas(live, [model], model, config, out, group=group)

    run_ranks(2, rank)


def test_the_manager_saves_and_resumes(live, gpus, out):
    from unshard.tools import CheckpointManager

    @live.on_ranks(2, tp=2)
    def _():
        models, fresh = live.random_model(DENSE), live.random_model(DENSE, seed=1)
        wanted = dict(iter_hf_weights(models, DENSE))
        gpus.switch(models + fresh)
        gpus.move(models + fresh)
        settings = {"hf_config": DENSE, "checkpoint_contents": ["model", "hf_model"]}
        CheckpointManager(model=models, **settings).save_checkpoint(out)
        live.assert_same_bits(live.read_folder(out / "huggingface"), wanted)
        CheckpointManager(model=fresh, **settings).load_checkpoint(out)
        live.assert_same_bits(dict(iter_hf_weights(fresh, DENSE)), wanted)


def test_arithmetic_makes_the_host_wait_once_a_bucket_and_memory_keeps_its_bound(live, gpus, fake):
    import torch

    config = TINY["qwen3_moe"] | {"num_hidden_layers": 1, "num_experts": 8, "hidden_size": 256}
    config |= {"moe_intermediate_size": 256, "head_dim": 16, "num_key_value_heads": 8}

    @live.on_ranks(2, ep=2)
    def _():
        models = live.random_model(config, dtype=torch.bfloat16)
        gpus.switch(models)
        gpus.move(models)
        for options in ({"quantize": "fp8"}, {"dtype": "float16"}):
            list_hf_weights(models, config, **options)
            fake.counts["syncs"] = 0
            stream = iter_hf_weights(models, config, **options)
            opening = fake.counts["syncs"]
            assert len(list(stream)) > 24
            # There is one bucket. Before it and after it, the ranks read their checks and meet.
            assert fake.counts["syncs"] - opening <= 5

            resident = fake.counts["peak"] = fake.counts["live"]
            for pair in iter_hf_weights(models, config, bucket_size=2 << 20, **options):
                del pair
            assert fake.counts["peak"] - resident <= 2 * (2 << 20) + 256 * 256 * 2


def _scratch_on_the_host(exchange, sizes):
    import torch

    return torch.empty(sum(sizes), dtype=torch.uint8).split_with_sizes(sizes)


@pytest.mark.parametrize(
    ("fault", "caught"),
    [
        ("scratch on the host", "device type cpu"),
        ("control tensor on the host", "device type cpu"),
        ("no wait", "in flight"),
        ("numpy without cpu", "can't convert cuda"),
        ("memory never written", "model.embed_tokens.weight"),
    ],
)
def test_the_fake_device_catches_a_seeded_fault(live, gpus, fake, fault, caught, out):
    from support.ranks import RankError
    from unshard.converters.live import exchange, save, torch_group

    send, deliver = exchange.Exchange._send, exchange.Exchange._deliver

    def without_own_pieces(self, flight, sink):
        flight.bucket.own.clear()
        deliver(self, flight, sink)

    seeds = {
        "scratch on the host": (exchange.Exchange, "_rooms", _scratch_on_the_host),
        "control tensor on the host": (torch_group, "_backend_device", lambda group: "cpu"),
        "no wait": (exchange.Exchange, "_send", lambda self, flight: send(self, flight) and []),
        "numpy without cpu": (save._Files, "take", lambda self, n, box, block: block.numpy()),
        "memory never written": (exchange.Exchange, "_deliver", without_own_pieces),
    }
    with pytest.raises(RankError, match=caught):

        @live.on_ranks(2, tp=2)
        def _():
            models = live.random_model(DENSE)
            wanted = dict(iter_hf_weights(models, DENSE))
            gpus.switch(models)
            gpus.move(models)
            with mock.patch.object(*seeds[fault]):
                save_hf(models, DENSE, out)
            live.assert_same_bits(live.read_folder(out), wanted)
