"""`CheckpointManager`, a stand-in for verl's Megatron checkpoint manager."""

import operator
import os
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.group import Group
from unshard.converters.live.modules import check_param_gather, finish_param_gather, unwrap
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.storage.paths import Location, text_of
from unshard.tools.manager import foreign, loading, retention, saving, weights
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.config import ManagerConfig, contents, setting, wants_resharding
from unshard.tools.manager.failures import jointly, warn
from unshard.tools.manager.remote import Remote

# verl passes these too. The model and the optimizer say the same, and cannot be mistaken.
_WORKED_OUT = {
    *("transformer_config", "param_dtype", "share_embeddings_and_output_weights"),
    *("use_distributed_optimizer", "use_dist_checkpointing", "bridge", "provider"),
}


class CheckpointManager:
    """Saves and resumes a Megatron job. Every rank calls each method, with the same arguments.

    Only `model` (a chunk or a list of them, wrapped or not) and `hf_config` (a transformers
    config, a dict or a folder) are required. docs/checkpoint-manager.md describes the rest.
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
        if unknown := sorted(others.keys() - _WORKED_OUT):
            # Not an error: each verl release adds keywords of its own.
            warnings.warn(f"CheckpointManager ignores {listing(unknown)}.", stacklevel=2)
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
            reshardable=wants_resharding(config, role),
        )
        self._saved: list[Path] = []

    def save_checkpoint(
        self,
        local_path: Location,
        hdfs_path: Location | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        """Returns once the checkpoint is whole, uploaded, and older ones have made way."""
        group, doing = TorchGroup(), f"{local_path} could not be saved"
        with jointly(group, doing):
            step, keep = operator.index(global_step), operator.index(max_ckpt_to_keep or 0)
        path, remote, chunks = self._begin(group, local_path, hdfs_path, doing)
        manifest = saving.describe(group, self._job, chunks, step)
        manifest = saving.save(group, self._job, chunks, path, manifest)
        self._saved = [*(other for other in self._saved if other != path), path]
        if remote:
            remote.upload(path, manifest, group)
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
        """Returns the step that was saved, if the checkpoint records it. No path loads nothing."""
        if local_path is None:
            if hdfs_path:
                raise UnshardError(f"{hdfs_path} needs a local_path to be downloaded to.")
            return None
        group, doing = TorchGroup(), f"{local_path} could not be loaded"
        path, remote, chunks = self._begin(group, local_path, hdfs_path, doing)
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
        self, group: Group, local_path: Location, hdfs_path: Location | None, doing: str
    ) -> tuple[Path, Remote | None, list[Any]]:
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
            finish_param_gather(self._job.models, self._job.optimizer)
        return path, remote, chunks


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
