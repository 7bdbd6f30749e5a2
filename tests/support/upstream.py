"""Trainers and peers to test against. They pin what the project must not, so each set of them is
unpacked into a folder of its own, without its requirements.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("UNSHARD_TEST_CACHE") or Path(sys.prefix, "upstream"))


def unpacked(*requirements):
    """The folder to put on a subprocess's PYTHONPATH. pip's options may be among the arguments."""
    folder = CACHE / hashlib.sha256(repr(requirements).encode()).hexdigest()[:16]
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", partial, *requirements], check=True)
            partial.rename(folder)
    return folder
