"""A fault on one rank is raised on all of them, and leaves them in step."""

import resource
import signal

import pytest

from support.corpus import snapshot
from support.families import TINY
from unshard.registry import UnshardError, get_weight_saver, iter_hf_weights, save_hf

pytestmark = pytest.mark.slow

CONFIG = TINY["qwen2"]


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def all_refuse(live, models, config, path, *words):
    with live.refused(*words):
        get_weight_saver("qwen2")(models, config, None)
    with live.refused(*words):
        iter_hf_weights(models, config)
    with live.refused(*words):
        save_hf(models, config, path)
    assert not path.exists()


def test_an_unknown_architecture_is_a_value_error_at_once():
    with pytest.raises(ValueError, match="qwen2"):
        get_weight_saver("qwen22")


def test_a_megatron_model_outside_a_job_is_refused(live):
    import torch.distributed as dist

    @live.on_ranks(1)
    def _():
        models = live.random_model(CONFIG)
        dist.destroy_process_group()
        with pytest.raises(UnshardError, match="not initialised"):
            iter_hf_weights(models, CONFIG)


def test_a_wrong_config_on_one_rank_or_on_all(live, out):
    import torch.distributed as dist

    faults = [
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_attention_heads": 4, "num_key_value_heads": 1}, "num_attention_heads"),
        ({"num_hidden_layers": 6}, "num_hidden_layers"),
        ({"intermediate_size": 48}, "48"),
        ({"vocab_size": 9000}, "9000"),
        ({"rope_theta": 7.0}, "rope_theta"),
    ]

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        models, odd = live.random_model(CONFIG), dist.get_rank() == 2
        wanted = dict(iter_hf_weights(models, CONFIG))
        for change, word in faults:
            all_refuse(live, models, CONFIG | change if odd else CONFIG, out, "rank 2" * (not odd))
            all_refuse(live, models, CONFIG | change, out, word)
        for change in ({"max_position_embeddings": 48}, {"eos_token_id": 7}):
            all_refuse(live, models, CONFIG | change if odd else CONFIG, out, "different")
        all_refuse(live, models, out / "nowhere" if odd else CONFIG, out, "config.json")
        all_refuse(live, live.mcore.build_model(CONFIG, vocab=9000), CONFIG, out, "9000 rows")
        live.assert_equal(dict(iter_hf_weights(models, CONFIG)), wanted)


def test_wrong_or_unequal_arguments(live, out):
    import torch.distributed as dist

    @live.on_ranks(2, tp=2)
    def _():
        models, rank = live.random_model(CONFIG), dist.get_rank()
        for options, word in [
            ({"ranks": rank}, "different"),
            ({"bucket_size": 1000 + rank}, "different"),
            ({"dtype": "bfloat16" if rank else None}, "different"),
            ({"ranks": [2]}, "below 2"),
            ({"ranks": []}, "one or more"),
            ({"bucket_size": "big" if rank else 100}, "not a size"),
            ({"dtype": "int8"}, "int8"),
            ({"lora": "adapter"}, "has no adapters"),
            ({"lora": "both"}, "merge, base, adapter"),
            ({"head": "token"}, "no value head"),
            ({"arch": "llama"}, "bias"),
        ]:
            with live.refused(word):
                iter_hf_weights(models, CONFIG, **options)
        with live.refused("no value head"):
            get_weight_saver("qwen2")(models, CONFIG, None, is_value_model=True)
        with live.refused("a head of its own"):
            get_weight_saver("qwen2")(models, CONFIG, None, tie_word_embeddings=True)
        with live.refused("different"):
            save_hf(models, CONFIG, out, rank0_only=bool(rank), max_shard_size="20KB")
        all_refuse(live, models if rank else None, CONFIG, out, "torch module")


def test_a_parameter_that_is_unknown_missing_offloaded_or_quantised(live, out):
    import torch
    import torch.distributed as dist

    class Float8Tensor(torch.Tensor):
        """TransformerEngine's class reports the dtype that it stands for."""

    def put(name, change):
        return lambda linear: linear._parameters.update({name: change(linear.weight.data)})

    faults = [
        (put("surprise", torch.ones_like), ["surprise"]),
        (put("weight", lambda _: None), ["linear_fc2.weight"]),
        (lambda m: m.weight.untyped_storage().resize_(0), ["linear_fc2.weight", "offloaded"]),
        (put("weight", lambda w: w.to("meta")), ["linear_fc2.weight", "offloaded"]),
        (put("weight", lambda w: w.to(torch.float8_e4m3fn)), ["linear_fc2.weight", "FP8"]),
        (put("weight", lambda w: w.as_subclass(Float8Tensor)), ["linear_fc2.weight", "FP8"]),
    ]

    @live.on_ranks(4, tp=2)
    def _():
        for number, (fault, words) in enumerate(faults):
            # Copies that differ are refused as such, so the first two also hit every rank.
            for ranks in ([3], range(4)) if number < 2 else ([3],):
                models = live.mcore.build_model(CONFIG)
                dict(iter_hf_weights(models, CONFIG))  # A plan from before must not hide it.
                if dist.get_rank() in ranks:
                    fault(models[0].decoder.layers[1].mlp.linear_fc2)
                all_refuse(live, models, CONFIG, out, *words)


def test_a_value_that_overflows_the_dtype(live):
    import torch.distributed as dist

    @live.on_ranks(2, pp=2)
    def _():
        models = live.random_model(CONFIG)
        if dist.get_rank() == 1:
            models[0].output_layer.weight.data[3, 3] = 1e9
        with live.refused("lm_head.weight", "float16"):
            get_weight_saver("qwen2")(models, CONFIG, "float16")


def test_a_full_disk_on_one_rank_keeps_the_old_folder(live, out):
    import torch.distributed as dist

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        save_hf(live.random_model(CONFIG), CONFIG, out)
        before, models = snapshot(out), live.random_model(CONFIG, seed=1)
        with live.refused("--overwrite"):
            save_hf(models, CONFIG, out)
        if dist.get_rank() == 2:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, resource.RLIM_INFINITY))
        with live.refused("Free some space"):
            save_hf(models, CONFIG, out, overwrite=True, max_shard_size="30KB", bucket_size="9KB")
        assert snapshot(out) == before
        assert list(out.parent.iterdir()) == [out]


def test_a_reader_that_stops_early(live):
    import torch.distributed as dist

    @live.on_ranks(3)
    def _():
        models, quitter = live.random_model(CONFIG), dist.get_rank() == 1
        wanted = dict(iter_hf_weights(models, CONFIG))

        def stream():
            return iter_hf_weights(models, CONFIG, bucket_size="9KB")

        def breaks():
            for _ in stream():
                break

        def raises():
            with pytest.raises(ZeroDivisionError):
                for _ in stream():
                    raise ZeroDivisionError

        for leave in (breaks, raises, stream):
            if quitter:
                leave()
                live.assert_in_step()
            else:
                with live.refused("rank 1", "stopped reading"):
                    dict(stream())
            leave()  # When all ranks leave alike, there is nothing to report.
            live.assert_equal(dict(stream()), wanted)

        kept = stream()
        next(kept)
        with live.refused("different calls"):
            dict(stream() if quitter else kept)
        del kept
        live.assert_equal(dict(stream()), wanted)
