"""What the stream promises to a job that calls it at every step."""

import gc
import subprocess
import sys
import weakref
from unittest import mock

import pytest

from support.families import TINY
from unshard.registry import get_weight_saver, iter_hf_weights, load_hf, save_hf

pytestmark = pytest.mark.slow

CASE = "megatron-dist-deepseekv3-ep2"


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def test_importing_the_registry_imports_neither_torch_nor_megatron():
    code = (
        "import sys, unshard.registry as r; r.get_weight_saver('qwen2'); "
        "r.get_weight_loader('llama'); print({'torch', 'megatron'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_any_bucket_size_and_any_receivers_give_the_same_tensors(live, out):
    import torch.distributed as dist

    @live.on_ranks(4, tp=2, ep=2, etp=1)
    def _():
        models, wanted = live.load_case(CASE), live.expected(CASE)
        config = live.mcore.case_config(CASE)
        for size in (1500, "1GiB"):
            live.assert_exports(models, config, wanted, out, bucket_size=size)
        for ranks, receivers in (3, [3]), ([2, 1], [1, 2]), (range(3), [0, 1, 2]):
            found = list(iter_hf_weights(models, config, ranks=ranks, bucket_size="10KB"))
            assert len(found) == len(dict(found))
            live.assert_equal(dict(found), wanted if dist.get_rank() in receivers else {})


def test_large_pieces_and_blocks_of_one_tensor_arrive_in_place(live, out):
    config = TINY["qwen3"] | {"hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 2}
    reference = live.hf_model(config)
    reference.save_pretrained(out / "hf")

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        models = live.mcore.build_model(config)
        load_hf(models, config, out / "hf")
        live.assert_logits(reference, live.mcore.logits(models, live.TOKENS))
        for size in ("1MB", "100MB"):
            wanted = reference.state_dict()
            live.assert_exports(models, config, wanted, out / "back", bucket_size=size)


def test_a_cast_rounds_as_torch_does_and_spares_the_router(live):
    import torch

    config = TINY["deepseek_v3"]

    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(config)
        exact = dict(iter_hf_weights(models, config))
        for dtype in (torch.bfloat16, torch.float16):
            wanted = {n: t if ".gate." in n else t.to(dtype) for n, t in exact.items()}
            found = iter_hf_weights(models, config, dtype=dtype, bucket_size="4KB")
            live.assert_equal(dict(found), wanted)


@pytest.mark.parametrize("tp", [1, 2])
def test_tensors_alias_nothing_and_parameters_do_not_change(live, tp, out):
    import torch

    @live.on_ranks(tp, tp=tp)
    def _():
        (model,) = live.mcore.wrap(live.random_model(live.TIED), "ddp")
        before = live.snapshot([model])
        tensors = [tensor for _, tensor in iter_hf_weights(model, live.TIED)]
        tensors += get_weight_saver("qwen2")(model, live.TIED, torch.float32).values()
        save_hf(model, live.TIED, out)
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
        for tensor in tensors:
            assert tensor.is_contiguous() and not tensor.requires_grad
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
            tensor.zero_()
        live.assert_equal(live.snapshot([model]), before)


def test_the_plan_is_made_once_sees_new_values_and_holds_no_tensors(live):
    import torch.distributed as dist
    from torch.multiprocessing.reductions import StorageWeakRef

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        models = live.random_model(live.TIED)
        first = dict(iter_hf_weights(models, live.TIED))
        storages = [StorageWeakRef(p.untyped_storage()) for p in models[0].parameters()]
        for parameter in models[0].parameters():
            parameter.data = parameter.data * 2  # New memory, as after an offload.
        assert all(storage.expired() for storage in storages)
        with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError):
            second = dict(iter_hf_weights(models, live.TIED))
        live.assert_equal(second, {name: tensor * 2 for name, tensor in first.items()})

        models[0].bfloat16()
        third = dict(iter_hf_weights(models, live.TIED))
        live.assert_equal(third, {name: tensor.bfloat16() for name, tensor in second.items()})
        model = weakref.ref(models.pop())
        gc.collect()
        assert model() is None


def test_each_shard_travels_once_to_each_rank_that_lacks_it(live):
    import torch.distributed as dist

    config = TINY["llama"]

    @live.on_ranks(4, tp=2)
    def traffic():
        models = live.random_model(config)
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batch:
            saved = get_weight_saver("llama")(models, config, None)
        posts = [post for call in batch.call_args_list for post in call.args[0]]
        sharded = sum(tensor.nbytes for name, tensor in saved.items() if "norm" not in name)
        return [post.tensor.nbytes for post in posts if post.op is dist.isend], sharded

    sent = [size for sizes, _ in traffic for size in sizes]
    assert sent == [traffic[0][1] // 2]


def test_extra_memory_stays_within_two_buckets_and_the_largest_tensor(live, out):
    import torch
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    config = TINY["mixtral"] | {"intermediate_size": 128, "vocab_size": 400, "num_hidden_layers": 2}
    bucket, largest = 60_000, 400 * 32 * 4

    class Meter(TorchDispatchMode):
        """The most bytes that were ever alive in storages that an operation made."""

        peak, sizes = 0, None

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                given = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
                storage = result.untyped_storage()
                if all(t.untyped_storage() is not storage for t in given):
                    self.sizes = {s: n for s, n in (self.sizes or {}).items() if not s.expired()}
                    self.sizes[StorageWeakRef(storage)] = storage.nbytes()
                    self.peak = max(self.peak, sum(self.sizes.values()))
            return result

    @live.on_ranks(4, tp=2, pp=2, ep=2, etp=1)
    def _():
        models = live.random_model(config)
        for dtype in (None, "bfloat16"):
            options = {"bucket_size": bucket, "dtype": dtype}
            with Meter() as streaming:
                for _ in iter_hf_weights(models, config, **options):
                    pass
            with Meter() as saving:
                save_hf(models, config, out, max_shard_size="60KB", overwrite=True, **options)
            for meter in (streaming, saving):
                assert bucket / 10 < meter.peak <= 2 * bucket + largest


def test_a_pending_parameter_gather_is_finished_first(live):
    import torch

    config = TINY["llama"]
    batch = torch.arange(32).view(4, 8)

    @live.on_ranks(2)
    def _():
        runs = []
        for overlap in (False, True):
            settings = {"overlap_param_gather": overlap, "overlap_grad_reduce": overlap}
            models, optimizer, _ = live.mcore.make_optimizer(live.random_model(config), **settings)
            exports = []
            for _ in range(2):
                live.mcore.train_step(models, optimizer, batch)
                exports.append(dict(iter_hf_weights(models, config)))
            runs.append(exports)
        for plain, overlapped in zip(*runs):
            torch.testing.assert_close(overlapped, plain, atol=1e-4, rtol=0)
        assert not torch.equal(runs[0][0]["lm_head.weight"], runs[0][1]["lm_head.weight"])


def test_zero_centred_norms_are_written_as_scales_and_loaded_back(live, out):
    config = TINY["qwen3"]

    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(config)
        stored, before = dict(iter_hf_weights(models, config)), live.snapshot(models)
        models[0].config.layernorm_zero_centered_gamma = True
        with live.warns_on_rank_zero("zero-centred"):
            save_hf(models, config, out)
        wanted = {name: t + 1 if "norm" in name else t for name, t in stored.items()}
        live.assert_equal(live.read_folder(out), wanted)
        load_hf(live.mcore.randomize(models, 1), config, out)
        live.torch.testing.assert_close(live.snapshot(models), before)


@pytest.mark.parametrize(
    ("backends", "device"),
    [("cpu:gloo,cuda:gloo", "cpu"), ("cuda:nccl", "cuda:3"), ("cpu:gloo,cuda:nccl", "cuda:3")],
)
def test_messages_are_on_the_backends_device(live, backends, device):
    import torch
    import torch.distributed as dist

    from unshard.converters.live.torch_group import TorchGroup

    @live.on_ranks(1)
    def found():
        dist.get_backend_config, torch.cuda.current_device = lambda group: backends, lambda: 3
        return str(TorchGroup().device)

    assert found == [device]
