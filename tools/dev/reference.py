"""Writes the tables of docs/reference.md from the parser, the docstrings and the constants.

PYTHONPATH=tests python tools/dev/reference.py
"""

import argparse
import ast
import inspect
import re
from collections import defaultdict
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from unshard import arch, registry
from unshard.arch.language import expr, fused, rules, scope
from unshard.converters.checks.compare import Comparison, Difference
from unshard.converters.checks.logits import LogitCheck
from unshard.converters.files import archive, dcp_metadata, pickles, safetensors, torch_file
from unshard.converters.files.yaml_files import MOST_YAML_BYTES
from unshard.converters.reading import workers
from unshard.converters.runs import locate, remote_code
from unshard.converters.sources import catalogue
from unshard.converters.storage import inputs
from unshard.tools.cli.parser import make_parser

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
_MIB = 1 << 20
_LIMITS = {
    "Size of the pickle in a `torch.save` file": f"{pickles.MOST_BYTES // _MIB} MiB",
    "Size of a `.metadata` file": f"{dcp_metadata.MOST_METADATA_BYTES // _MIB} MiB",
    "Instructions in one pickle, besides its tensors' repeated records": pickles.MOST_STEPS,
    "Nesting in a pickle": pickles.MOST_NESTING,
    "Items on a pickle's stack": pickles.MOST_STACK,
    "Items in one dict or list of a pickle": pickles.MOST_ITEMS,
    "Storages in a `torch.save` file": archive.MOST_MEMBERS,
    "Characters of a name in a pickle": pickles.MOST_KEY,
    "Chunks in a distributed checkpoint, the optimizer's included": dcp_metadata.MOST_CHUNKS,
    "Tensors, with stacked layers and experts counted singly": catalogue.MOST_TENSORS,
    "Axes of a tensor": torch_file.MOST_AXES,
    "Zip directory": f"{archive.MOST_DIRECTORY_BYTES // _MIB} MiB",
    "Safetensors header": f"{safetensors.MOST_HEADER_BYTES // 10**6} MB",
    "JSON file": f"{inputs.MOST_TEXT_BYTES // _MIB} MiB",
    "Keys and values in a config or a spec file": inputs.MOST_SETTINGS_ITEMS,
    "Keys and values in other JSON, such as a tokenizer or a header": inputs.MOST_JSON_ITEMS,
    "Nesting in JSON": inputs.MOST_JSON_NESTING,
    "Relative imports in a model's own code": remote_code.MOST_IMPORTS,
    "YAML file": f"{MOST_YAML_BYTES // 1024} KiB",
    "Folders searched under `SRC`": locate.MOST_FOLDERS,
    "Layers in a stack": expr.MOST_LAYERS,
    "Layers and tensors in all stacks, besides experts": scope.MOST_STACKED,
    "Attention heads": fused.MOST_HEADS,
    "Experts in a layer": scope.MOST_EXPERTS,
    "Links of a model": rules.MOST_LINKS,
    "Characters of an expression": expr.MOST_CHARACTERS,
    "`--workers`": workers.MOST_WORKERS,
}


def _table(header, rows):
    lines = header, ("---",) * len(header), *rows
    cells = ([" ".join(str(cell).split()).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _summary(thing):
    return inspect.getdoc(thing).split("\n\n")[0]


def _fields(kind):
    """Each field that the class itself declares, with the docstring that follows it."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return {
        node.target.id: after.value.value if isinstance(after, ast.Expr) else ""
        for node, after in pairwise([*body, None])
        if isinstance(node, ast.AnnAssign)
    }


def commands():
    return make_parser()._subparsers._group_actions[0].choices


def _commands():
    def usage(name, parser):
        places = (action.metavar for action in parser._actions if not action.option_strings)
        return f"`{' '.join(['unshard', name, *places])}`"

    return _table(
        ("Command", "Does"), ((usage(n, p), p.description) for n, p in commands().items())
    )


def _flags():
    users = defaultdict(list)
    for name, parser in commands().items():
        for action in parser._actions:
            if action.option_strings and not isinstance(action, argparse._HelpAction):
                flag = parser._get_formatter()._format_action_invocation(action)
                users[flag, action.help or ""].append(name)
    rows = ((f"`{flag}`", ", ".join(names), text) for (flag, text), names in users.items())
    return _table(("Flag", "Commands", "Meaning"), sorted(rows))


def _functions():
    def call(function):
        plain = inspect.signature(function).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in plain])
        return f"`{function.__name__}{bare}`"

    public = (getattr(registry, name) for name in registry.__all__)
    return _table(
        ("Function", "Does"),
        (
            (call(f), _summary(f))
            for f in public
            if inspect.isfunction(f) or f is registry.WeightDeltas
        ),
    )


def _names():
    modules = (import_module(f"unshard.{n}") for n in ("registry", "tools", "arch", "converters"))
    rows = (
        (f"`{m.__name__}`", _code(n for n in m.__all__ if not inspect.isfunction(getattr(m, n))))
        if m is registry
        else (f"`{m.__name__}`", _code(m.__all__))
        for m in modules
    )
    return _table(("Module", "Other names"), rows)


def _described(*kinds):
    """Fields whose names say it all share a row."""
    rows = []
    for kind in kinds:
        fields = _fields(kind)
        plain = _code(name for name, text in fields.items() if not text)
        rows.append((f"**`{kind.__name__}`**", plain, _summary(kind) if _has_doc(kind) else ""))
        rows += (("", f"`{name}`", text) for name, text in fields.items() if text)
    return _table(("Class", "Fields", "Meaning"), rows)


def _spec():
    """`Spec` has a table under each of its headings, which are the comments between its fields."""
    texts, fields = _fields(arch.Spec), inspect.getsource(arch.Spec).partition("    @")[0]
    tables = []
    for heading, group in re.findall(r"(?s)\n    # ([^\n]+)(.*?)(?=\n    # |$)", fields):
        names = [name for name in texts if f"\n    {name}:" in group]
        rows = ((f"`{name}`", texts[name]) for name in names)
        tables.append(f"### {heading}\n\n{_table(('Field', 'Meaning'), rows)}")
    others = _described(arch.Part, arch.Naming, arch.Module, arch.Link, arch.Cut)
    return "\n".join([*tables, f"### Classes that specs use\n\n{others}"])


def _has_doc(kind):
    return ast.get_docstring(ast.parse(inspect.getsource(kind)).body[0])


def _rules():
    def fields(kind):
        found = _fields(kind).items()
        return "; ".join(
            f"`{n}`: {t.rstrip('.')}" if t else f"`{n}`" for n, t in found if n != "kind"
        )

    public = (getattr(arch, name) for name in arch.__all__)
    kinds = (kind for kind in public if issubclass(kind, arch.Rule) and kind is not arch.Rule)
    rows = (
        (f"`{k.__name__}`", f"`{k.model_fields['kind'].default}`", _summary(k), fields(k))
        for k in kinds
    )
    return _table(("Class", "`kind`", "Does", "Fields"), rows)


def _limits():
    rows = ((what, f"{most:,}" if type(most) is int else most) for what, most in _LIMITS.items())
    return _table(("What", "At most"), rows)


_TABLES = {
    "commands": _commands,
    "flags": _flags,
    "functions": _functions,
    "names": _names,
    "results": lambda: _described(
        registry.Report, registry.Verification, Comparison, Difference, LogitCheck
    ),
    "spec": _spec,
    "rules": _rules,
    "limits": _limits,
}


def page():
    def filled(found):
        return found[1] + _TABLES[found[2]]() + found[3]

    return re.sub(r"(?s)(<!-- (?!end)(\w+).*?-->\n).*?(<!-- end)", filled, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
