"""`CheckpointManager` under verl's own calling code, and on the runs of verl's own manager."""

import shutil
import warnings

import pytest

from support.corpus import CORPUS, assert_same, load_tensors, read_json
from support.trainer_stacks import MEGATRON_LM, VERL_071, VERL_091
from unshard.registry import convert

pytestmark = pytest.mark.slow

LORA = {"rank": 4, "alpha": 24, "target_modules": ["linear_qkv", "linear_fc2"]}


@pytest.fixture
def base(tmp_path):
    folder = shutil.copytree(CORPUS / "megatron-dist-qwen3-verl09" / "expected", tmp_path / "base")
    for path in (CORPUS / "verl-legacy-qwen2-tied-tp2" / "ckpt" / "huggingface").glob("token*"):
        shutil.copy(path, folder)
    return folder


def resume_here(base, path, saved_by_us, options):
    """The second step is the same with and without a stop before it."""
    import random

    from peers import judging

    from support import verl_engine

    warnings.filterwarnings("error", module="unshard")
    engine = verl_engine.start(base, saved_by_us, **options)
    verl_engine.step(engine)
    random.seed(5)
    with verl_engine.quiet():
        engine.save_checkpoint(str(path), global_step=7, max_ckpt_to_keep=1)
    wanted, number = verl_engine.step(engine), random.random()

    engine = verl_engine.start(base, True, **options)
    assert engine.checkpoint_mananager.load_checkpoint(str(path)) == 7
    engine.load_checkpoint(str(path))
    assert (engine.lr_scheduler.num_steps, random.random()) == (1, number)
    judging.assert_equal(verl_engine.step(engine), wanted)


RUNS = {
    "0.7.1-dp2": (VERL_071, {"world": 2}, {}),
    "0.9.1-tp2": (VERL_091, {"tp": 2}, {"vanilla_mbridge": False}),
    "0.9.1-critic": (VERL_091, {}, {"vanilla_mbridge": False, "critic": True}),
    "0.9.1-lora": (VERL_091, {"tp": 2}, {"vanilla_mbridge": False, "lora": LORA}),
}


@pytest.mark.parametrize("saver", ["unshard", "verl"])
@pytest.mark.parametrize("run", RUNS)
def test_verls_engine_resumes_whichever_manager_saved(run, saver, base, tmp_path):
    stack, layout, options = RUNS[run]
    path = tmp_path / "global_step_7" / "actor"
    stack.run(resume_here, base, path, saver == "unshard", options, **layout)
    assert (path / "unshard_checkpoint.json").exists() == (saver == "unshard")


def save_with_verl(base, path):
    from support import verl_engine

    engine = verl_engine.start(base, ours=False)
    verl_engine.step(engine)
    with verl_engine.quiet():
        engine.save_checkpoint(str(path))


def load_elsewhere(base, path):
    from peers import judging

    from support import verl_engine
    from unshard.registry import UnshardError, iter_hf_weights

    with pytest.raises(UnshardError, match=r"cannot be resumed.*tp was 1 and is 2"):
        verl_engine.start(base, ours=True).load_checkpoint(str(path))
    engine = verl_engine.start(base, ours=True, checkpoint={"load_contents": ["model", "extra"]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(str(path))
    weights = dict(iter_hf_weights(engine.module, base))
    judging.assert_equal(weights, judging.read_folder(path / "huggingface"))
    return " ".join(str(warning.message) for warning in caught)


def test_at_another_layout_a_run_of_verls_resumes_only_with_a_fresh_optimizer(base, tmp_path):
    VERL_071.run(save_with_verl, base, tmp_path / "actor")
    told, _ = VERL_071.run(load_elsewhere, base, tmp_path / "actor", tp=2)
    assert "RNG state is not restored" in told


def through_the_worker(base, path):
    from peers import judging

    from support import verl_engine

    first, second = (verl_engine.start(base, ours=False) for _ in range(2))
    verl_engine.step(first)
    verl_engine.worker(first).save_checkpoint(str(path), global_step=1, max_ckpt_to_keep=1)
    verl_engine.worker(second).load_checkpoint(str(path))
    judging.assert_equal(verl_engine.step(second), verl_engine.step(first))


def test_the_actor_of_verl_0_7_1(base, tmp_path):
    VERL_071.run(through_the_worker, base, tmp_path / "actor")
    assert (tmp_path / "actor" / "huggingface" / "tokenizer.json").exists()


def lora_only(base, work):
    from peers import judging

    from support import verl_engine
    from unshard.registry import save_hf

    options = {"vanilla_mbridge": False, "lora": LORA}
    for name, checkpoint in ("whole", {}), ("alone", {"save_lora_only": True}):
        engine = verl_engine.start(base, True, checkpoint=checkpoint, **options)
        for _ in range(2):
            verl_engine.step(engine)
        engine.save_checkpoint(str(work / name))
        save_hf(engine.module, base, work / f"{name}-live")
    wanted, engine = verl_engine.step(engine), verl_engine.start(base, True, **options)
    engine.load_checkpoint(str(work / "alone"))
    judging.assert_equal(verl_engine.step(engine), wanted)


def test_lora_saves_record_their_alpha_and_may_leave_the_base_out(base, tmp_path, out):
    VERL_091.run(lora_only, base, tmp_path)
    assert read_json(tmp_path / "whole" / "lora_train_meta.json")["lora_alpha"] == 24
    for name, needs in ("whole", {}), ("alone", {"base": base}):
        convert(tmp_path / name, out / name, **needs)
        assert_same(load_tensors(out / name), load_tensors(tmp_path / f"{name}-live"))
    name = "model.layers.0.mlp.down_proj.weight"
    assert (load_tensors(out / "alone")[name] != load_tensors(base)[name]).any()
    assert b"word_embeddings" not in (tmp_path / "alone" / "dist_ckpt" / ".metadata").read_bytes()


def second_step(base, path, resuming):
    from peers import judging, training

    from unshard.registry import load_hf
    from unshard.tools import CheckpointManager

    config = read_json(base / "config.json")
    models = training.build(config)
    load_hf(models, config, base)
    models, optimizer = training.with_optimizer(models)
    manager = CheckpointManager(model=models, hf_config=config, optimizer=optimizer)
    if resuming:
        manager.load_checkpoint(path)
    else:
        training.step(models, optimizer)
        manager.save_checkpoint(path)
    training.step(models, optimizer)
    return {name: tensor.tolist() for name, tensor in judging.held(models).items()}


def test_a_checkpoint_resumes_under_a_later_megatron_core(base, tmp_path):
    """0.20 renamed the optimizer's keys."""
    wanted = VERL_071.run(second_step, base, tmp_path / "old", False, world=2)
    assert MEGATRON_LM.run(second_step, base, tmp_path / "old", True, world=2) == wanted
    MEGATRON_LM.run(second_step, base, tmp_path / "new", False)
    with pytest.raises(AssertionError, match=r"read by megatron-core from 0\.20"):
        VERL_071.run(second_step, base, tmp_path / "new", True)
