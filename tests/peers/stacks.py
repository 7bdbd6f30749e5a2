"""Sets of upstream packages, each imported once by a process of its own that forks the ranks.

    def job(folder):  # At the top level of any file. It imports Megatron inside.
        ...

    results = BRIDGE.run(job, folder, tp=2)

Megatron's models are built on TransformerEngine's wrappers there, and can be filled, saved and
stepped, but have no forward pass.
"""

import atexit
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

from packaging.version import Version

from support.upstream import unpacked

# Recent releases are published for Python 3.12 alone. What the tests use of them runs on 3.11.
ANY_PYTHON = "--only-binary=:all:", "--python-version=3.12", "--ignore-requires-python"
_DEV = Path(__file__).parents[2] / "tools" / "dev"
_HELPERS = "einops==0.8.2", "omegaconf==2.4.0"
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TQDM_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Stack:
    folders: tuple
    """The requirements of each folder on the path. Those that share a package go together."""
    preload: tuple = ()
    """Modules to import before forking."""
    hollow: tuple = ()
    """More packages that are imported but not used."""

    def plus(self, *requirements, preload=(), hollow=()):
        folders = (*self.folders, requirements) if requirements else self.folders
        return replace(
            self, folders=folders, preload=self.preload + preload, hollow=self.hollow + hollow
        )

    def run(self, job, *args, world=None, timeout=180, **layout):
        """Each rank's `job(*args)`. `layout` has `tp`, `pp`, `vpp`, `ep` and `etp`.

        With `layout=None`, Megatron's parallel state is left for the job to start.
        """
        tp, pp, ep, etp = (layout.get(axis, 1) for axis in ("tp", "pp", "ep", "etp"))
        world = world or pp * max(tp, ep * etp)
        worker = _worker(self)
        sizes = None if "layout" in layout else layout
        worker.send((job.__code__.co_filename, job.__name__, args, world, sizes, timeout))
        failure, results = worker.recv()
        assert not failure, failure.partition("\n\nrank ")[0]
        return results


@cache
def _worker(stack):
    folders = [unpacked(*requirements) for requirements in stack.folders]
    path = os.pathsep.join(map(str, [*folders, Path(__file__).parents[1], _DEV]))
    ours, theirs = Pipe()
    process = subprocess.Popen(
        [sys.executable, "-m", "peers.worker", str(theirs.fileno())],
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
        pass_fds=[theirs.fileno()],
    )
    theirs.close()
    atexit.register(lambda: (process.kill(), process.wait()))
    ours.send((stack.preload, stack.hollow))
    return ours


def megatron_core(version):
    options = ANY_PYTHON if Version(version) >= Version("0.17") else ()
    return Stack(((*options, f"megatron-core=={version}"), _HELPERS), ("peers.training",))


def bridges(*requirements):
    """The stacks of Megatron-Bridge and of ms-swift's bridge, on the same packages.

    ms-swift's bridge patches Megatron, so it has a process to itself.
    """
    folders = (*ANY_PYTHON, *requirements), _HELPERS
    return (
        Stack(folders, ("megatron.bridge.training.model_load_save", "peers.bridges")),
        Stack(folders, ("mcore_bridge.model", "mcore_bridge.tuners", "peers.bridges")),
    )


CURRENT = {"megatron-core": "0.21.0", "megatron-bridge": "0.8.0", "mcore-bridge": "1.8.0"}
BRIDGE, SWIFT = bridges(*(f"{name}=={version}" for name, version in CURRENT.items()))
# verl 0.9.1 cannot be imported with megatron-core 0.21, nor ms-swift 4.6.0 with mcore-bridge 1.8.
# Megatron-Bridge has also dropped some families since 0.6.
BRIDGE_06, SWIFT_16 = bridges(
    "megatron-core==0.19.2", "megatron-bridge==0.6.2", "mcore-bridge==1.6.5"
)
OLDEST, NEWEST = megatron_core("0.12.3"), megatron_core(CURRENT["megatron-core"])
