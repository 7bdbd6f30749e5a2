"""What the stream and the loaders send and read, counted on real ranks and on simulated ones."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from support.families import TINY
from unshard.converters.tensors.dtypes import DTYPES
from unshard.registry import get_weight_loader, get_weight_saver, iter_hf_weights, load_hf

pytestmark = pytest.mark.slow

MOE = TINY["qwen3_moe"] | {"num_hidden_layers": 2, "num_experts": 8}
WIDE = TINY["llama"] | {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


@contextmanager
def counted():
    """This rank's calls: each broadcast's root and size, and each batch's `(kind, peer)` pairs."""
    import torch.distributed as dist

    calls = SimpleNamespace(broadcasts=[], batches=[])
    broadcast, batch = dist.broadcast, dist.batch_isend_irecv

    def count_broadcast(tensor, root, **options):
        calls.broadcasts.append((root, tensor.nbytes))
        return broadcast(tensor, root, **options)

    def count_batch(posts):
        calls.batches.append([(post.op.__name__, post.peer) for post in posts])
        return batch(posts)

    with (
        mock.patch.multiple(dist, broadcast=count_broadcast, batch_isend_irecv=count_batch),
        # It pads every rank's object to the largest, on the GPU.
        mock.patch.object(dist, "all_gather_object", side_effect=AssertionError),
    ):
        yield calls


def simulated(config, layout, bucket_size, **options):
    from unshard.converters.live.stream import stream_schedule

    plan, everyone = layout.plan(config, **options), tuple(range(layout.world))
    return plan.hf, stream_schedule(plan, plan.replica_groups, everyone, 0, bucket_size)


def test_all_ranks_get_the_model_for_one_broadcast_of_it_as_the_simulation_says(live):
    import torch

    from support.simulated_job import Layout

    @live.on_ranks(8, tp=2, pp=2, ep=2, etp=1)
    def ranks():
        models = live.random_model(MOE, dtype=torch.bfloat16)
        with counted() as calls:
            size = sum(t.nbytes for _, t in iter_hf_weights(models, MOE, bucket_size=9000))
        return calls.broadcasts, calls.batches, size

    _, buckets = simulated(MOE, Layout(8, tp=2, pp=2, ep=2), 9000)
    foreseen = [(m.sender, m.nbytes) for bucket in buckets for m in bucket.messages.values()]
    for broadcasts, batches, size in ranks:
        assert not batches
        assert size <= sum(nbytes for _, nbytes in broadcasts) < 1.01 * size
        assert broadcasts == foreseen
    assert len({root for root, _ in foreseen}) == 8


def test_traffic_and_descriptions_do_not_grow_with_the_job():
    from support.simulated_job import DEEPSEEK_V3, Layout, pairs, sent_by_rank

    config, descriptions = DEEPSEEK_V3 | {"num_hidden_layers": 4}, []
    for world in (16, 1024):
        layout = Layout(world, tp=2, pp=2, ep=8)
        plan, buckets = simulated(config, layout, 128 << 20)
        assert sum(sum(sent_by_rank(bucket).values()) for bucket in buckets) < 1.001 * plan.size
        assert not pairs(buckets)
        descriptions.append({text for _, text in layout.ranks(config)})
    assert descriptions[0] == descriptions[1]


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"dtype": DTYPES["float16"]}])
def test_32_ranks_share_the_arithmetic(options):
    from support.simulated_job import QWEN3_235B, Layout, critical_share

    config = QWEN3_235B | {"num_hidden_layers": 2}
    _, buckets = simulated(config, Layout(32, tp=4, pp=2, ep=16), 128 << 20, **options)
    assert 1 / 32 <= critical_share(buckets) <= 0.15


def test_a_batch_has_one_message_for_each_peer_and_no_plan_is_gathered(live):
    @live.on_ranks(3, pp=3)
    def _():
        config = WIDE | {"num_hidden_layers": 3}
        models = live.random_model(config)
        with counted() as calls:
            state = get_weight_saver("llama")(models, config, None)
            get_weight_loader("llama")(state, models, config, None)
        assert len(calls.batches) > 4
        assert all(len(batch) == len(set(batch)) for batch in calls.batches)


def test_the_next_bucket_is_on_its_way_when_the_reader_gets_this_one(live):
    @live.on_ranks(4, tp=2, pp=2)
    def _():
        models, read, ahead = live.random_model(MOE), 0, []
        with counted() as calls:
            for _, tensor in iter_hf_weights(models, MOE, bucket_size=30_000):
                read += tensor.nbytes
                ahead.append((read, sum(size for _, size in calls.broadcasts)))
        assert all(posted > so_far for so_far, posted in ahead if so_far < read - 20_000)
        assert all(posted < so_far + 45_000 for so_far, posted in ahead)


def test_ranks_that_hold_whole_blocks_send_their_codes(live):
    import torch

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        models = live.random_model(WIDE, dtype=torch.bfloat16)
        for scheme in ("fp8", "int4"):
            with counted() as calls:
                size = sum(t.nbytes for _, t in iter_hf_weights(models, WIDE, quantize=scheme))
            assert sum(nbytes for _, nbytes in calls.broadcasts) < 1.01 * size


def test_load_hf_reads_each_byte_once_at_tp4(live, out):
    from unshard.converters.reading.open_files import OpenFiles

    reference = live.hf_model(WIDE)
    reference.save_pretrained(out)

    @live.on_ranks(4, tp=4)
    def ratios():
        (model,) = live.mcore.build_model(WIDE)
        real = OpenFiles.read_into
        with mock.patch.object(OpenFiles, "read_into", autospec=True, side_effect=real) as reads:
            load_hf(model, WIDE, out)
        live.assert_logits(reference, live.mcore.logits([model], live.TOKENS))
        kept = sum(parameter.nbytes for parameter in model.parameters())
        return sum(call.args[3].nbytes for call in reads.call_args_list) / kept

    assert all(1 <= ratio < 1.02 for ratio in ratios), ratios
