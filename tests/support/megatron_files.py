"""Load and save checkpoints with Megatron's own code, in its trainers' folder layouts."""

import dataclasses
import json
import tempfile
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.mapping import ShardedObject
from safetensors.torch import load_file

from support.megatron_models import assign, build_model, sharded_state, unwrap

CORPUS = Path(__file__).parent.parent / "corpus"
ITERATION = 10


def case_config(case_name):
    """The config that a corpus case should convert to."""
    return json.loads((CORPUS / case_name / "expected" / "config.json").read_text())


def case_probe(case_name):
    """A corpus case's token ids, and the logits of its model before it was saved."""
    probe = load_file(CORPUS / case_name / "probe.safetensors")
    return probe["input_ids"], probe["logits"]


def load_case(case_name, **settings):
    """Build a `megatron-dist-*` case in the current layout; `settings` go to `build_model`."""
    config = case_config(case_name)
    critic = config["architectures"][0].endswith("ForTokenClassification")
    (metadata,) = (CORPUS / case_name / "ckpt").rglob(".metadata")
    return load_dist(build_model(config, **{"value_head": critic, **settings}), metadata.parent)


def load_dist(models, folder):
    """Fill `models` from a `torch_dist` folder, and return them."""
    chunks = unwrap(models)
    # `_extra_state` holds nothing here, and its keys vary between releases.
    state = {
        name: {k: v for k, v in sharded_state(chunk).items() if not isinstance(v, ShardedObject)}
        for name, chunk in _by_name(chunks).items()
    }
    with tempfile.TemporaryDirectory() as temporary:
        if not (Path(folder) / "common.pt").exists():  # newer releases no longer write it
            for path in Path(folder).resolve().iterdir():
                (Path(temporary) / path.name).symlink_to(path)
            torch.save({}, Path(temporary) / "common.pt")
            folder = temporary
        loaded = dist_checkpointing.load(state, str(folder))
    for name, chunk in _by_name(chunks).items():
        assign(chunk, loaded.get(name, {}))
    return models


def save_dist(models, folder, args=None):
    """Write `torch_dist` files straight into `folder`; `args` (see `run_args`) go in common.pt."""
    state = {name: sharded_state(chunk) for name, chunk in _by_name(unwrap(models)).items()}
    if args is not None:
        state.update(_run_state(args))
    Path(folder).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(folder))
    dist.barrier()


def save_ranks(models, folder, args=None, style="megatron-lm"):
    """Write one file per model-parallel rank under `folder`.

    As in verl itself, its style saves from data-parallel rank 0 only, and so can lose experts.
    """
    folder, chunks = Path(folder), unwrap(models)
    writes = mpu.get_data_parallel_rank(with_context_parallel=True) == 0
    if style == "verl":
        path = folder / "model" / _rank_name() / "model.pt"
        content = [chunk.state_dict() for chunk in chunks]
    else:
        assert style == "megatron-lm", style
        path = folder / f"iter_{ITERATION:07d}" / _rank_name() / "model_optim_rng.pt"
        content = {name: chunk.state_dict() for name, chunk in _by_name(chunks).items()}
        content.update(_run_state(run_args(models) if args is None else args))
        writes = writes or mpu.get_expert_data_parallel_rank() == 0
    claims = [None] * dist.get_world_size()
    dist.all_gather_object(claims, path if writes else None)
    if writes and claims.index(path) == dist.get_rank():  # names collide when ETP exceeds TP
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(content, path)
    if style == "megatron-lm" and dist.get_rank() == 0:
        (folder / "latest_checkpointed_iteration.txt").write_text(str(ITERATION))
    dist.barrier()


def run_args(models, **changes):
    """The `args` that Megatron-LM would have saved for these models."""
    chunk = unwrap(models)[0]
    config = chunk.config
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    plain = bool | int | float | str | list | tuple | torch.dtype | None
    args = {name: value for name, value in fields.items() if isinstance(value, plain)}
    args.update(
        num_experts=args.pop("num_moe_experts"),
        norm_epsilon=args.pop("layernorm_epsilon"),
        apply_layernorm_1p=args.pop("layernorm_zero_centered_gamma"),
        swiglu=config.activation_func is torch.nn.functional.silu,
        quick_geglu=config.activation_func.__name__ == "quick_gelu",
        group_query_attention=config.num_query_groups != config.num_attention_heads,
        position_embedding_type=chunk.position_embedding_type,
        max_position_embeddings=chunk.max_position_embeddings,
        rotary_base=chunk.rotary_base,
        rotary_percent=chunk.rotary_percent,
        use_rope_scaling=chunk.rotary_scaling,
        rope_scaling_factor=chunk.rope_scaling_factor,
        untie_embeddings_and_output_weights=not chunk.share_embeddings_and_output_weights,
        vocab_size=None,
        padded_vocab_size=chunk.vocab_size,
        transformer_impl="local",
    )
    return Namespace(**args | changes)


def _run_state(args):
    args = Namespace(**args) if isinstance(args, dict) else args
    return {"args": args, "checkpoint_version": 3.0, "iteration": ITERATION}


def _by_name(chunks):
    return {"model" if len(chunks) == 1 else f"model{i}": chunk for i, chunk in enumerate(chunks)}


def _rank_name():
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    if mpu.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{mpu.get_pipeline_model_parallel_rank():03d}"
    if mpu.get_expert_model_parallel_world_size() > 1:
        name += f"_{mpu.get_expert_model_parallel_rank():03d}"
    return name
