"""`CheckpointManager` on the hybrid and vision-language models that Megatron-Bridge builds."""

import pytest
from peers.stacks import BRIDGE

from support.corpus import assert_same, folder_of, load_tensors
from unshard.registry import convert

pytestmark = pytest.mark.slow


def save_and_resume(folder, path):
    from peers import bridges, judging, training

    from unshard.tools import CheckpointManager

    def start(built):
        models, optimizer = training.with_optimizer(built.models)
        manager = CheckpointManager(
            model=models,
            hf_config=built.config,
            optimizer=optimizer,
            checkpoint_contents=["model", "optimizer", "extra", "hf_model"],
        )
        return models, optimizer, manager

    built = bridges.Bridge(folder).fill()
    models, optimizer, manager = start(built)
    training.step(models, optimizer)
    manager.save_checkpoint(path, global_step=1)
    judging.assert_equal(judging.read_folder(path / "huggingface"), built.export())
    training.step(models, optimizer)

    resumed, optimizer, manager = start(bridges.Bridge(folder))
    assert manager.load_checkpoint(path) == 1
    training.step(resumed, optimizer)
    judging.assert_equal(judging.held(resumed), judging.held(models))


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("text-qwen3next-tp2-ep2", {"tp": 2, "ep": 2}),
        ("text-nemotronh-latent-moe-mtp-tp2", {"tp": 2, "ep": 2}),
        ("vision-qwen25vl-bridge-tp2", {"tp": 2}),
        ("vision-qwen35-bridge-tied-tp2", {"tp": 2}),
    ],
)
def test_it_resumes_and_converts_with_no_flag(case, layout, tmp_path, out):
    path = tmp_path / "actor"
    BRIDGE.run(save_and_resume, folder_of(case) / "expected", path, **layout)
    convert(path, out)
    assert_same(load_tensors(out), load_tensors(path / "huggingface"))
