"""`convert --distributed` under real torchrun, on loopback."""

import os
import subprocess
import sys

import pytest

from support.corpus import CORPUS, assert_converted, snapshot

CASE = "megatron-dist-qwen3moe-ep2-tp2"
CKPT = CORPUS / CASE / "ckpt"
SMALL_FILES = "--max-shard-size", "20KB"
# Rank 1 can write no more than a file's beginning. The signal's default ends it on the spot.
FULL_DISK = """
import os, resource, signal, sys
import torch
from unshard.tools.cli import main

if os.environ["RANK"] == "1":
    signal.signal(signal.SIGXFSZ, signal.{reaction})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
sys.exit(main())
"""


def torchrun(*args):
    launcher = [sys.executable, "-B", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.run(
        [*launcher, *map(str, args), *SMALL_FILES, "--distributed"],
        env=os.environ | loopback | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.slow
def test_ranks_write_the_same_bytes_as_one_process(cli, tmp_path, out):
    done = torchrun("-m", "unshard.tools", "convert", CKPT, out)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    assert list(tmp_path.iterdir()) == [out]
    cli("convert", CKPT, tmp_path / "alone", *SMALL_FILES)
    assert len(list(out.glob("*.safetensors"))) > 2
    assert snapshot(out) == snapshot(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize("reaction", ["SIG_IGN", "SIG_DFL"], ids=["an error", "a crash"])
def test_a_failing_rank_fails_the_job_and_leaves_nothing(tmp_path, out, reaction):
    script = tmp_path / "rank.py"
    script.write_text(FULL_DISK.format(reaction=reaction))
    done = torchrun(script, "convert", CKPT, out)
    assert done.returncode != 0
    assert ("cannot be written" if reaction == "SIG_IGN" else "SIGXFSZ") in done.stderr
    assert list(tmp_path.iterdir()) == [script]


def test_a_jobs_variables_are_ignored_without_the_flag(cli, monkeypatch, out):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert "Wrote" in cli("convert", CKPT, out, *SMALL_FILES).out
    assert_converted(out, CASE)


@pytest.mark.slow
def test_the_flag_without_a_launcher_names_torchrun(monkeypatch, refused):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    refused(CKPT, "--distributed", words="torchrun")
