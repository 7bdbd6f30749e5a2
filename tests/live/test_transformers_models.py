"""A running transformers model gives what `convert` gives for its checkpoint, and loads it back."""

import subprocess
import sys
import warnings
from functools import partial

import pytest

from support.corpus import folder_of, read_json, snapshot
from support.families import TINY
from unshard.registry import (
    UnshardError,
    WeightDeltas,
    convert,
    get_weight_loader,
    get_weight_saver,
    iter_hf_weights,
    list_hf_weights,
    load_hf,
    save_hf,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


@pytest.fixture(scope="module")
def hf_models(live):
    from support import hf_models

    return hf_models


def converted(hf_models, model, folder, **options):
    """Convert the checkpoint that verl would save of the model, and return the output's folder."""
    lora = getattr(model, "peft_config", {}).get("default")
    meta = {"r": lora.r, "lora_alpha": lora.lora_alpha, "task_type": "CAUSAL_LM"} if lora else {}
    hf_models.save_alone(model.state_dict(), folder / "ckpt", model.config, **meta)
    convert(folder / "ckpt", folder / "converted", **options)
    return folder / "converted"


def spoil(model):
    import torch

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" not in name:
                parameter.fill_(float("nan"))


def check_round_trip(live, model, config, source, out, **options):
    """Every export equals the folder `source`, and both loaders restore a spoilt model from it."""
    import torch.distributed as dist

    wanted, family = live.read_folder(source), config.model_type
    pairs = list(iter_hf_weights(model, config, bucket_size="32KB", **options))
    live.assert_same_bits(dict(pairs), wanted)
    assert list_hf_weights(model, config, **options) == [(n, t.dtype, t.shape) for n, t in pairs]
    save_hf(model, config, out, overwrite=True, max_shard_size="20KB", **options)
    live.assert_same_bits(live.read_folder(out), wanted)
    first = not dist.is_initialized() or dist.get_rank(options.get("group")) == 0
    loaders = [lambda: load_hf(model, config, source, **options)]
    if family in TINY:
        saved = get_weight_saver(family, **options)(model, config, None)
        live.assert_same_bits(saved, wanted if first else {})
        loaders.append(lambda: get_weight_loader(family, **options)(saved, model, config, None))
    for load in loaders:
        spoil(model)
        load()
        live.assert_same_bits(dict(iter_hf_weights(model, config, **options)), wanted)


@pytest.mark.parametrize(
    ("family", "hf_class", "changes"),
    [
        ("qwen2", None, {"tie_word_embeddings": True}),
        ("qwen2", "Qwen2ForTokenClassification", {}),
        ("qwen3", "Qwen3ForSequenceClassification", {}),
        *((family, None, {}) for family in ("mixtral", "deepseek_v3", "gpt_oss", "gpt2")),
        *((family, None, {}) for family in ("granitemoe", "llava", "cohere2")),
    ],
)
def test_a_plain_model_needs_no_process_group(live, hf_models, family, hf_class, changes, out):
    warnings.simplefilter("ignore")
    model = hf_models.tiny(family, hf_class, **changes)
    source = converted(hf_models, model, out)
    check_round_trip(live, model, model.config, source, out / "saved")
    assert read_json(out / "saved" / "config.json") == read_json(source / "config.json")


def test_a_plain_model_needs_no_megatron():
    code = (
        "import sys, torch; sys.modules['megatron'] = None\n"
        "from unshard.registry import iter_hf_weights\n"
        "print(list(dict(iter_hf_weights(torch.nn.Linear(2, 3), {'model_type': 'own'}))))"
    )
    command = sys.executable, "-W", "ignore", "-c", code
    assert subprocess.check_output(command, text=True) == "['bias', 'weight']\n"


def _layouts():
    """Ways to lay a model over four ranks."""
    import torch
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    from support import fsdp

    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    turned = DeviceMesh("cpu", torch.arange(4).view(2, 2).T, mesh_dim_names=("replica", "shard"))

    def placed(placement_of):
        """Distribute some parameters over the inner axis, and put FSDP2 over the outer one."""

        def lay(model):
            for name, parameter in list(model.named_parameters()):
                if placement := placement_of(name):
                    module, _, key = name.rpartition(".")
                    shard = distribute_tensor(parameter.data, grid["tp"], [placement])
                    setattr(model.get_submodule(module), key, torch.nn.Parameter(shard))
            return fsdp.sharded(model, grid["dp"])

        return lay

    def tensor_parallel(name):
        if name.endswith("experts.gate_up_proj"):  # As transformers' own TP cuts fused experts.
            return _StridedShard(1, split_factor=2)
        if name.endswith(("o_proj.weight", "down_proj")):
            return Shard(1 + name.endswith("down_proj"))
        return Shard(0) if name.endswith(("_proj.weight", "embed_tokens.weight")) else None

    return {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp": fsdp.sharded,
        "offloaded": lambda m: fsdp.sharded(m, offload_policy=CPUOffloadPolicy(pin_memory=False)),
        "hybrid": lambda model: fsdp.sharded(model, turned),
        "tp": placed(tensor_parallel),
        "ep": placed(lambda name: Shard(0) if ".experts." in name else None),
    }


def test_ddp_and_every_kind_of_mesh(live, hf_models, out):
    from support import fsdp  # noqa: F401  (so that the ranks inherit it)
    from support.ranks import run_ranks

    # Six experts and 50 tokens do not divide among four ranks.
    def build():
        return hf_models.tiny("qwen3_moe", num_experts=6, num_hidden_layers=1)

    source = converted(hf_models, build(), out / "plain")
    cast = converted(hf_models, build(), out / "cast", dtype="bfloat16", quantize="fp8")

    def rank():
        for name, lay in _layouts().items():
            model = build()
            config, model = model.config, lay(model)
            if name in ("ddp", "tp"):
                check_round_trip(live, model, config, source, out / name)
            else:
                live.assert_same_bits(
                    dict(iter_hf_weights(model, config)), live.read_folder(source)
                )
                spoil(model)
                load_hf(model, config, source)
            pairs = iter_hf_weights(model, config, dtype="bfloat16", quantize="fp8")
            live.assert_same_bits(dict(pairs), live.read_folder(cast))

    run_ranks(4, rank)


def test_peft_under_fsdp2(live, hf_models, out):
    import peft
    import torch

    from support import fsdp
    from support.ranks import run_ranks

    base = hf_models.tiny("qwen2", tie_word_embeddings=True)
    model = hf_models.adapted(base, use_rslora=True, alpha_pattern={"q_proj": 9}, use_dora=True)
    wanted, model.config._name_or_path = hf_models.logits(model), str(out.parent)

    def rank():
        # TRL keeps a frozen reference adapter beside the one that it trains.
        model.add_adapter("ref", peft.LoraConfig(r=2, target_modules=["q_proj"]))
        fsdp.sharded(model)
        for lora in ("merge", "base", "adapter"):
            save_hf(model, model.config, out / lora, lora=lora)
        merged = dict(iter_hf_weights(model, model.config))
        live.assert_same_bits(merged, live.read_folder(out / "merge"))
        spoil(model)
        load_hf(model, model.config, out / "base")
        torch.testing.assert_close(hf_models.logits(model), wanted)

    run_ranks(2, rank)
    hf_models.assert_logits(hf_models.load(out / "merge"), wanted)
    hf_models.assert_logits(hf_models.load_adapter(out / "base", out / "adapter"), wanted)
    assert not [path for path in out.rglob("*.json") if str(out.parent) in path.read_text()]


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"trainable_token_indices": [4, 7]},
    ],
    ids=str,
)
@pytest.mark.parametrize("ensured", [False, True])
def test_a_tied_model_streams_only_if_peft_keeps_it_tied(live, hf_models, settings, ensured, out):
    import peft

    warnings.simplefilter("ignore")
    base, server = (hf_models.tiny("qwen2", tie_word_embeddings=True) for _ in range(2))
    lora = peft.LoraConfig(r=2, ensure_weight_tying=ensured, **settings)
    model, config = peft.get_peft_model(base, lora).eval(), server.config
    stays_tied = ensured or "trainable_token_indices" in settings
    if not stays_tied:
        for call in (list_hf_weights, iter_hf_weights, WeightDeltas):
            with pytest.raises(UnshardError, match=r"would ignore the head.*allow_mismatch"):
                call(model, config)
    options = {"allow_mismatch": not stays_tied}
    first = dict(iter_hf_weights(model, config, **options))
    deltas = WeightDeltas(model, config, **options)
    hf_models.scramble(model, lambda _, parameter: parameter.requires_grad)
    sent, wanted = dict(iter_hf_weights(model, config, **options)), hf_models.logits(model)
    live.assert_same_bits(live.patched(first, deltas.changes()), sent)
    if stays_tied:
        server.load_state_dict(sent | {"lm_head.weight": sent["model.embed_tokens.weight"]})
        hf_models.assert_logits(server, wanted)
    save_hf(model, config, out)
    hf_models.assert_logits(hf_models.load(out), wanted)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "k_proj", "lm_head"], "use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [4, 7]},
    ],
    ids=str,
)
def test_an_inactive_adapter_is_left_out(hf_models, settings, out):
    import peft

    model = hf_models.adapted(hf_models.tiny("qwen2"), **{"target_modules": ["v_proj"]} | settings)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    hf_models.scramble(model, lambda name, _: ".other" in name)
    for adapter in ("other", "default"):
        model.set_adapter(adapter)
        save_hf(model, model.config, out / adapter)
        hf_models.assert_logits(hf_models.load(out / adapter), hf_models.logits(model.eval()))


@pytest.mark.parametrize(
    "case", ["names-qwen4exp", "vision-ernie45vl-bridge-tp2-ep2", "text-falconh1-pp2"]
)
def test_a_model_loads_its_own_export(live, hf_models, case, out):
    warnings.simplefilter("ignore")
    model = hf_models.load(folder_of(case) / "expected")
    wanted = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_hf(model, model.config, out)
    # The config of an older release lacks some field, so its class has to read it.
    config = read_json(out / "config.json")
    config.pop("use_cache", None)
    spoil(model)
    load_hf(model, config, out)
    live.assert_same_bits(model.state_dict(), wanted)


def test_a_classifier_is_written_with_its_own_pad_token(hf_models, out):
    model = hf_models.tiny("qwen3", "Qwen3ForSequenceClassification", pad_token_id=0)
    given = model.config.to_dict()
    model.config.pad_token_id = 16
    save_hf(model, given, out)
    hf_models.assert_logits(hf_models.load(out), hf_models.logits(model))


def test_after_a_forward_pass_the_fp32_shards_are_exported_and_training_goes_on(live, hf_models):
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy

    from support import fsdp
    from support.ranks import run_ranks

    def train(exporting):
        model = hf_models.tiny("qwen2").train()
        wanted, losses = {n: t.clone() for n, t in model.state_dict().items()}, []
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        fsdp.sharded(model, mp_policy=policy, reshard_after_forward=False)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(3):
            loss = model(hf_models.IDS, labels=hf_models.IDS).loss
            if exporting:
                found = dict(iter_hf_weights(model, model.config))
                if step == 0:
                    live.assert_same_bits(found, wanted)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def rank():
        assert train(exporting=True) == train(exporting=False)

    run_ranks(2, rank)


def test_two_groups_export_their_own_models_at_once(live, hf_models, out):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    from support import fsdp
    from support.ranks import run_ranks

    families, build = ("qwen2", "mixtral"), partial(hf_models.tiny, num_hidden_layers=1)
    sources = [converted(hf_models, build(family), out / family) for family in families]

    def rank():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "job"))["shard"]
        job, group = dist.get_rank() % 2, mesh.get_group()
        model = fsdp.sharded(build(families[job]), mesh)
        check_round_trip(live, model, model.config, sources[job], out / str(job), group=group)
        last = dict(iter_hf_weights(model, model.config, group=group, ranks=2 + job))
        assert bool(last) == (dist.get_rank() >= 2)
        alone = dist.new_subgroups(1)[0]
        with pytest.raises(UnshardError, match="every rank of the model's device mesh"):
            iter_hf_weights(model, model.config, group=alone)

    run_ranks(4, rank)


def test_a_policy_keeps_its_value_head_beside_the_language_model(live, hf_models, out):
    import torch

    def policy(seed):
        torch.manual_seed(seed)
        base = hf_models.scramble(hf_models.tiny("qwen2"), lambda *_: True, seed)
        head = torch.nn.ModuleDict({"summary": torch.nn.Linear(base.config.hidden_size, 1)})
        return torch.nn.ModuleDict({"pretrained_model": base, "v_head": head})

    warnings.simplefilter("ignore")
    model, other = policy(0), policy(1)
    config = model.pretrained_model.config
    live.assert_same_bits(dict(iter_hf_weights(model, config)), model.pretrained_model.state_dict())
    critic = get_weight_saver("qwen2")(model, config, None, is_value_model=True)
    assert critic["score.bias"].equal(model.v_head.summary.bias) and "lm_head.weight" not in critic
    save_hf(model, config, out)
    assert "value_head.safetensors" in snapshot(out)
    load_hf(other, config, out)
    live.assert_same_bits(other.state_dict(), model.state_dict())


def test_what_cannot_be_exported_rightly_is_refused(live, hf_models, out):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor, Partial

    from support.ranks import run_ranks

    hf_models.tiny("qwen2", rms_norm_eps=0.1).save_pretrained(out)

    def rank():
        model = hf_models.tiny("qwen2")
        config = model.config
        # Fields that only steer training may differ, and so may the form of an older release.
        model.config.use_cache, model.config.attention_dropout = False, 0.1
        list_hf_weights(model, TINY["qwen2"] | {"num_hidden_layers": 2})
        with live.refused("rope_theta is 7.0"):
            iter_hf_weights(model, TINY["qwen2"] | {"num_hidden_layers": 2, "rope_theta": 7.0})
        with live.refused("rms_norm_eps is 0.1"):
            load_hf(model, config, out)
        model.model.norm.weight.data[3] += dist.get_rank()
        with live.refused("copies of model.norm.weight"):
            iter_hf_weights(model, config)
        term = DTensor.from_local(torch.ones(32), init_device_mesh("cpu", (2,)), [Partial()])
        model.model.norm.weight = torch.nn.Parameter(term)
        with live.refused("model.norm.weight", "Partial"):
            iter_hf_weights(model, config)
        old = FullyShardedDataParallel(hf_models.tiny("qwen2"), device_id=torch.device("cpu"))
        with live.refused("FSDP1"):
            iter_hf_weights(old, config)

    run_ranks(2, rank)
