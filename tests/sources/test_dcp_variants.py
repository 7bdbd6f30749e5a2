"""Distributed checkpoints that real torch saved without collectives, or as safetensors."""

import shutil

import pytest

from support.corpus import assert_same, expected, folder_of, load_tensors

pytestmark = pytest.mark.slow
CASE = "fsdp-v1-llama"
CONFIG = "--hf-config", folder_of(CASE) / "expected"
SAVES = {
    "own-metadata": (False, "TORCH_SAVE", {}),
    "safetensors": (True, "SAFETENSORS", {}),
    "both": (False, "SAFETENSORS", {"thread_count": 2}),
    "file-per-tensor": (True, "SAFETENSORS", {"single_file_per_rank": False}),
}


def save_all(root):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    state = {name: torch.from_numpy(value) for name, value in expected(CASE).items()}
    for name, value in state.items():
        if value.ndim == 2:  # The norms stay whole on every rank.
            state[name] = distribute_tensor(value, mesh, [Shard(int("o_proj" in name))])
    # One rank's share of the moment is empty, and the step is pickled before the tensors.
    moment = distribute_tensor(torch.ones(2, 3), mesh, [Shard(0)])
    saved = {"model": state, "optim": {"state": {"w": {"exp_avg": moment}}}, "step": 3}
    for name, (collectives, form, options) in SAVES.items():
        writer = dcp.FileSystemWriter(
            root / name, serialization_format=SerializationFormat[form], **options
        )
        dcp.save(saved, storage_writer=writer, use_collectives=collectives)
    state["model.norm.weight"] += dist.get_rank()
    dcp.save(saved, checkpoint_id=root / "unlike", use_collectives=False)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    import torch.distributed.checkpoint  # noqa: F401  (before the ranks fork)

    from support.ranks import run_ranks

    root = tmp_path_factory.mktemp("dcp")
    run_ranks(3, save_all, root)
    return root


@pytest.mark.parametrize("name", SAVES)
def test_each_variant_converts(cli, saves, out, name):
    cli("convert", saves / name, out, *CONFIG)
    assert_same(load_tensors(out), expected(CASE))
    cli("verify", out, "--source", saves / name)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("__1*", "lacks the metadata of rank 1"),
        ("__2.metadata", "lacks the metadata of rank 2"),
        ("__2*", "leave holes"),
        ("__2_0.distcp", "__2_0.distcp: the file is missing"),
    ],
)
@pytest.mark.parametrize("name", ["own-metadata", "both"])
def test_a_lost_rank_is_refused(refused, saves, tmp_path, name, lost, words):
    copy = shutil.copytree(saves / name, tmp_path / "copy", ignore=shutil.ignore_patterns(lost))
    refused(copy, *CONFIG, words=words)


def test_copies_that_differ_between_the_ranks_are_refused(refused, saves):
    refused(saves / "unlike", *CONFIG, words="model.norm.weight")


def test_the_metadata_of_two_saves_is_refused(refused, saves, tmp_path):
    copy = shutil.copytree(saves / "own-metadata", tmp_path / "copy")
    shutil.copy(saves / "safetensors" / ".metadata", copy)
    refused(copy, *CONFIG, words="different saves")
