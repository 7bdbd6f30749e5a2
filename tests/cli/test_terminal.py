"""What reaches a terminal: a progress bar, and names as nothing but text."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import CORPUS, assert_converted, copy_case

CASE = "fsdp-v1-llama"
ODD = "\x1b]0;title\x07\x9b2J\r\nVerified.\u202e[bold red]x[/nothing]"
SHOWN = r"\x1b]0;title\x07\x9b2J\r\nVerified.\u202e[bold red]x[/nothing]"


def on_a_terminal(*args):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    command = [sys.executable, "-m", "unshard.tools", *map(str, args)]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return shown.decode()


def is_plain(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_then_the_summary(tmp_path):
    out = tmp_path / "[bold]\x1b[31m"
    bar, _, summary = on_a_terminal("convert", CORPUS / CASE / "ckpt", out).partition("Read   ")
    assert "Converting" in bar and "kB" in bar
    assert r"[bold]\x1b[31m: LlamaForCausalLM" in summary
    assert "\x1b" not in summary
    assert_converted(out, CASE)


def test_odd_tensor_names_stay_text(cli, tmp_path):
    for number in 0, 1:
        (tmp_path / str(number)).mkdir()
        tensors = {ODD: np.full(3, number, "f4"), f"{ODD}{number}": np.ones(1, "f4")}
        save_file(tensors, tmp_path / str(number) / "model.safetensors")
    args = "verify", tmp_path / "0", "--against", tmp_path / "1"
    shown = cli(*args, status=1).out
    assert is_plain(shown) and shown.count(SHOWN) == 3
    shown = cli(*args, "--json", status=1).out
    assert is_plain(shown) and json.loads(shown)["tensors"]["findings"][0]["name"] == ODD


def test_odd_folder_names_stay_text_in_every_command(cli, tmp_path):
    ckpt = copy_case(CASE, tmp_path / ODD.replace("/", "") / "\udcff") / "ckpt"
    out = ckpt.with_name("out")
    for args in (
        ("convert", ckpt, out),
        ("convert", ckpt, out),
        ("inspect", ckpt, "--pieces"),
        ("prune", ckpt, "--converted", out),
        ("verify", out, "--source", out / "absent"),
    ):
        shown = "".join(cli(*args, status=None)[1:])
        assert is_plain(shown) and SHOWN.replace("/", "") + r"/\udcff" in shown
