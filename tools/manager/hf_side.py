"""The checkpoint's `huggingface` folder: the config and tokenizer, and weights on request."""

import json
import re
import shutil
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from unshard.arch import UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters.configs.hf_config import class_of, language_config
from unshard.converters.findings import Findings
from unshard.converters.group import Group
from unshard.converters.live.hf_objects import config_dict, config_folder, save_tokenizer
from unshard.converters.live.modules import unwrap
from unshard.converters.runs.describe import files_for_job
from unshard.converters.runs.local_paths import without_local_paths
from unshard.converters.storage.hf_files import CONFIG
from unshard.converters.writers.new_files import copy_file
from unshard.registry import get_spec, save_hf
from unshard.registry.api.live.check_config import check_config
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.failures import jointly
from unshard.tools.manager.manifest import Manifest

_HEADS: dict[str, HeadKind] = {"critic": "token", "reward": "sequence"}


def check(group: Group, job: ManagerConfig) -> None:
    """Refuse a config that contradicts the model, and a model that could not be exported."""
    check_config(
        job.models, job.hf_config, exports="hf_model" in job.save_contents, **job.live_options
    )
    with jointly(group, "the model could not be described"):
        wanted = language_config(config_dict(job.hf_config)).get("vocab_size") or 0
        # Megatron's settings lack the vocabulary. The language model has its size, with padding.
        modules = (module for chunk in unwrap(job.models) for module in chunk.modules())
        language = next((m for m in modules if hasattr(m, "position_embedding_type")), None)
        findings = Findings(allow_mismatch=job.allow_mismatch)
        if (rows := getattr(language, "vocab_size", None) or wanted) < wanted:
            findings.mismatch(f"the config's vocab_size is {wanted}, but the model's is {rows}")
        findings.refuse()


def write(group: Group, folder: Path, job: ManagerConfig, manifest: Manifest, doing: str) -> None:
    """Write the folder, with the converted weights if the manifest lists `hf_model`."""
    head = _HEADS.get(manifest.role) if manifest.value_head else None
    with jointly(group, doing):
        if group.rank == 0:
            _describe(folder, job, head)
    if "hf_model" in manifest.contents:
        # Export with the config just written, which is the one that `unshard convert` would use.
        described = folder.with_name(".described")
        with jointly(group, doing):
            if group.rank == 0:
                folder.rename(described)
        save_hf(job.models, described, folder, optimizer=job.optimizer, **job.live_options)
        with jointly(group, doing):
            if group.rank == 0:
                for path in described.iterdir():
                    if not (folder / path.name).exists():
                        path.rename(folder / path.name)
                shutil.rmtree(described)


def _describe(folder: Path, job: ManagerConfig, head: HeadKind | None) -> None:
    """Write the config, the tokenizer and the other side files."""
    config = without_local_paths(config_dict(job.hf_config), CONFIG)
    folder.mkdir()
    findings = Findings()
    with TemporaryDirectory() as saved:
        if job.tokenizer is not None:
            save_tokenizer(job.tokenizer, Path(saved))
        files = files_for_job([Path(saved), config_folder(job.hf_config)], config, findings)
        for name, file in files.items():
            copy_file(file, folder / name, fsync=False)
    # A checkpoint is worth more than a side file, so a link that is not followed stops no save.
    for text in findings.dropped:
        warnings.warn(text, stacklevel=2)
    if head:
        # Shapes cannot tell a critic from a reward model, so the config says which.
        named = re.match(r"(\w+)For[A-Z]", class_of(config))
        family = named[1] if named else get_spec(job.arch or config["model_type"]).classes
        config["architectures"] = [family + CLASS_ENDINGS[head]]
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def require_same_vocabulary(folder: Path, job: ManagerConfig) -> None:
    """Refuse a checkpoint whose vocabulary has another size than the model's.

    Megatron takes any difference for padding, and would drop rows or fill them with zeros.
    """
    if (folder / CONFIG).exists():
        saved, now = (
            language_config(config_dict(config)).get("vocab_size")
            for config in (folder, job.hf_config)
        )
        if saved != now:
            raise UnshardError(
                f"{folder / CONFIG} has vocab_size {saved}, and this model has {now}. "
                "Build the model as it was saved."
            )
