"""Time one scenario: its contenders take turns, so that drift in the machine hits them alike."""

import mmap
import os
import shutil
import statistics
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from checkpoints import files_in, size_of

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_LAUNCH = [sys.executable, "-I", "-S", Path(__file__).with_name("launch.py")]


class Failure(Exception):
    """A contender failed, or its output is wrong."""


@dataclass
class Job:
    """What a contender's command and check are given."""

    source: Path | None
    truth: object
    output: Path
    log: Path
    work: Path
    scale: str


def _set_page_cache(folder, cache):
    os.sync()  # Dirty pages cannot be dropped, and their write-back would be charged to this run.
    buffer = bytearray(8 << 20)
    for path in files_in(folder) if folder else []:
        with path.open("rb", buffering=0) as file:
            if cache == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.readinto(buffer):
                    pass


def _prime_memory(size):
    """A virtual machine may give free pages to its host, and getting them back outlasts a copy."""
    pages = size // mmap.PAGESIZE + 1
    with mmap.mmap(-1, pages * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):  # Huge pages only make this quicker.
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(pages)


def _run_once(contender, job, cache, check):
    command = contender.command(job)
    shutil.rmtree(job.output, ignore_errors=True)
    _set_page_cache(job.source, cache)
    if cache == "warm" and job.source:
        _prime_memory(size_of(job.source) * 4 // 3)  # The output, and room to spare.
    try:
        launcher = subprocess.run(
            [*_LAUNCH, job.log, str(contender.open_files), *command],
            env=os.environ | contender.env,
            capture_output=True,
            text=True,
        )
        if launcher.returncode:
            raise Failure(launcher.stderr.splitlines()[-1])
        status, seconds, peak = launcher.stdout.split()
        if int(status):
            raise Failure(f"exit status {status}: {job.log.read_text(errors='replace')[-1000:]}")
        if check:
            contender.check(job)
        return {"seconds": float(seconds), "peak_mb": int(peak) / 1e6} | contender.figures(job)
    finally:
        shutil.rmtree(job.output, ignore_errors=True)


def _summary(runs):
    seconds = [run["seconds"] for run in runs]
    peak = max(run["peak_mb"] for run in runs)
    counts = {"counts": runs[-1]["counts"]} if "counts" in runs[-1] else {}
    return {"seconds": statistics.median(seconds), "peak_mb": peak, "runs": seconds, **counts}


def _race(contenders, job, cache, repeats, errors):
    runs = {contender.name: [] for contender in contenders}
    for turn in range(repeats):
        for contender in contenders[:: -1 if turn % 2 else 1]:
            if contender.name in errors:
                continue
            try:
                runs[contender.name].append(_run_once(contender, job, cache, check=turn == 0))
            except Failure as failure:
                errors[contender.name] = str(failure)
    return {name: _summary(done) for name, done in runs.items() if name not in errors}


def measure(scenario, work, scale, repeats):
    """The scenario's figures and verdicts, as plain data."""
    job = Job(None, None, work / "outputs" / "model", work / "outputs" / "log", work, scale)
    # With whatever an interrupted contender left beside its output.
    shutil.rmtree(job.output.parent, ignore_errors=True)
    job.output.parent.mkdir(parents=True)
    caches, notes, size = list(scenario.caches), [], 0
    if scenario.checkpoint:
        made = scenario.checkpoint.prepare(work, scale)
        job.source, job.truth, size = made.path, made.truth, size_of(made.path)
        notes += [made.note] if made.note else []
    if size > MEMORY / 2 and "cold" in caches:
        caches = ["cold"]
        notes.append("no warm run: input and output do not fit in the page cache")
    repeats, errors = min(repeats, scenario.max_repeats or repeats), {}
    figures = {cache: _race(scenario.contenders, job, cache, repeats, errors) for cache in caches}
    targets = [
        target.judge(figures[cache]) | {"cache": cache}
        for cache in caches
        for target in scenario.targets
    ]
    return {
        "name": scenario.name,
        "title": scenario.title,
        "input_bytes": size,
        "notes": notes,
        "figures": figures,
        "targets": targets,
        "errors": errors,
    }
