"""What a program can see of unshard, as plain data.

Run with a release installed, this records that release: `python surface.py FOLDER`. The tests
beside it hold every later version to the record.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.corpus import CORPUS, case_args, folder_of
from support.families import TINY
from unshard.registry import UnshardError, get_spec, get_weight_loader, get_weight_saver, load_spec
from unshard.tools.cli import main
from unshard.tools.cli.parser import make_parser

MODULES = "unshard.arch", "unshard.converters", "unshard.registry", "unshard.tools"
METHODS = {
    "unshard.arch": ("Spec.derive",),
    "unshard.converters": ("LazyTensor.in_file", "Checkpoint.detect", "Checkpoint.read"),
    "unshard.tools": ("CheckpointManager.save_checkpoint", "CheckpointManager.load_checkpoint"),
}
LINK_FIELDS = (
    *("megatron", "megatron_shape", "take", "hf", "hf_shape", "put", "transposed", "slot"),
    *("part", "rotary", "norm_offset", "role", "keep_dtype", "expert", "loaded_as"),
)
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe"),
    *("deepseek_v3", "kimi_k2", "glm4_moe", "gpt_oss"),
)
CASE = CORPUS / "megatron-lora-dist-tp2"


def parameters(function):
    """Each one's name, kind and default. A default that is no plain value only counts as there."""
    found = []
    for each in inspect.signature(function).parameters.values():
        plain = isinstance(each.default, bool | int | float | str | None)
        default = "required" if each.default is each.empty else repr(each.default) if plain else "?"
        found.append([each.name, each.kind.name, default])
    return found


def signatures():
    found = {
        "saver": parameters(get_weight_saver("llama")),
        "loader": parameters(get_weight_loader("llama")),
    }
    for name in MODULES:
        module = importlib.import_module(name)
        for path in (*module.__all__, *METHODS.get(name, ())):
            thing = module
            for step in path.split("."):
                thing = getattr(thing, step)
            # The manual shows how to call the functions and the manager, and names the rest.
            shown = not isinstance(thing, type) or path == "CheckpointManager"
            found[f"{name}:{path}"] = parameters(thing) if shown else []
    return found


def flags():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        command: {
            flag: {"choices": list(a.choices or ()), "default": a.default, "required": a.required}
            for a in parser._actions
            for flag in a.option_strings or [f"positional {parser._actions.index(a)}"]
        }
        for command, parser in commands.choices.items()
    }


def run(*args):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([str(arg) for arg in args])
    return status, printed.getvalue()


def _fields(value, path=""):
    """The path and type of each field that has a value."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in _fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path} list"}.union(*(_fields(item, f"{path}[]") for item in value))
    return {path, f"{path} {type(value).__name__}"} - {f"{path} NoneType"}


def json_fields(scratch):
    out, other = scratch / "model", CORPUS / "fsdp-v1-llama" / "expected"
    run("convert", CASE / "ckpt", out, *case_args(CASE.name))
    run("convert", CASE / "ckpt", scratch / "cast", *case_args(CASE.name), "--dtype", "float16")
    pieces = "--pieces", "model.layers.0.self_attn.q_proj.weight"
    commands = {
        "archs": ["archs"],
        "inspect": ["inspect", CASE / "ckpt", *case_args(CASE.name), *pieces],
        "inspect a missing folder": ["inspect", scratch / "nothing"],
        "verify --source": ["verify", out, "--source", CASE / "ckpt", *case_args(CASE.name)],
        "verify --against": ["verify", out, "--against", other],
        "verify --logits": ["verify", out, "--against", scratch / "cast", "--logits"],
    }
    return {
        name: sorted(_fields(json.loads(run(*args, "--json")[1])))
        for name, args in commands.items()
    }


def _value(scope, name):
    """A family may inherit a value that it has no use for, nor the fields to work out."""
    with contextlib.suppress(UnshardError):
        return scope[name]
    return None


def meaning(spec, config):
    """The links of the first and last layers and of each head, and what a run is compared with."""
    config = config | {"num_labels": 2, "num_nextn_predict_layers": 1}
    links = (link for head in ("lm", "token") for link in spec.links(config, head))
    some = (k for k in links if not k.expert and not {"1", "2"} & set(k.hf.split(".")))
    scope = spec.scope(config)
    return {
        "links": sorted({repr([getattr(link, name) for name in LINK_FIELDS]) for link in some}),
        "values": {name: _value(scope.at(layer=3), name) for name in spec.values},
        "expects": {name: scope.value(expr) for name, expr in spec.expects.items()},
        "settings": dict(spec.settings),
        "class": spec.hf_class(),
    }


def config_for(file):
    """A spec file is called after the tiny config that it is tried on."""
    return TINY[file.name.partition(".")[0]]


def record(folder):
    def write(name, value):
        (folder / name).write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")

    for family in FAMILIES:
        (folder / "specs" / f"{family}.json").write_text(get_spec(family).model_dump_json() + "\n")
    specs = sorted((folder / "specs").iterdir())
    write(
        "meanings.json", {file.name: meaning(load_spec(file), config_for(file)) for file in specs}
    )
    write("signatures.json", signatures())
    write("flags.json", flags())
    write("report.json", [f.name for f in dataclasses.fields(sys.modules[MODULES[2]].Report)])
    with tempfile.TemporaryDirectory() as scratch:
        write("json-fields.json", json_fields(Path(scratch)))
    for name, (case, *args) in json.loads((folder / "outputs.json").read_text()).items():
        shutil.rmtree(folder / "outputs" / name, ignore_errors=True)
        assert run("convert", folder_of(case) / "ckpt", folder / "outputs" / name, *args)[0] == 0


if __name__ == "__main__":
    record(Path(sys.argv[1]))
