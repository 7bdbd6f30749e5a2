"""Read the families, keys and settings of an unpacked package from its source, with no import."""

import ast
import re
from importlib.metadata import distributions

CORE_CONFIGS = (
    "megatron/core/model_parallel_config.py",
    "megatron/core/transformer/transformer_config.py",
    "megatron/core/transformer/heterogeneous/heterogeneous_config.py",
)


def versions(folder):
    """The release of each package in a folder, by the name that pip knows it under."""
    return {d.name.lower().replace("_", "-"): d.version for d in distributions(path=[str(folder)])}


def _trees(folder, *globs, mentioning=""):
    """Yield the syntax tree of each file. A package that has moved its files is an error."""
    files = [file for glob in globs for file in sorted(folder.glob(glob))]
    if not files:
        raise LookupError(f"the package no longer has {' or '.join(globs)}")
    for file in files:
        if mentioning in (text := file.read_text()):
            # Python 3.11 cannot parse the `type` statements and generics of 3.12.
            text = re.sub(r"(?m)^type (\w+).*?=", r"\1 =", text)
            yield ast.parse(re.sub(r"(?m)^(\s*(?:def|class) \w+)\[[^\n(]*\]", r"\1", text))


def _calls(tree, name):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] == name]


def _texts(node):
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _assignments(body):
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield ast.unparse(target), node.value


def config_fields(folder, *globs, endings=("Config", "Provider")):
    """The annotated fields of the classes whose names have one of these endings."""
    classes = (node for tree in _trees(folder, *globs) for node in tree.body)
    configs = (c for c in classes if isinstance(c, ast.ClassDef) and c.name.endswith(endings))
    return {line.target.id for c in configs for line in c.body if isinstance(line, ast.AnnAssign)}


def core_fields(folder):
    """The fields of megatron-core's model configs."""
    endings = "TransformerConfig", "ModelParallelConfig"
    return config_fields(folder, *CORE_CONFIGS, endings=endings)


def bridge_families(folder):
    """Yield the names of each family that Megatron-Bridge converts: its class and `model_type`."""
    for tree in _trees(folder, "megatron/bridge/models/**/*.py", mentioning="register_bridge("):
        constants = dict(_assignments(tree.body))
        for call in _calls(tree, "register_bridge"):
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            values = [given[name] for name in ("source", "model_type") if name in given]
            values = [constants.get(ast.unparse(value), value) for value in values]
            yield tuple(next(iter(_texts(value)), ast.unparse(value)) for value in values)


def swift_families(folder):
    for tree in _trees(folder, "mcore_bridge/model/**/*.py", mentioning="ModelMeta("):
        for call in _calls(tree, "ModelMeta"):
            yield from ((name,) for argument in call.args[1:2] for name in _texts(argument))


def mbridge_families(folder):
    for tree in _trees(folder, "mbridge/models/**/*.py", mentioning="register_model("):
        yield from ((name,) for call in _calls(tree, "register_model") for name in _texts(call))


def verl_families(folder):
    (tree,) = _trees(folder, "verl/models/mcore/registry.py")
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Supported"):
            yield from (tuple(_texts(value)) for _, value in _assignments(node.body))


def generating_classes(folder):
    """The classes of transformers that generate text."""
    (tree,) = _trees(folder, "transformers/models/auto/modeling_auto.py")
    tables = dict(_assignments(tree.body))
    for kind in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
        yield from (
            name for name in _texts(tables[f"MODEL_FOR_{kind}_MAPPING_NAMES"]) if name[0].isupper()
        )


def torchtitan_keys(folder):
    """Yield each model of torchtitan with the pairs of an HF key and the key that it saves."""
    for file in sorted(folder.glob("torchtitan/models/*/state_dict_adapter.py")):
        (tree,) = _trees(file.parent, file.name)
        tables = (node for node in ast.walk(tree) if isinstance(node, ast.Dict))
        items = (pair for table in tables for pair in zip(table.keys, table.values))
        texts = ([getattr(side, "value", None) for side in pair] for pair in items)
        keys = (pair for pair in texts if all(type(key) is str and "." in key for key in pair))
        yield file.parent.name, [[key.replace("{}", "0") for key in pair] for pair in keys]
