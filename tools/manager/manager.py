"""`CheckpointManager`, a stand-in for verl's Megatron checkpoint manager."""

import inspect
import operator
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.group import Group
from unshard.converters.live.modules import unwrap
from unshard.converters.live.param_gather import check_param_gather, finish_param_gather
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.storage.paths import Location, text_of
from unshard.tools.manager import drift, foreign, hf_side, loading, retention, saving, weights
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.config import (
    ManagerConfig,
    contents,
    refuse_unknown,
    setting,
    wants_resharding,
)
from unshard.tools.manager.failures import jointly, warn
from unshard.tools.manager.remote import Remote

# verl passes these too. The manager reads the same facts from the model and the optimizer.
_UNUSED_KEYWORDS = {
    *("transformer_config", "param_dtype", "share_embeddings_and_output_weights"),
    *("use_distributed_optimizer", "use_dist_checkpointing", "bridge", "provider"),
}


class CheckpointManager:
    """Save and resume a Megatron job. Every rank makes each call, with the same arguments.

    Args:
        model: One model chunk or a list of chunks, wrapped or not.
        hf_config: A transformers config, a dict or a folder. It must agree with the model.
        optimizer: What `get_megatron_optimizer` returned.
        optimizer_scheduler: Any object with `state_dict` and `load_state_dict`.
        checkpoint_contents: The parts to save and load: `model`, `optimizer`, `extra`, `hf_model`.
        allow_mismatch: Go on although the config contradicts the model, or ranks' copies differ.
        allow_lossy: Go on although an export or a load would leave out weights.

    docs/checkpoint-manager.md describes the other keywords, which are verl's.

    Example:
        manager = CheckpointManager(model=chunks, hf_config=config, optimizer=optimizer)
        manager.save_checkpoint("run/global_step_20", global_step=20)
        step = manager.load_checkpoint("run/global_step_20")
    """

    def __init__(
        self,
        *,
        model: Any,
        hf_config: Any = None,
        role: str | None = None,
        arch: str | None = None,
        tokenizer: Any = None,
        optimizer: Any = None,
        optimizer_scheduler: Any = None,
        checkpoint_contents: Any = None,
        allow_mismatch: bool = False,
        allow_lossy: bool = False,
        use_checkpoint_opt_param_scheduler: bool = True,
        model_config: Any = None,
        processing_class: Any = None,
        lr_scheduler: Any = None,
        checkpoint_config: Any = None,
        config: Any = None,
        peft_cls: Any = None,
        use_megatron_fsdp: bool = False,
        **others: Any,
    ) -> None:
        refuse_unknown(
            others, {*inspect.signature(CheckpointManager).parameters, *_UNUSED_KEYWORDS}
        )
        if hf_config is None and model_config is None:
            raise UnshardError("hf_config is missing. Give the model's Hugging Face config.")
        if optimizer is not None and not hasattr(optimizer, "sharded_state_dict"):
            raise UnshardError(
                f"{type(optimizer).__name__} is not one of Megatron's optimizers. "
                "Give what get_megatron_optimizer returned."
            )
        if use_megatron_fsdp:
            raise UnshardError(
                "this manager cannot save a Megatron-FSDP model. Use verl's own for this run; "
                "`unshard convert` reads what it writes."
            )
        given = _either(checkpoint_contents, checkpoint_config)
        save, load = contents(given, optimizer is not None)
        # verl's workers read this around each save.
        self.checkpoint_config = (
            given
            if hasattr(given, "async_save")
            else SimpleNamespace(save_contents=save, load_contents=load, async_save=False)
        )
        self._job = ManagerConfig(
            models=model,
            role=role,
            arch=arch,
            hf_config=_either(hf_config, model_config),
            tokenizer=_either(processing_class, tokenizer),
            optimizer=optimizer,
            scheduler=_either(optimizer_scheduler, lr_scheduler),
            restore_scheduler=use_checkpoint_opt_param_scheduler,
            save_contents=save,
            load_contents=load,
            peft=peft_cls,
            adapters_only=bool(setting(given, "save_lora_only")),
            allow_mismatch=allow_mismatch,
            allow_lossy=allow_lossy,
            reshardable=wants_resharding(config, role),
        )
        group = TorchGroup()
        with jointly(group, "the manager could not be made"):
            self._job.check_objects()
        hf_side.check(group, self._job)
        saving.require_resumable(group, self._job)
        self._saved: list[Path] = []

    def save_checkpoint(
        self,
        local_path: Location,
        hdfs_path: Location | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        """Save a checkpoint, and return once it is whole and uploaded.

        Args:
            local_path: The folder to write, on a file system that all ranks share.
            hdfs_path: An fsspec URL to upload a copy to.
            global_step: The step to record, which `load_checkpoint` returns.
            max_ckpt_to_keep: How many of this run's checkpoints to keep, counting the new one.
        """
        group, doing = TorchGroup(), f"{local_path} could not be saved"
        with jointly(group, doing):
            step, keep = operator.index(global_step), operator.index(max_ckpt_to_keep or 0)
        path, remote, chunks = self._begin(group, local_path, hdfs_path, doing)
        manifest = saving.describe(group, self._job, chunks, step)
        unequal = drift.drifted(group, self._job, chunks)
        # Copies that differ are reported only after the save, so that the run can still resume.
        job = replace(self._job, allow_mismatch=True) if unequal else self._job
        manifest = saving.save(group, job, chunks, path, manifest)
        self._saved = [*(other for other in self._saved if other != path), path]
        if remote:
            remote.upload(path, manifest, group)
        if unequal:
            raise UnshardError(
                f"{path} is saved, but the ranks' copies of {listing(unequal, 4)} drifted apart "
                "in training, and it holds only the first copy. Check that their gradients are "
                "summed over the ranks, or make the manager with allow_mismatch=True."
            )
        with jointly(
            group, f"{path} is saved, but older checkpoints could not be listed", slow=True
        ):
            if group.rank == 0 and keep > 0:
                retention.keep_newest(keep, path, manifest, self._saved)

    def load_checkpoint(
        self,
        local_path: Location | None,
        hdfs_path: Location | None = None,
        del_local_after_load: bool = False,
    ) -> int | None:
        """Restore a checkpoint, and return the step that it records, if any.

        Args:
            local_path: The folder to read. `None` loads nothing.
            hdfs_path: An fsspec URL to download from, if `local_path` holds no whole checkpoint.
            del_local_after_load: Delete the local folder afterwards, if the URL holds a copy.
        """
        if local_path is None:
            if hdfs_path:
                raise UnshardError(f"{hdfs_path} needs a local_path to be downloaded to.")
            return None
        group, doing = TorchGroup(), f"{local_path} could not be loaded"
        path, remote, chunks = self._begin(group, local_path, hdfs_path, doing, loading=True)
        saved = loading.find(group, path, remote)
        if saved is None:
            return foreign.load(group, self._job, chunks, path)
        now = saving.describe(group, self._job, chunks, saved.global_step)
        loading.load(group, self._job, chunks, path, saved, now)
        with jointly(group, doing, slow=True):
            if group.rank == 0 and del_local_after_load and remote:
                try:
                    if not remote.holds(saved):
                        raise UnshardError(f"{remote.url} holds no whole copy of it.")
                    manifests.delete(path, saved)
                except Exception as error:  # The job has resumed, whatever became of the copy.
                    warn(group, f"{path} is not deleted: {error}")
        return saved.global_step

    def _begin(
        self,
        group: Group,
        local_path: Location,
        hdfs_path: Location | None,
        doing: str,
        loading: bool = False,
    ) -> tuple[Path, Remote | None, list[Any]]:
        """Check that the ranks agree and that the weights are ready, for a save or a load.

        Returns the absolute path, the remote copy if there is one, and the bare model chunks.
        """
        with jointly(group, doing):
            if "://" in text_of(local_path):
                raise UnshardError(f"{local_path} is a URL. Give it as hdfs_path.")
            path = Path(os.path.abspath(os.path.expanduser(text_of(local_path))))
            remote = Remote(hdfs_path) if hdfs_path else None
            if remote and remote.is_at(path):
                remote = None
            chunks = list(unwrap(self._job.models))
            weights.require_present(chunks)
            check_param_gather(self._job.models, self._job.optimizer)
        calls = group.gather((str(path), remote and remote.url))
        if len(set(calls)) > 1:
            named = listing(dict.fromkeys(name for call in calls for name in call if name))
            raise UnshardError(f"the ranks name different places: {named}. Give all the same.")
        with jointly(group, doing):
            finish_param_gather(self._job.models, self._job.optimizer, loading)
        return path, remote, chunks


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
