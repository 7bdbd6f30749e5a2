"""One reader for each checkpoint format. They know layouts and rank arithmetic, no architecture."""

from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.fsdp import FsdpShards
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.sources.plain_dcp import PlainDcp
from unshard.converters.sources.rank_files import AdapterFiles, RankFiles
from unshard.converters.sources.torch_dist import TorchDist

__all__ = ["FORMATS", "Checkpoint", "HfFolder"]

FORMATS: tuple[type[Checkpoint], ...] = (
    TorchDist,
    RankFiles,
    AdapterFiles,
    FsdpShards,
    PlainDcp,
    PeftFolder,
    HfFolder,
)
