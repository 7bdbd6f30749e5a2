"""Packs the saves of the slower trainers, so that the default tests can use them."""

import io
import tarfile
import tempfile
from pathlib import Path

from support.corpus import PACKED
from trainers.environments import SLOWER, runs_of, train

NAME = "tuned-by-real-trainers"
_KEPT = ".json", ".safetensors", ".jinja"


def pack(folder):
    """Leaves out logs and optimizers, and makes the paths in each run's files relative."""
    with tarfile.open(PACKED / f"{NAME}.tar.xz", "w:xz") as archive:
        for run in runs_of(*SLOWER):
            for file in sorted(path for path in (folder / run).rglob("*") if path.suffix in _KEPT):
                data = file.read_bytes()
                if file.suffix == ".json":
                    data = data.replace(f"{folder / run}/".encode(), b"")
                entry = tarfile.TarInfo(f"{NAME}/{file.relative_to(folder)}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for trainer in SLOWER:
            train(trainer, Path(scratch).resolve())
        pack(Path(scratch).resolve())
