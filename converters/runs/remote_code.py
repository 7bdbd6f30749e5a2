"""Find the code that a model brings with it. The code is searched as text, and never run."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from posixpath import dirname, join, normpath

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import Config, levels
from unshard.converters.runs.file_set import FileSet
from unshard.converters.runs.model_files import ModelFolder, strings_in
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in

MOST_IMPORTS = 10_000
_RELATIVE_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]+(\([^()]*\)|.*)", re.MULTILINE
)
_QUOTED_FILE = re.compile(r"""["'](?:\./)?([\w/-][\w./-]{0,200})["']""")
_CHOSEN = (
    *hf_files.VOCABULARIES,
    *hf_files.VOCABULARY_PARTS,
    *hf_files.SETTINGS,
    *hf_files.TEMPLATES,
)
"""These files have been chosen among the folders already, and some were left out on purpose."""
_SETTINGS = hf_files.TOKENIZER_CONFIG, "*processor_config.json"


def add_code(files: FileSet, config: Config, folders: Sequence[ModelFolder]) -> list[str]:
    """Add the modules that the model's settings name, with what they import and the data they read.

    Each file comes from the first folder that has it. Return the modules that no folder has.
    """

    def add(name: str) -> bool:
        folder = next((folder for folder in folders if folder.take(name)), None)
        if folder:
            files.take(folder.files, name)
        return folder is not None

    queue = list(dict.fromkeys(_named_modules(files, config)))
    missing = [module for module in queue if not add(module)]
    for name in [*_sentence_modules(files), f"{hf_files.GENERATION_CODE}/generate.py"]:
        if add(name):
            queue.append(name)
    add(f"{hf_files.GENERATION_CODE}/requirements.txt")
    import_count = count(1)
    for module in queue:
        if module not in files:
            continue
        code = files.text(module)
        for choices, is_needed in _imports(module, code):
            if next(import_count) > MOST_IMPORTS:
                raise UnshardError(
                    f"the model's code has over {MOST_IMPORTS:,} relative imports, the limit."
                )
            found = next(filter(add, choices), None)
            if found and found not in queue:
                queue.append(found)
            elif is_needed and not found:
                missing.append(choices[0])
        _add_data(files, code, config, folders)
    return sorted(set(missing))


def _named_modules(files: FileSet, config: Config) -> Iterator[str]:
    """Yield the files of the classes that an `auto_map` or a custom pipeline names."""
    settings = [*levels(config)]
    for name in files.matching(*_SETTINGS):
        fields = files.fields(name)
        settings += fields, *(part for part in fields.values() if isinstance(part, dict))
    classes = [name for fields in settings for name in strings_in(fields.get("auto_map"))]
    pipelines = config.get("custom_pipelines")
    if isinstance(pipelines, dict):
        tasks = (task for task in pipelines.values() if isinstance(task, dict))
        classes += (name for task in tasks for name in strings_in(task.get("impl")))
    for name in classes:
        repository, _, own = name.rpartition("--")
        # transformers fetches `repository--module.Class` from that repository.
        if "." in own and (not repository or repository.startswith(("/", ".", "~"))):
            yield _file_of(own)


def _sentence_modules(files: FileSet) -> Iterator[str]:
    """Yield the files that sentence-transformers' modules would have, were they the model's own."""
    if hf_files.MODULES in files:
        for module in files.value(hf_files.MODULES):
            if isinstance(module, dict) and isinstance(module.get("type"), str):
                yield _file_of(module["type"])


def _file_of(class_name: str) -> str:
    return class_name.rpartition(".")[0].replace(".", "/") + ".py"


def _imports(module: str, code: str) -> Iterator[tuple[list[str], bool]]:
    """Yield the files that each relative import may mean, and whether one of them must exist."""
    for dots, path, names in _RELATIVE_IMPORT.findall(code):
        package = join(dirname(module), *[".."] * (len(dots) - 1), *path.split("."))
        if path:
            yield [normpath(f"{package}.py"), normpath(f"{package}/__init__.py")], True
            yield [normpath(join(dirname(package), "__init__.py"))], False
        for name in re.findall(r"(?:^|[(,])\s*(\w+)", names):
            yield [normpath(join(package, f"{name}.py"))], False


def _add_data(files: FileSet, code: str, config: Config, folders: Sequence[ModelFolder]) -> None:
    """Add the files that code names, itself or through a field of the config that it mentions."""
    names = set(_QUOTED_FILE.findall(code))
    for level in levels(config):
        names |= {value for key, value in level.items() if isinstance(value, str) and key in code}
    for folder in folders:
        # The listing saves a request for each name, where the folder is in an object store.
        held = set(names_in(folder.path))
        for name in sorted(names):
            if name.partition("/")[0] in held and not hf_files.matches(name, *_CHOSEN):
                folder.take_data(name)
                files.take(folder.files, name)
