"""The manager refuses a checkpoint whose pickles would run code, and runs none of it."""

import dataclasses
import io
import json
import os
import pickle
import shutil
import sys
import types

import pytest

from support.managers import MANIFEST, manager, on_ranks
from unshard.arch import UnshardError

pytestmark = pytest.mark.slow
RECIPES = "transformer_engine.common.recipe"


class Call:
    """Makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.makedirs, (self.folder,)


def saved(value):
    import torch

    torch.save(value, data := io.BytesIO())
    return data


def as_bytes(value):
    """A value as TransformerEngine keeps it in an `_extra_state`."""
    import torch

    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def edit_metadata(shards, edit):
    metadata = pickle.loads((shards / ".metadata").read_bytes())
    edit(metadata)
    (shards / ".metadata").write_bytes(pickle.dumps(metadata))


def replace_extra_state(shards, value):
    size = (shards / "more.distcp").write_bytes(saved([value]).getvalue())

    def edit(metadata):
        *_, last = (at for index, at in metadata.storage_data.items() if "_extra" in index.fqn)
        last.relative_path, last.offset, last.length = "more.distcp", 0, size

    edit_metadata(shards, edit)


def replace_common(shards, value):
    (shards / "common.pt").write_bytes(saved(value).getvalue())


def edited_copy(original, copy, edit, rank):
    import torch.distributed as dist

    if rank == 0:
        shutil.copytree(original, copy)
        edit(copy / "dist_ckpt")
        listed = json.loads((copy / MANIFEST).read_text())
        listed["files"] = {name: (copy / name).stat().st_size for name in listed["files"]}
        (copy / MANIFEST).write_text(json.dumps(listed))
    dist.barrier()
    return copy


def test_no_pickle_of_a_checkpoint_runs_a_call(tmp_path):
    call = Call(tmp_path / "ran")
    edits = {
        "metadata": lambda shards: edit_metadata(shards, lambda m: setattr(m, "note", call)),
        "common": lambda shards: replace_common(shards, {"note": call}),
        "object": lambda shards: replace_extra_state(shards, call),
        "bytes": lambda shards: replace_extra_state(shards, as_bytes(call)),
        "stream": lambda shards: replace_extra_state(shards, saved(call)),
        "merged": lambda shards: replace_common(shards, {"m": {"_extra_state": as_bytes(call)}}),
    }

    def run():
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Many trainers set this.
        made, rank = manager(1), int(os.environ["RANK"])
        made.save_checkpoint(tmp_path / "sound")
        sys.modules[RECIPES] = types.ModuleType(RECIPES)
        for name, edit in edits.items():
            copy = edited_copy(tmp_path / "sound", tmp_path / name, edit, rank)
            with pytest.raises(UnshardError, match=r"names os\.makedirs, which could run code"):
                made.load_checkpoint(copy)

    on_ranks(2, run)
    assert not (tmp_path / "ran").exists()


def test_the_fp8_state_of_transformer_engine_passes_the_screen(tmp_path):
    def run():
        import torch

        reader = manager(2)
        manager(1).save_checkpoint(tmp_path / "sound")
        for name in "transformer_engine", "transformer_engine.common", RECIPES:
            recipes = sys.modules[name] = types.ModuleType(name)
        recipes.DelayedScaling = dataclasses.make_dataclass("DelayedScaling", ["margin"])
        recipes.DelayedScaling.__module__ = RECIPES
        state = as_bytes({"recipe": recipes.DelayedScaling(0), "scale_fwd": torch.ones(3)})
        edited_copy(
            tmp_path / "sound", tmp_path / "fp8", lambda s: replace_extra_state(s, state), 0
        )
        reader.load_checkpoint(tmp_path / "fp8")
        return {value for p in reader.model.parameters() for value in p.unique().tolist()}

    assert on_ranks(1, run) == [{1}]
