"""The oldest megatron-core that the project claims, and the newest."""

import pytest

from peers.stacks import NEWEST, OLDEST
from support.families import TINY, hf_model

pytestmark = pytest.mark.slow

RELEASES = pytest.mark.parametrize("stack", [OLDEST, NEWEST], ids=["oldest", "newest"])
RUNS = pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen2", {"pp": 2, "vpp": 2}), ("deepseek_v3", {"tp": 2, "ep": 2})],
    ids=["dense", "moe"],
)


def save_in_bf16(config, folder):
    from safetensors.torch import save_file

    from peers.judging import read_folder

    hf_model(config).save_pretrained(folder)
    weights = read_folder(folder)
    weights = {n: t if "correction_bias" in n else t.bfloat16() for n, t in weights.items()}
    save_file(weights, folder / "model.safetensors")


def train_save_and_resume(config, work):
    from peers import judging, training
    from unshard.registry import convert, iter_hf_weights, load_hf
    from unshard.tools import CheckpointManager

    def start():
        models = training.build(config)
        load_hf(models, config, work / "hf")
        models, optimizer = training.with_optimizer(models)
        return (
            models,
            optimizer,
            CheckpointManager(model=models, hf_config=config, optimizer=optimizer),
        )

    models, optimizer, manager = start()
    first = judging.read_folder(work / "hf")
    judging.assert_exports(models, config, first, work / "live", config["model_type"])
    training.step(models, optimizer)
    manager.save_checkpoint(work / "step", global_step=1)
    saved = dict(iter_hf_weights(models, config))
    assert not saved["model.norm.weight"].equal(first["model.norm.weight"])
    if judging.dist.get_rank() == 0:
        # Megatron's own saver says where each value belongs.
        convert(work / "step", work / "offline")
        judging.assert_equal(judging.read_folder(work / "offline"), saved)
    training.step(models, optimizer)

    resumed, optimizer, manager = start()
    assert manager.load_checkpoint(work / "step") == 1
    training.step(resumed, optimizer)
    judging.assert_equal(judging.held(resumed), judging.held(models))


@RELEASES
@RUNS
def test_a_run_loads_exports_saves_and_resumes(stack, family, layout, tmp_path):
    save_in_bf16(TINY[family], tmp_path / "hf")
    stack.run(train_save_and_resume, TINY[family], tmp_path, **layout)


def joined_projections(config, work):
    import dataclasses

    from megatron.core import dist_checkpointing

    from peers import judging, training
    from unshard.registry import UnshardError, convert, iter_hf_weights, load_hf

    (model,) = training.build(config, mla_down_proj_fusion=True)
    assert any("linear_qkv_down_proj" in name for name in judging.held([model]))
    load_hf(model, config, work / "hf")
    wanted = judging.read_folder(work / "hf")
    judging.assert_exports(model, config, wanted, work / "live", "deepseek_v3")
    # Megatron's saver splits the module by its own rule.
    (work / "saved").mkdir(exist_ok=True)
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(work / "saved"))
    if judging.dist.get_rank() == 0:
        convert(work / "saved", work / "offline", hf_config=work / "hf")
        judging.assert_equal(judging.read_folder(work / "offline"), wanted)

    model.module.config = dataclasses.replace(model.config, tensor_parallel_num_weight_shards=4)
    with pytest.raises(UnshardError, match="tensor_parallel_num_weight_shards"):
        iter_hf_weights(model, config)


def test_joined_latent_projections_are_taken_apart_and_weight_shards_refused(tmp_path):
    save_in_bf16(TINY["deepseek_v3"], tmp_path / "hf")
    NEWEST.run(joined_projections, TINY["deepseek_v3"], tmp_path, tp=2, ep=2)
