"""Measure what the costliest inputs just below each stated limit cost to convert or refuse.

    python tools/dev/bench/limits.py [NAME ...]

The target for each is 10 CPU seconds and 1 GB.
"""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from unshard.arch.language import expr, rules, scope
from unshard.converters.files import archive, pickles, yaml_files
from unshard.converters.storage import inputs

CORPUS = Path(__file__).parents[3] / "tests" / "corpus"
DENSE, MOE = "megatron-dist-qwen2-tied-tp2-pp2", "megatron-dist-qwen3moe-ep2-tp2"
MARGIN = 0.98


def below(limit, each=1):
    return int(limit * MARGIN) // each


def edit_config(case, **fields):
    (path,) = (p for p in case.rglob("config.json") if "expected" not in p.parts)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return ["--hf-config", path]


def config_of_lists(case):
    return edit_config(case, a=[[]] * below(inputs.MOST_SETTINGS_ITEMS, 2))


def config_of_keys(case):
    return edit_config(case, **dict.fromkeys(map(str, range(below(inputs.MOST_SETTINGS_ITEMS, 2)))))


def tokenizer(case):
    keys = ",".join(f'"{n:024}":{n}' for n in range(below(inputs.MOST_JSON_ITEMS, 2)))
    (case / "ckpt/huggingface/tokenizer.json").write_text('{"model":{"vocab":{' + keys + "}}}")


def yaml(case):
    lists = "[]," * below(yaml_files.MOST_YAML_BYTES, 3)
    (case / "ckpt/run_config.yaml").write_text(f"a: [{lists}]")


def experts(case):
    count = scope.MOST_EXPERTS
    layers = below(rules.MOST_LINKS, 3 * count + 20)
    fields = {"num_experts": count, "num_local_experts": count, "num_hidden_layers": layers}
    return edit_config(case, **fields)


def layers(case):
    count = below(rules.MOST_LINKS, 3 * expr.MOST_LAYERS) - 4
    fields = {"num_experts": count, "num_local_experts": count}
    return edit_config(case, num_hidden_layers=expr.MOST_LAYERS, **fields)


def nested_stacks(case):
    leaf = {"kind": "direct", "shape": ["layer + 1"]}
    inner = [leaf | {"megatron": f"w{n}", "hf": f"w{n}"} for n in range(25)]
    for count in below(scope.MOST_STACKED, 200 * 102), 10, 10:
        inner = [{"kind": "stack", "megatron": "s", "hf": "s", "count": count, "rules": inner}]
    (case / "spec.json").write_text(json.dumps({"extends": "qwen2", "name": "x", "layer": inner}))
    return ["--spec", case / "spec.json"]


def metadata_of(item, steps, case):
    batch = b"](" + item * 1000 + b"e\x94"
    count = below(pickles.MOST_STEPS, 1000 * steps)
    (case / "ckpt/dist_ckpt/.metadata").write_bytes(b"\x80\x04" + batch * count + b".")


def zip_members(case):
    with zipfile.ZipFile(case / "ckpt/dist_ckpt/common.pt", "a") as file:
        for number in range(below(archive.MOST_MEMBERS)):
            file.writestr(f"common/data/x{number}", b"")


def safetensors_header(case):
    entry = '{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'
    count = below(inputs.MOST_JSON_ITEMS, 11)
    header = ("{" + ",".join(f'"t{n}":{entry}' for n in range(count)) + "}").encode()
    shutil.rmtree(case / "ckpt/dist_ckpt")
    (case / "ckpt/huggingface/model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header
    )


INPUTS = {
    "config-lists": (DENSE, config_of_lists),
    "config-keys": (DENSE, config_of_keys),
    "tokenizer": (DENSE, tokenizer),
    "yaml": (DENSE, yaml),
    "experts": (MOE, experts),
    "layers": (MOE, layers),
    "nested-stacks": (DENSE, nested_stacks),
    "pickle-dicts": (DENSE, partial(metadata_of, b"}\x94", 1)),
    "pickle-lists": (DENSE, partial(metadata_of, b"]\x94", 4)),
    "pickle-pops": (DENSE, partial(metadata_of, b"(1", 5)),
    "zip-members": (DENSE, zip_members),
    "safetensors-header": (DENSE, safetensors_header),
}


def main(names):
    for name in names or INPUTS:
        source, prepare = INPUTS[name]
        with tempfile.TemporaryDirectory() as work:
            case = Path(shutil.copytree(CORPUS / source, Path(work, "case")))
            with ProcessPoolExecutor(1) as other:  # A child inherits this process's peak memory.
                flags = other.submit(prepare, case).result() or ()
            command = ["unshard", "convert", case / "ckpt", case / "out", *flags]
            with open(case / "said", "w") as said:
                process = subprocess.Popen(command, stdout=said, stderr=said)
                _, status, used = os.wait4(process.pid, 0)
            first = (case / "said").read_text().replace(str(case), "").partition("\n")[0]
        print(
            f"{name:20} {used.ru_utime + used.ru_stime:5.1f} s {used.ru_maxrss // 1024:5} MB  "
            f"status {os.waitstatus_to_exitcode(status)}  {first[:90]}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
