"""verl's own Megatron engine, with either checkpoint manager. For use inside a job of `peers`."""

import contextlib
import io
from pathlib import Path
from unittest import mock

import torch
from megatron.core import parallel_state as mpu
from peers import hollow, judging
from verl.trainer.config import CheckpointConfig
from verl.workers import config as configs
from verl.workers.engine.megatron import transformer_impl

from unshard.tools import CheckpointManager

_ON_A_CPU = {
    "use_cpu_initialization": True,
    "gradient_accumulation_fusion": False,
    "apply_rope_fusion": False,
    "moe_permute_fusion": False,
}


def start(folder, ours, *, critic=False, lora=None, checkpoint=None, **engine):
    """An engine as verl's workers start it. With `ours`, the manager's import is changed."""
    torch.cpu.empty_cache = lambda: None
    torch.cuda.mem_get_info = lambda: (0, 0)
    if lora:
        from megatron.bridge.peft import utils

        utils.version = lambda package: hollow.VERSIONS["transformer_engine"]
    model = configs.HFModelConfig(
        path=str(folder), override_config={"attn_implementation": "eager"}, lora=lora or {}
    )
    # mbridge looks for this where transformers 4 had it.
    model.hf_config.rope_theta = model.hf_config.rope_parameters["rope_theta"]
    kind = "MegatronEngineWithValueHead" if critic else "MegatronEngineWithLMHead"
    if critic:
        model.model_type = "value_model"
        model.architectures[0] = model.architectures[0].replace("CausalLM", "TokenClassification")
    made = getattr(transformer_impl, kind)(
        model,
        configs.McoreEngineConfig(
            tensor_model_parallel_size=mpu.get_tensor_model_parallel_world_size(),
            pipeline_model_parallel_size=mpu.get_pipeline_model_parallel_world_size(),
            override_transformer_config=dict(_ON_A_CPU),
            **engine,
        ),
        configs.McoreOptimizerConfig(
            lr=0.01,
            clip_grad=0.0,
            total_training_steps=20,
            lr_decay_style="linear",
            use_checkpoint_opt_param_scheduler=True,
        ),
        CheckpointConfig(**checkpoint or {}),
    )
    manager = CheckpointManager if ours else transformer_impl.MegatronCheckpointManager
    with mock.patch.object(transformer_impl, "MegatronCheckpointManager", manager), quiet():
        made.initialize()
    return made


def quiet():
    return contextlib.redirect_stdout(io.StringIO())


def step(engine):
    """One step on gradients that follow from the weights. Returns the weights after it."""
    engine.optimizer_zero_grad()
    for chunk in engine.module:
        for parameter in filter(lambda p: p.requires_grad, chunk.parameters()):
            parameter.main_grad.copy_((parameter.data.float() * 50 + 1).sin())
    engine.optimizer_step()
    engine.lr_scheduler_step()
    return {name: tensor.clone() for name, tensor in judging.held(engine.module).items()}


def worker(engine):
    """verl 0.7's actor around the engine's model. Its own `init_model` makes the manager."""
    import verl
    from omegaconf import OmegaConf
    from verl.workers import megatron_workers

    defaults = Path(verl.__file__).parent / "trainer/config/_generated_ppo_megatron_trainer.yaml"
    made = object.__new__(megatron_workers.ActorRolloutRefWorker)
    settings, built = engine.model_config, (engine.module, engine.optimizer, engine.lr_scheduler)
    vars(made).update(
        dict.fromkeys(("_is_rollout", "_is_ref", "_is_offload_param", "_is_offload_optimizer")),
        **dict.fromkeys(("enable_routing_replay", "processor", "provider", "peft_cls")),
        _is_actor=True,
        _build_model_optimizer=lambda **_: (*built, settings.hf_config, None),
        config=OmegaConf.load(defaults).actor_rollout_ref,
        architectures=settings.architectures,
        hf_config=settings.hf_config,
        share_embeddings_and_output_weights=settings.share_embeddings_and_output_weights,
        tokenizer=settings.tokenizer,
        tf_config=engine.tf_config,
        bridge=engine.bridge,
    )
    made.config.actor.optim.use_checkpoint_opt_param_scheduler = True
    unused = (
        "omega_conf_to_dataclass",
        "MegatronPPOActor",
        "FlopsCounter",
        "aggressive_empty_cache",
    )
    others = dict.fromkeys(unused, mock.DEFAULT)
    changed = {"MegatronCheckpointManager": CheckpointManager, **others}
    with mock.patch.multiple(megatron_workers, **changed), quiet():
        made.init_model()
    return made
