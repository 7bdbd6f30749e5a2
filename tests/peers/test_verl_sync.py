"""The manual's recipe for sending weights to the rollout, under verl's own worker and engine."""

import re
import shutil
from pathlib import Path

import pytest

from support.corpus import CORPUS
from support.trainer_stacks import VERL_071, VERL_091

pytestmark = pytest.mark.slow


def recipe():
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    blocks = (
        b for page in pages for b in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    )
    return next(block for block in blocks if "def get_per_tensor_param" in block)


def syncs(code, folder, options):
    import asyncio
    from types import MethodType, SimpleNamespace
    from unittest import mock

    import torch
    from omegaconf import OmegaConf
    from verl.utils.megatron_utils import offload_megatron_model_to_cpu

    from peers import hollow, judging
    from support import verl_engine

    hollow.install(("uvicorn", "fastapi", "aiohttp", "zmq"))  # The rollout's servers.
    from verl.workers import engine_workers

    engine = verl_engine.start(folder, ours=True, param_offload=True, **options)
    received, names = {}, {}
    exec(code, names)

    async def take(pairs, **_):
        received.update((name, tensor.clone()) for name, tensor in pairs)

    worker = object.__new__(engine_workers.ActorRolloutRefWorker)
    vars(worker).update(
        actor=SimpleNamespace(engine=engine),
        rollout=mock.AsyncMock(update_weights=take),
        checkpoint_engine=SimpleNamespace(send_weights=take),
        layered_summon=False,
        peft_merge=False,
        base_sync_done=False,
    )
    torch.cpu.synchronize = engine_workers.aggressive_empty_cache = lambda **_: None
    for backend in ("naive", "nccl"):  # Beside the rollout, and apart from it.
        rollout = {"free_cache_engine": True, "checkpoint_engine": {"backend": backend}}
        worker.config = OmegaConf.create({"rollout": rollout})
        vars(engine).pop("get_per_tensor_param", None)
        with engine.train_mode():
            verl_engine.step(engine)
        wanted = {name: tensor.clone() for name, tensor in engine.get_per_tensor_param()[0]}
        assert not received or not received["model.norm.weight"].equal(wanted["model.norm.weight"])
        offload_megatron_model_to_cpu(engine.module)
        assert not next(engine.module[0].parameters()).untyped_storage().nbytes()

        engine.get_per_tensor_param = MethodType(names["get_per_tensor_param"], engine)
        received.clear()
        asyncio.run(worker.update_weights(global_steps=1))
        judging.assert_equal(received, wanted)


@pytest.fixture
def model_folder(out):
    shutil.copytree(CORPUS / "megatron-dist-qwen3-verl09" / "expected", out)
    for path in (CORPUS / "verl-legacy-qwen2-tied-tp2" / "ckpt" / "huggingface").glob("token*"):
        shutil.copy(path, out)
    return out


@pytest.mark.parametrize(
    ("stack", "options"),
    [(VERL_071, {}), (VERL_091, {"vanilla_mbridge": False})],
    ids=["0.7.1", "0.9.1"],
)
def test_the_rollout_gets_what_verls_own_bridge_would_send(stack, options, model_folder):
    stack.run(syncs, recipe(), model_folder, options, tp=2)


def syncs_deltas(code, folder):
    import asyncio
    from types import MethodType
    from unittest import mock

    import torch
    import torch.distributed as dist

    from peers import hollow, judging
    from support import verl_engine

    hollow.install(("uvicorn", "fastapi", "aiohttp", "zmq", "cupy"))  # Servers and the wire.
    from verl.checkpoint_engine.delta_checkpoint_engine import DeltaShardedCheckpointEngine

    engine, names = verl_engine.start(folder, ours=True, vanilla_mbridge=False), {}
    verls_own = engine.get_per_tensor_param
    exec(code, names)
    for name in "get_per_tensor_param", "prime_delta_snapshots", "get_per_tensor_param_delta_shard":
        setattr(engine, name, MethodType(names[name], engine))
    rollout = {}

    def take_seed(params, values, **_):
        rollout.update((p.name, values[p.val_start : p.val_end].view(p.shape)) for p in params)

    def take_changes(flush, **_):
        for p in flush.params:
            positions = flush.positions_cpu[p.pos_start : p.pos_end].view(torch.int32)
            rollout[p.name].view(-1)[positions] = flush.values_gpu[p.val_start : p.val_end]

    sender = object.__new__(DeltaShardedCheckpointEngine)
    vars(sender).update(
        rank=-dist.get_rank(),
        is_master=dist.get_rank() == 0,
        bucket_size=20_000,
        batch_gather=8,
        encoding="indices",
        rollout_dtype=torch.bfloat16,
        _shard_seeded=False,
        _verify_due=lambda: False,
        _release_staging_pool=mock.Mock(),
        _publish_values_flush=take_seed,
        _publish_flush=take_changes,
    )
    for step in range(3):
        verl_engine.step(engine)
        asyncio.run(sender.send_weights(engine, global_steps=step))
        wanted = {name: tensor.clone() for name, tensor in verls_own()[0]}
        judging.assert_equal(rollout, wanted if sender.is_master else {})


def test_verls_delta_engine_rebuilds_what_its_own_bridge_would_send(model_folder):
    VERL_091.run(syncs_deltas, recipe(), model_folder, tp=2)
