"""Megatron-Bridge on a CPU: `bridge_peer.py save HF CKPT`, or `bridge_peer.py export CKPT DST`.

The export prints its seconds and megabytes. The seconds leave out the importing of Bridge.
"""

import json
import resource
import sys
import time
from pathlib import Path


def save(hf, checkpoint):
    """Bridge exports only what has its run_config.yaml, so it saves the input itself."""
    from peers.bridges import Bridge

    built = Bridge(hf).fill()
    built.bridge.save_megatron_model(built.models, checkpoint)


def export(checkpoint, output):
    """What `AutoBridge.export_ckpt` does, in a process group that exists already."""
    from megatron.bridge import AutoBridge

    start = time.perf_counter()
    bridge = AutoBridge.from_hf_pretrained(checkpoint.with_name("hf"))
    models = bridge.load_megatron_model(checkpoint, wrap_with_ddp=False)
    bridge.save_hf_pretrained(models, output, show_progress=False)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 976.6


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3] / "tests"))
    from peers.stacks import BRIDGE

    job, paths = globals()[sys.argv[1]], map(Path, sys.argv[2:])
    print(f"\n{sys.argv[1]}", json.dumps(BRIDGE.run(job, *paths, timeout=900)[0]))
