"""The results as text, and the machine that they were measured on."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from contenders import VERL
from measure import MEMORY


def machine(work):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    disk = subprocess.run(["df", "--output=fstype", work], capture_output=True, text=True)
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(MEMORY / 1e9),
        "file_system": disk.stdout.split()[-1],
        "python": platform.python_version(),
        "torch": version("torch"),
        "verl": VERL.split("==")[1],
    }


def describe(result):
    size = f", {result['input_bytes'] / 1e9:.2f} GB" if result["input_bytes"] else ""
    lines = [f"{result['name']}: {result['title']}{size}"]
    lines += [f"  note: {note}" for note in result["notes"]]
    for cache, figures in result["figures"].items():
        for name, own in figures.items():
            spread = f"({min(own['runs']):.2f} to {max(own['runs']):.2f})"
            lines.append(
                f"  {cache}  {name:<16}{own['seconds']:7.2f} s {spread:<18}{own['peak_mb']:6.0f} MB"
            )
            lines += [f"          {k}: {round(n, 3):,}" for k, n in own.get("counts", {}).items()]
    for target in result["targets"]:
        value = "no figure" if target["value"] is None else f"{target['value']:.2f}"
        verdict = "met   " if target["met"] else "MISSED"
        lines.append(f"  {target['cache']}  {verdict} {target['text']} ({value})")
    lines += [f"  FAILED {name}: {error}" for name, error in result["errors"].items()]
    return "\n".join(lines) + "\n"
