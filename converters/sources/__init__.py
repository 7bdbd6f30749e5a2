"""One reader for each checkpoint format. A reader knows files and ranks, but no model family."""

from unshard.converters.sources.accelerate import AccelerateFiles
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.deepspeed import DeepSpeedZero
from unshard.converters.sources.fsdp import FsdpShards
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.sources.plain_dcp import PlainDcp
from unshard.converters.sources.rank_files import AdapterFiles, RankFiles
from unshard.converters.sources.sharded_safetensors import ShardedSafetensors
from unshard.converters.sources.torch_dist import TorchDist
from unshard.converters.sources.torch_save import TorchSave

__all__ = ["FORMATS", "Checkpoint", "HfFolder"]

FORMATS: tuple[type[Checkpoint], ...] = (
    TorchDist,
    RankFiles,
    AdapterFiles,
    FsdpShards,
    DeepSpeedZero,
    AccelerateFiles,
    ShardedSafetensors,
    PlainDcp,
    PeftFolder,
    HfFolder,
    TorchSave,
)
"""In the order in which they are asked whether a folder is theirs."""
