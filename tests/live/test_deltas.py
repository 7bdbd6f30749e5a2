"""The changes that `WeightDeltas` gives rebuild the full stream, bit for bit."""

from functools import partial
from importlib import import_module
from itertools import islice, product
from unittest import mock

import pytest

from support.families import TINY
from unshard.registry import UnshardError, WeightDeltas, iter_hf_weights

pytestmark = pytest.mark.slow

MOE = TINY["qwen3_moe"] | {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def changed_bits(before, after):
    """Count the elements whose bits differ."""
    import torch

    def elements(tensor):
        return tensor.reshape(-1).view(torch.uint8).view(tensor.numel(), -1)

    return sum(int((elements(before[n]) != elements(t)).any(1).sum()) for n, t in after.items())


def follow(live, model, config, step, out, *choices):
    """Take three steps, and follow them with each set of options.

    The first set is also followed by patch files, and in small buckets by the last rank alone.
    """
    import torch.distributed as dist

    watchers = [WeightDeltas(model, config, **options) for options in choices]
    copies = [dict(iter_hf_weights(model, config, **options)) for options in choices]
    last, start = dist.get_world_size() - 1, copies[0]
    lagging = WeightDeltas(model, config, ranks=last, bucket_size="32KB", **choices[0])
    for _ in range(3):
        step()
        for number, (deltas, options) in enumerate(zip(watchers, choices)):
            changes, before = list(deltas.changes()), copies[number]
            copies[number] = wanted = dict(iter_hf_weights(model, config, **options))
            live.assert_same_bits(live.patched(before, changes), wanted)
            assert 0 < sum(len(c.indices) for c in changes) == changed_bits(before, wanted)
            deltas.commit()
    assert not list(watchers[0].changes())
    changes = list(lagging.changes())
    wanted = copies[0] if dist.get_rank() == last else start
    live.assert_same_bits(live.patched(start, changes), wanted)
    live.assert_same_bits(live.patched(start, live.read_patch(lagging.write(out, 1))), copies[0])


@pytest.mark.parametrize("job", ["tp2-dp2", "pp2-ep2", "lora"])
def test_real_steps_under_megatron(live, job, out):
    import torch

    from support.lora_modules import add_lora

    config, world, layout, choices = {
        "tp2-dp2": (live.TIED | {"num_hidden_layers": 1}, 4, {"tp": 2}, [{}, {"dtype": "float16"}]),
        "pp2-ep2": (MOE, 4, {"pp": 2, "ep": 2}, [{}]),
        "lora": (TINY["qwen3"] | {"num_hidden_layers": 1}, 2, {"tp": 2}, [{}, {"quantize": "fp8"}]),
    }[job]

    @live.on_ranks(world, **layout)
    def _():
        bare = live.random_model(config, dtype=torch.bfloat16)
        bare = add_lora(bare) if job == "lora" else bare
        overlap = dict.fromkeys(["overlap_param_gather", "overlap_grad_reduce"], job == "tp2-dp2")
        models, optimizer, _ = live.mcore.make_optimizer(bare, lr=1e-4, **overlap)
        batch = torch.arange(32).view(4, 8)
        step = partial(live.mcore.train_step, models, optimizer, batch)
        follow(live, models, config, step, out, *choices)


@pytest.mark.parametrize("job", ["moe", "hybrid-lora"])
def test_real_steps_under_fsdp2(live, job, out):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    from support import fsdp, hf_models
    from support.ranks import run_ranks

    import_module("peft")  # So that the ranks inherit it.

    def rank():
        if job == "moe":
            model = fsdp.sharded(hf_models.tiny("qwen3_moe", num_hidden_layers=1).train())
            choices = {"dtype": "bfloat16"}, {"quantize": "fp8"}
        else:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
            base = hf_models.tiny("qwen2", num_hidden_layers=1)
            model, choices = fsdp.sharded(hf_models.adapted(base).train(), mesh), [{}]
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

        def step():
            model(hf_models.IDS, labels=hf_models.IDS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        follow(live, model, model.config, step, out, *choices)

    run_ranks(3 if job == "moe" else 4, rank)


def test_nvfp4_follows_each_matrixs_largest_value(live, out):
    from support import fsdp, hf_models
    from support.ranks import run_ranks
    from unshard.registry import convert, save_hf

    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "head_dim": 8}
    model = hf_models.tiny("llama", **sizes).bfloat16()
    model.save_pretrained(out / "plain")
    convert(out / "plain", out / "converted", quantize="nvfp4")

    def rank():
        fsdp.sharded(model)
        save_hf(model, model.config, out / "saved", quantize="nvfp4")
        live.assert_same_bits(live.read_folder(out / "saved"), live.read_folder(out / "converted"))

        def step():
            model.model.layers[0].mlp.up_proj.weight.to_local().data.mul_(2)

        follow(live, model, model.config, step, out, {"quantize": "nvfp4"})

    run_ranks(2, rank)


def test_a_failed_send_loses_nothing(live):
    from support import hf_models

    model = hf_models.tiny("qwen2")
    norm, head = model.model.norm.weight.data, model.lm_head.weight.data
    norm[:3] = 0.0
    deltas, server = WeightDeltas(model, model.config), dict(iter_hf_weights(model, model.config))
    # Bits count, not values: the two zeros differ, and a NaN equals itself.
    norm[0], norm[1], norm[2], head[1, 2] = -0.0, float("nan"), 5.0, 7.0
    changes = deltas.changes()
    server = live.patched(server, [next(changes)])
    del changes
    with pytest.raises(UnshardError, match="not read or written to their end"):
        deltas.commit()
    norm[2] = 0.0  # This is the baseline's value again, but the server has 5.
    changes = list(deltas.changes())
    assert [(c.name, c.indices.tolist()) for c in changes] == [
        ("model.norm.weight", [0, 1, 2]),
        ("lm_head.weight", [34]),
    ]
    server = live.patched(server, changes)
    head[0, 0] += 1  # This came after the changes were taken, so the commit must not swallow it.
    deltas.commit()
    deltas.commit()
    ((name, _, indices, _),) = changes = list(deltas.changes())
    assert (name, indices.tolist()) == ("lm_head.weight", [0])
    live.assert_same_bits(live.patched(server, changes), model.state_dict())

    model.bfloat16()
    with pytest.raises(UnshardError, match="make a new WeightDeltas"):
        deltas.changes()


def test_a_send_that_fails_on_one_rank_is_made_again_by_all(live):
    import torch.distributed as dist

    from support import fsdp, hf_models
    from support.ranks import run_ranks

    def rank():
        model = fsdp.sharded(hf_models.tiny("qwen2", num_hidden_layers=1))
        server = dict(iter_hf_weights(model, model.config))

        def step():
            for parameter in model.parameters():
                parameter.to_local().data.add_(1)

        def received():
            return {} if dist.get_rank() else server

        def sync(deltas, failing=None):
            changes = deltas.changes()
            for number, change in enumerate(changes):
                if number == failing:
                    raise ConnectionError
                server.update(live.patched(server, [change]))
            deltas.commit()

        for size, failing in product(("20KB", "128MB"), (1, len(server) - 1)):
            deltas = WeightDeltas(model, model.config, ranks=0, bucket_size=size)
            step()
            # The traceback keeps the iterator open, as it does for a retry inside `except`.
            with pytest.raises(UnshardError if dist.get_rank() else ConnectionError) as _kept:
                sync(deltas, failing)
            sync(deltas)
            live.assert_same_bits(dict(iter_hf_weights(model, model.config, ranks=0)), received())

        # A reader may take every change and never ask for more, or all may leave early.
        step()
        changes = deltas.changes()
        assert len(list(islice(changes, len(server)))) == len(received())
        live.assert_in_step()
        deltas.commit()
        deltas = WeightDeltas(model, model.config)
        step()
        next(changes := deltas.changes())
        live.assert_in_step()
        with live.refused("not read or written to their end"):
            deltas.commit()

    run_ranks(2, rank)


def test_no_bit_of_a_merge_depends_on_how_the_matrix_is_cut():
    import torch

    from unshard.converters.live.torch_math import TorchMath

    torch.manual_seed(0)
    multiply = TorchMath().product
    for rank in 1, 16, 300:
        left, right = torch.randn(37, rank) * torch.randn(37, 1).exp(), torch.randn(rank, 53)
        left[5] = 0
        whole, order = multiply(left, right), torch.randperm(rank)
        assert torch.equal(multiply(left[:, order], right[order]), whole)
        assert torch.equal(multiply(left[3:4], right[:, 7:20]), whole[3:4, 7:20])
        exact = left.double() @ right.double()
        assert (whole - exact).norm() < 1e-6 * exact.norm()


def test_a_patch_is_written_once_and_whole_or_not_at_all(live, out):
    import fsspec

    from support import hf_models
    from unshard.converters.writers.new_files import DiskFile

    model = hf_models.tiny("deepseek_v3").bfloat16()
    model.model.norm.float()
    deltas, before = WeightDeltas(model, model.config), dict(iter_hf_weights(model, model.config))
    assert not list(live.read_patch(deltas.write(out, 1)))
    hf_models.scramble(model, lambda name, _: "norm" in name, seed=3)
    for version, words in (1, "a server may have applied it"), (0, "whole number"), ("2", "whole"):
        with pytest.raises(UnshardError, match=words):
            deltas.write(out, version)
    full = mock.patch.object(DiskFile, "write", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(UnshardError, match="Free some space"):
        deltas.write(out, 2)
    assert [path.name for path in out.iterdir()] == ["patch-000000000001.safetensors"]

    patch = deltas.write(out, 2)
    after = dict(iter_hf_weights(model, model.config))
    live.assert_same_bits(live.patched(before, live.read_patch(patch)), after)
    with fsspec.open(str(deltas.write(f"memory://{out.parent.name}", 2))) as uploaded:
        assert uploaded.read() == patch.read_bytes()


def test_one_percent_of_the_values_costs_under_four_percent_of_the_bytes(live):
    import torch
    import torch.distributed as dist

    from support import fsdp, hf_models
    from support.ranks import run_ranks

    def rank():
        model = fsdp.sharded(hf_models.tiny("llama", hidden_size=256, intermediate_size=512))
        deltas, size, sent = WeightDeltas(model, model.config, dtype="bfloat16"), 0, []
        for parameter in model.parameters():
            parameter.to_local().data.view(-1)[::100] += 1
            size += 2 * parameter.numel()

        def counting(real):
            def call(*args, **options):
                sent.extend(a.nbytes for a in args if isinstance(a, torch.Tensor))
                return real(*args, **options)

            return call

        calls = {name: counting(getattr(dist, name)) for name in ("broadcast", "all_reduce")}
        with mock.patch.multiple(dist, **calls, P2POp=counting(dist.P2POp)):
            changed = sum(len(change.indices) for change in deltas.changes())
        assert changed >= size / 200 and 6 * changed <= sum(sent) <= 0.04 * size

    run_ranks(3, rank)
