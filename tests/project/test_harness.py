"""The Megatron harness is an outside truth for other tests, so prove it without the product."""

import os
import time

import pytest

pytestmark = pytest.mark.slow

LAYOUTS = [
    (
        {"tp": 2, "pp": 2},
        ["qwen2-critic", "mistral-old-mcore", "qwen3-verl09", "deepseekv3-ep2", "qwen2moe-ep2"],
    ),
    ({"tp": 2, "pp": 2, "vpp": 2, "order": "pp-tp-cp-ep-dp"}, ["llama-padded-run"]),
    ({"pp": 2, "ep": 2}, ["qwen2-tied-tp2-pp2", "qwen3moe-ep2-tp2"]),
    ({"tp": 2, "ep": 4, "etp": 1}, ["qwen3moe-ep2-tp2", "deepseekv3-ep2"]),
]


@pytest.fixture(scope="module")
def mcore():
    from support import megatron

    return megatron


@pytest.fixture(scope="module")
def run_ranks():
    from support.ranks import run_ranks

    return run_ranks


def test_corpus_logits_at_other_layouts(mcore, run_ranks):
    def rank():
        errors = {}
        for layout, cases in LAYOUTS:
            mcore.init_parallel(**layout)
            for case in cases:
                models = mcore.load_case(f"megatron-dist-{case}")
                input_ids, expected = mcore.case_probe(f"megatron-dist-{case}")
                error = (mcore.logits(models, input_ids) - expected).abs().max().item()
                errors[f"{case} {layout}"] = error
        return errors

    for errors in run_ranks(4, rank):
        assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_one_seed_is_one_model_and_trains_alike_at_every_layout(mcore, run_ranks, tmp_path):
    import torch

    from support.families import TINY

    config = TINY["qwen2"] | {"tie_word_embeddings": True}
    input_ids = torch.arange(32).view(4, 8)

    def rank():
        mcore.init_parallel(tp=2)
        mcore.save_dist(mcore.randomize(mcore.build_model(config), seed=1), tmp_path)
        runs = []
        for layout in ({}, {"tp": 2}, {"pp": 2, "vpp": 2}):
            mcore.init_parallel(**layout)
            models = mcore.build_model(config)
            models = mcore.randomize(models, 1) if layout else mcore.load_dist(models, tmp_path)
            models, optimizer, scheduler = mcore.make_optimizer(models)
            runs.append([mcore.train_step(models, optimizer, input_ids, scheduler) for _ in "ab"])
        return runs

    for first, *others in run_ranks(2, rank):
        assert first[1] < first[0]
        assert others == [pytest.approx(first, abs=1e-3)] * 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "(?s)rank 1: .*ZeroDivisionError"),
        (lambda: os._exit(3), "rank 1: died with exit code 3"),
        (lambda: time.sleep(60), "no result after 2 s"),
    ],
)
def test_a_faulty_rank_is_reported_and_nobody_hangs(run_ranks, fault, message):
    import torch.distributed as dist

    def rank():
        if dist.get_rank() == 1:
            fault()
        dist.barrier()

    with pytest.raises(AssertionError, match=message):
        run_ranks(2, rank, timeout=2 if "no result" in message else 30)
