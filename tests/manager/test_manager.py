"""Resuming real Megatron jobs with `CheckpointManager`."""

import json
import random
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.families import TINY
from unshard.arch import UnshardError

pytestmark = pytest.mark.slow

QWEN2 = TINY["qwen2"]
TIED = QWEN2 | {"tie_word_embeddings": True}
STORED = Path(__file__).parents[1] / "stored" / "manager-v1"


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported here, so that the ranks inherit them and the quick run does without."""
    global np, torch, mcore, run_ranks, CheckpointManager, IDS
    import numpy as np
    import torch

    from support import megatron as mcore
    from support.ranks import run_ranks
    from unshard.tools import CheckpointManager

    IDS = torch.arange(32).view(4, 8) * 7 % 50


def start(config, seed, /, *, model=None, training=None, **keywords):
    bare = mcore.randomize(mcore.build_model(config, **(model or {})), seed)
    models, optimizer, scheduler = mcore.make_optimizer(bare, **(training or {}))
    manager = CheckpointManager(
        model=models,
        hf_config=config,
        optimizer=optimizer,
        optimizer_scheduler=scheduler,
        **keywords,
    )

    def train(steps):
        return [mcore.train_step(models, optimizer, IDS, scheduler) for _ in range(steps)]

    return SimpleNamespace(
        models=models, optimizer=optimizer, scheduler=scheduler, manager=manager, train=train
    )


def tracker():
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return get_cuda_rng_tracker()


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    state = torch.Generator().manual_seed(seed + 100).get_state()
    tracker().set_states({"model-parallel-rng": state})


def draw():
    forked = torch.Generator().set_state(tracker().get_states()["model-parallel-rng"])
    from_torch = torch.rand(()).item(), torch.rand((), generator=forked).item()
    return [random.random(), np.random.normal(), *from_torch]


def warned(call, *args, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **keywords)
    return "\n".join(str(warning.message) for warning in caught)


def use_torch_adam():
    """What Megatron falls back to without TransformerEngine and Apex."""
    from megatron.core import optimizer

    optimizer.USING_PYTORCH_OPTIMIZER = True
    optimizer.distrib_optimizer.Adam = torch.optim.AdamW
    optimizer.distrib_optimizer.HAVE_APEX_OR_TE = False
    optimizer.distrib_optimizer.USING_APEX_OPTIMIZER = False


OVERLAP = {"overlap_param_gather": True, "overlap_grad_reduce": True}
RESUMED = {
    "tp2-pp2-vpp2-tied": (4, {"tp": 2, "pp": 2, "vpp": 2}, TIED, {}),
    "dp2-overlapped": (2, {}, QWEN2, {"training": OVERLAP}),
    "ep2": (2, {"ep": 2}, TINY["deepseek_v3"], {}),
    "mtp-pp2": (2, {"pp": 2}, TINY["deepseek_v3"], {"model": {"mtp_num_layers": 1}}),
    "critic": (2, {"tp": 2}, QWEN2, {"model": {"value_head": True}}),
    "undistributed": (2, {"pp": 2}, QWEN2, {"training": {"distributed": False}}),
    "torch-adam": (2, {}, QWEN2, {}),
    "before-the-first-step": (1, {}, QWEN2, {}),
}


@pytest.mark.parametrize("case", RESUMED)
def test_new_processes_go_on_with_the_same_losses_and_random_numbers(case, tmp_path):
    world, layout, config, options = RESUMED[case]
    options = options | {"model": {"dtype": torch.bfloat16, **options.get("model", {})}}
    steps = 0 if case == "before-the-first-step" else 2

    def run(resuming):
        mcore.init_parallel(**layout)
        if case == "torch-adam":
            use_torch_adam()
        job = start(config, int(resuming), **options)
        seed_generators(10 * resuming + torch.distributed.get_rank())
        if resuming:
            assert job.manager.load_checkpoint(tmp_path / "actor") == steps
        else:
            job.train(steps)
            np.random.normal()  # NumPy now holds the second of a pair.
            job.manager.save_checkpoint(tmp_path / "actor", global_step=steps)
        return draw(), job.train(3)

    original = run_ranks(world, run, False)
    assert run_ranks(world, run, True) == original
    assert len({tuple(numbers) for numbers, _ in original}) == world
    assert len(set(original[0][1])) == 3


def test_going_back_in_the_same_process(tmp_path):
    def run():
        mcore.init_parallel()
        job = start(QWEN2, 0)
        job.train(1)
        job.manager.save_checkpoint(tmp_path)
        losses = job.train(3)
        job.manager.load_checkpoint(tmp_path)
        assert job.train(3) == losses

    run_ranks(1, run)


def test_another_layout(tmp_path):
    def run():
        mcore.init_parallel(tp=2)
        job = start(TIED, 0)
        job.train(2)
        job.manager.save_checkpoint(tmp_path)
        logits, (loss,) = mcore.logits(job.models, IDS), job.train(1)

        mcore.init_parallel(pp=2)
        job = start(TIED, 1)
        before = mcore.logits(job.models, IDS)
        with pytest.raises(UnshardError, match="tp was 2 and is 1, pp was 1 and is 2"):
            job.manager.load_checkpoint(tmp_path)
        assert mcore.logits(job.models, IDS).equal(before)

        job = start(TIED, 1, checkpoint_contents={"load_contents": ["model", "extra"]})
        told = warned(job.manager.load_checkpoint, tmp_path)
        torch.testing.assert_close(mcore.logits(job.models, IDS), logits)
        assert job.scheduler.num_steps == 2
        assert job.train(1) == pytest.approx([loss], rel=1e-5)
        return told

    assert "RNG state is not restored" in run_ranks(2, run)[0]


def test_the_optimizer_resumes_on_fewer_data_parallel_ranks(tmp_path):
    def run(resuming):
        mcore.init_parallel()
        job = start(QWEN2, int(resuming), checkpoint_contents=["model", "optimizer"])
        if resuming:
            job.manager.load_checkpoint(tmp_path)
        else:
            job.train(2)
            job.manager.save_checkpoint(tmp_path)
        return job.train(3)

    original = run_ranks(2, run, False)[0]
    assert run_ranks(1, run, True)[0] == pytest.approx(original, rel=1e-4)


def test_verls_reshardable_optimizer_resumes_at_another_layout(tmp_path):
    config = {"actor": {"megatron": {"dist_ckpt_optim_fully_reshardable": True}}}

    def run():
        mcore.init_parallel(tp=2)
        job = start(QWEN2, 0, config=config)
        job.train(2)
        job.manager.save_checkpoint(tmp_path / "any")
        losses = job.train(3)
        mcore.init_parallel(pp=2)
        job = start(QWEN2, 1, checkpoint_contents=["model", "optimizer"])
        job.manager.load_checkpoint(tmp_path / "any")
        assert job.train(3) == pytest.approx(losses, rel=1e-4)

        # The tied embedding has a padded bucket of its own, which this release would save wrongly.
        with pytest.raises(UnshardError, match="saves wrong optimizer state"):
            start(TIED | {"vocab_size": 51}, 0, config=config)

    run_ranks(2, run)


def test_another_bucket_size_is_refused_before_anything_is_loaded(tmp_path):
    def run():
        mcore.init_parallel()
        start(QWEN2, 0).manager.save_checkpoint(tmp_path)
        job = start(QWEN2, 1, training=OVERLAP | {"bucket_size": 5000})
        before = mcore.logits(job.models, IDS)
        with pytest.raises(UnshardError, match="other gradient buckets"):
            job.manager.load_checkpoint(tmp_path)
        assert mcore.logits(job.models, IDS).equal(before)

    run_ranks(1, run)


def test_the_generator_of_an_npu_is_restored(tmp_path):
    def run():
        mcore.init_parallel()
        held = torch.Generator()
        torch.npu = SimpleNamespace(
            is_available=lambda: True, get_rng_state=held.get_state, set_rng_state=held.set_state
        )
        job = start(QWEN2, 0, checkpoint_contents=["extra"])
        job.manager.save_checkpoint(tmp_path)
        number = torch.rand((), generator=held)
        job.manager.load_checkpoint(tmp_path)
        assert torch.rand((), generator=held) == number

    run_ranks(1, run)


def test_lora_adapters_are_saved_and_loaded(tmp_path):
    from support.lora_modules import add_lora

    def run():
        mcore.init_parallel(tp=2)
        saved, fresh = (mcore.randomize(mcore.build_model(QWEN2), seed) for seed in (0, 1))
        add_lora(saved, seed=0)
        add_lora(fresh, seed=1)
        CheckpointManager(model=saved, hf_config=QWEN2).save_checkpoint(tmp_path)
        CheckpointManager(model=fresh, hf_config=QWEN2).load_checkpoint(tmp_path)
        assert mcore.logits(fresh, IDS).equal(mcore.logits(saved, IDS))

        models, optimizer, _ = mcore.make_optimizer(saved)
        merging = CheckpointManager(
            model=models,
            hf_config=QWEN2,
            optimizer=optimizer,
            checkpoint_contents=["hf_model", "optimizer"],
        )
        merging.save_checkpoint(tmp_path)
        with pytest.raises(UnshardError, match="would add them again"):
            merging.load_checkpoint(tmp_path)

    run_ranks(2, run)


def test_a_stored_checkpoint_of_format_version_1(tmp_path):
    """Never regenerate it: it stands for the checkpoints that users have."""
    expected = json.loads((STORED / "expected.json").read_text())
    path = shutil.copytree(STORED / "global_step_2", tmp_path / "global_step_2") / "actor"

    def run():
        mcore.init_parallel(tp=2)
        job = start(json.loads((path / "huggingface" / "config.json").read_text()), 1)
        assert job.manager.load_checkpoint(path) == 2
        return draw(), job.train(3)

    for (numbers, losses), wanted in zip(run_ranks(2, run), expected["random_numbers"]):
        assert numbers == pytest.approx(wanted, rel=1e-6)
        assert losses == pytest.approx(expected["losses"], rel=1e-4)


def test_importing_the_package_is_light():
    code = "import sys, unshard.tools; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "megatron", "numpy", "pydantic"} & set(modules)
