"""The checkpoints that real trainers wrote, and how to judge an output.

Those in tests/corpus are folders, which the manual uses too. Those in tests/packed are archives,
to keep the repository small.
"""

import functools
import json
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, for safetensors)
import numpy as np
from safetensors.numpy import load_file

CORPUS = Path(__file__).parent.parent / "corpus"
CASES = sorted(path.parent.name for path in CORPUS.glob("*/case.json"))
PACKED = CORPUS.with_name("packed")
_unpacked = tempfile.TemporaryDirectory(prefix="corpus-")


def packed(*patterns):
    files = (file for pattern in patterns for file in PACKED.glob(f"{pattern}.tar.xz"))
    return sorted(file.name.removesuffix(".tar.xz") for file in files)


@functools.cache
def folder_of(case):
    """`case` is a name of either kind, or a copy."""
    if (CORPUS / case).is_dir():
        return CORPUS / case
    with tarfile.open(PACKED / f"{case}.tar.xz") as archive:
        archive.extractall(_unpacked.name, filter="data")
    return Path(_unpacked.name, case)


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, drop=(), **changes):
    kept = {key: value for key, value in read_json(path).items() if key not in drop}
    Path(path).write_text(json.dumps(kept | changes))


def case_args(case):
    """The flags that a case needs, for any working directory. `case` is a name or a copy."""
    folder = folder_of(case)
    args = read_json(folder / "case.json")["args"]
    return [str(folder / arg) if (folder / arg).is_dir() else arg for arg in args]


def case_options(case):
    """The same flags, as the keywords of the public functions."""
    options, args = {}, case_args(case)
    for flag, value in zip(args, [*args[1:], "--"]):
        if flag.startswith("--"):
            given = True if value.startswith("--") else value
            options[flag[2:].replace("-", "_")] = float(given) if flag == "--lora-alpha" else given
    return options


def copy_case(case, to):
    return Path(shutil.copytree(folder_of(case), Path(to) / case))


def load_tensors(folder):
    """As the safetensors library reads them."""
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        found = load_file(path)
        assert not found.keys() & tensors.keys()
        tensors |= found
    assert tensors, f"no weights in {folder}"
    return tensors


def dist_tensors(folder):
    """Return a distributed checkpoint's tensors as torch's own reader gives them."""
    import torch
    from torch.distributed import checkpoint

    metadata = min(folder.rglob(".metadata"))
    entries = pickle.loads(metadata.read_bytes()).state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size") and "_extra_state" not in key and not key.startswith("optimizer.")
    }
    checkpoint.load(state, checkpoint_id=metadata.parent, no_dist=True)
    return state


def expected(case):
    return load_tensors(folder_of(case) / "expected")


def assert_same(got, wanted, atol=0):
    """Equal keys, dtypes and shapes, and equal bits unless there is a tolerance."""
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        if atol:
            a, b = got[name].astype(np.float64), tensor.astype(np.float64)
            np.testing.assert_allclose(a, b, rtol=0, atol=atol, err_msg=name)
        else:
            assert got[name].tobytes() == tensor.tobytes(), name


def assert_converted(folder, case):
    exact = read_json(folder_of(case) / "case.json")["exact"]
    assert_same(load_tensors(folder), expected(case), atol=0 if exact else 1e-5)


def snapshot(folder):
    """Every file under a folder, with its bytes."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
