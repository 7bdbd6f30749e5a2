"""`fsdp_dtensor` beyond the dense save in tests/packed: a real run's tensors under its keys."""

import re

import pytest

from support.corpus import assert_converted, folder_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

CASE = "run-lm-qwen3moe-ep2"
EXPERT_KEYS = {
    "sequential": "mlp.experts.local_experts.{number}.{linear}.weight",
    "grouped": "mlp.experts.{linear}.weight{number}",
}


def live_tensors(experts):
    """The run's weights as its modules hold them, read by torch."""
    import torch
    import torch.distributed.checkpoint as dcp

    (save,) = (folder_of(CASE) / "ckpt").glob("iter_*")
    entries = dcp.FileSystemReader(save).read_metadata().state_dict_metadata
    stored = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if key.endswith("weight") and not key.startswith(("optimizer", "chained"))
    }
    dcp.load(stored, checkpoint_id=save)
    for key, tensor in stored.items():
        stack, _, rest = key.partition("decoder.layers.")
        if stack:
            yield key, tensor
            continue
        for layer, held in enumerate(tensor):
            if not (linear := re.fullmatch(r"mlp.experts.experts.(\w+).weight", rest)):
                yield f"decoder.layers.{layer}.{rest}", held
                continue
            for number, expert in enumerate(held):
                name = EXPERT_KEYS[experts].format(number=number, linear=linear[1])
                yield f"decoder.layers.{layer}.{name}", expert


def save(folder, experts="grouped", apart=True, tp=1, adapters=(), **more):
    from argparse import Namespace

    import torch.distributed.checkpoint as dcp

    model = {}
    for name, tensor in (*live_tensors(experts), *dict(adapters).items()):
        if apart and "linear_fc1.weight" in name:
            model[f"module.{name}_w"], model[f"module.{name}_v"] = tensor.chunk(2)
        else:
            model[f"module.{name}"] = tensor
    args = Namespace(tensor_model_parallel_size=tp, ckpt_format="fsdp_dtensor")
    dcp.save({"model": model, "args": args, **more}, checkpoint_id=folder)
    return folder, "--hf-config", folder_of(CASE) / "expected"


@pytest.mark.parametrize(
    "how", [{"experts": "sequential"}, {"experts": "grouped", "tp": 2}, {"apart": False}], ids=str
)
def test_experts_have_global_numbers(cli, tmp_path, out, how):
    source, *flags = save(tmp_path / "save", **how)
    assert "(fsdp_dtensor)" in cli("convert", source, out, *flags).out
    assert_converted(out, CASE)


def test_gate_and_up_rows_in_the_order_of_tp_ranks_are_refused(refused, tmp_path):
    refused(*save(tmp_path / "save", apart=False, tp=2), words=["linear_fc1", "TP 2", "torch_dist"])


def test_weights_beside_the_model_are_a_loss(cli, tmp_path, out):
    import torch

    source, *flags = save(tmp_path / "save", ema={"shadow": torch.ones(3)})
    assert "also holds ema," in cli("convert", source, out, *flags, status=2).err
    assert "also holds ema," in cli("convert", source, out, *flags, "--allow-lossy").out
