"""Which tokenizer, templates and code go with a model."""

from contextlib import suppress

from unshard.arch import UnshardError
from unshard.converters.findings import Findings
from unshard.converters.runs.save import Save
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import read_bytes, read_json
from unshard.converters.storage.protocol import StoragePath

Files = dict[str, StoragePath]


def side_files(
    config_folder: StoragePath | None,
    given: bool,
    source: Save,
    base: Save | None,
    findings: Findings,
) -> Files:
    """The run's own win over its base's. A tokenizer `given` with the config wins over both."""
    files = hf_files.side_files(config_folder)
    own = _runs_own(source)
    if base and not _has_vocabulary(files):
        files = hf_files.side_files(base.config_folder) | files
    if not (given and _has_vocabulary(files)):
        return _overlaid(files, own)
    unlike = (name for name in own if name not in files or not _same(own[name], files[name]))
    if other := next(filter(hf_files.is_tokenizer, unlike), None):
        findings.notes.append(
            f"The tokenizer is that of --hf-config, but the run saved another in "
            f"{own[other].parent}. If the run added tokens or a template, copy that one."
        )
    return files


def _runs_own(source: Save) -> Files:
    """Nearer folders win."""
    files: Files = {}
    for folder in reversed(source.tokenizer_folders):
        found = hf_files.side_files(folder)
        # Beside a run's saves there may be scripts that are no part of the model.
        files = _overlaid(
            files, found if folder == source.config_folder else hf_files.without_code(found)
        )
    return files


def _overlaid(files: Files, better: Files) -> Files:
    if _has_vocabulary(better):
        files = hf_files.without_tokenizer(files)
    elif _has_template(better):
        files = {name: path for name, path in files.items() if not hf_files.is_template(name)}
    return files | better


def _has_vocabulary(files: Files) -> bool:
    return any(hf_files.is_tokenizer(name) and name != "tokenizer_config.json" for name in files)


def _has_template(files: Files) -> bool:
    """transformers prefers a template's own file to one in the tokenizer's config."""
    with suppress(UnshardError, KeyError):
        if "chat_template" in read_json(files["tokenizer_config.json"]):
            return True
    return any(map(hf_files.is_template, files))


def _same(a: StoragePath, b: StoragePath) -> bool:
    with suppress(UnshardError):
        return a == b or read_bytes(a) == read_bytes(b)
    return False
