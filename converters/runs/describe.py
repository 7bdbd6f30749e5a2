"""Put together everything that a loader reads beside a save's tensors.

What the run recorded wins, wherever it recorded it. The folder of `--hf-config` fills in what the
run lacks, and then the base does.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from unshard.arch import Spec, UnshardError
from unshard.converters.configs.hf_config import Config, language_config, read_config
from unshard.converters.findings import Findings
from unshard.converters.runs.file_set import FileSet
from unshard.converters.runs.kept_rope import check_rope_is_kept
from unshard.converters.runs.save import Save
from unshard.converters.runs.side_files import side_files_of
from unshard.converters.runs.token_ids import add_stop_tokens, stated_ids, with_token_ids
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import SideFile
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath


class Sources(NamedTuple):
    """The places that may describe a model."""

    save: Save
    base: Save | None
    config_folder: StoragePath | None
    config_given: bool
    """Whether the user named the config's folder."""
    named: StoragePath | None
    """The folder of a model that the run names, if that model is not opened as the base."""
    destination: StoragePath | None
    """The output's folder, in which the user may have put side files already."""


class Description(NamedTuple):
    """A model's config and side files, which agree with each other."""

    config: Config
    files: Mapping[str, SideFile] = {}
    tokens: int | None = None
    """This field and the next two are explained in `Request`."""
    added_tokens: bool = False
    trainers_pad: int | None = None


def describe(
    sources: Sources, config: Config, spec: Spec | None, findings: Findings
) -> Description:
    """Choose a save's side files, and apply what the run changed to them and to the config."""
    save = sources.save
    files = _side_files(sources, config, findings)
    tokenizer = Tokenizer(files)
    origin = files.folders.get(next(filter(hf_files.is_tokenizer, files.folders), ""))
    is_runs_tokenizer = origin in save.side_folders
    if origin and not is_runs_tokenizer:
        findings.notes.append(f"The save has no tokenizer, so the tokenizer is that of {origin}.")
    save.swift.edit_tokenizer(tokenizer, findings)
    stops = save.swift.stop_tokens(tokenizer)
    is_runs_config = sources.config_folder in save.side_folders
    if is_runs_config and files.folders.get(hf_files.GENERATION_CONFIG) not in save.side_folders:
        stops += stated_ids(config, "eos_token_id")  # The base's settings would hide these.
    add_stop_tokens(config, files, tokenizer, stops, findings)

    ids, pad = tokenizer.special_ids(), None
    if sources.config_folder is None:
        config = config | ids
    elif not is_runs_config:
        config = save.swift.edited_config(config, spec, findings)
        config = with_token_ids(
            config, spec, files, _runs_ids(ids, config, save, is_runs_tokenizer)
        )
        if save.is_of_trainer:
            pad = ids.get("eos_token_id")
    elif save.checkpoint.adapter:
        # PEFT saves no config, so this one may be a copy of the base's.
        config = with_token_ids(config, spec, files, _absent(ids, config))
        pad = ids.get("eos_token_id") if save.is_of_trainer else None
    if sources.config_given and save.config_folder:
        check_rope_is_kept(save.config_folder, config, findings)
    added = _has_added_tokens(tokenizer, config, sources)
    return Description(config, files.files, tokenizer.size, added, pad)


def files_for_job(
    folders: Sequence[StoragePath | None], config: Config, findings: Findings
) -> Mapping[str, SideFile]:
    """Return a running model's side files. The first folder has its saved tokenizer."""
    files = side_files_of(folders, config, findings)
    add_stop_tokens(config, files, Tokenizer(files), (), findings)
    return files.files


def _side_files(sources: Sources, config: Config, findings: Findings) -> FileSet:
    save, base, config_folder, config_given, named, destination = sources
    given = [config_folder] if config_folder and config_given else []
    if destination and not any(map(hf_files.is_weights, names_in(destination))):
        given.append(destination)
    found = (base.side_folders if base else {}) | save.side_folders
    folders = [*save.side_folders, *given, *(base.side_folders if base else ()), config_folder]
    if named and _fills_in(named, save, config):
        folders.append(named)
    within = {folder: home for folder, home in found.items() if folder not in given}
    return side_files_of(folders, config, findings, within)


def _fills_in(named: StoragePath, save: Save, config: Config) -> bool:
    """Return whether to take missing files from a folder that the run, and not the user, names."""
    if save.checkpoint.exported and any(map(hf_files.is_tokenizer, names_in(save.checkpoint.path))):
        return save.config_folder is None  # Otherwise the save is a model's whole folder.
    with suppress(UnshardError):
        return read_config(named)[1].get("model_type") == config.get("model_type")
    return hf_files.TOKENIZER_CONFIG in names_in(named)


def _runs_ids(ids: Config, config: Config, save: Save, is_runs_tokenizer: bool) -> Config:
    """Return those ids of the tokenizer that the run's model had in place of its base's."""
    if save.is_of_trainer:
        return ids if is_runs_tokenizer else _absent(ids, config)
    if not is_runs_tokenizer:
        return {}
    # Other trainers score a text at its end token, which a classifier would skip as padding.
    pads_with_end = ids.get("pad_token_id") == ids.get("eos_token_id")
    return {f: n for f, n in ids.items() if not (f == "pad_token_id" and pads_with_end)}


def _absent(ids: Config, config: Config) -> Config:
    """Return those ids for which the config has none."""
    return {field: number for field, number in ids.items() if not stated_ids(config, field)}


def _has_added_tokens(tokenizer: Tokenizer, config: Config, sources: Sources) -> bool:
    """Return whether the run, and not the publisher, gave the tokenizer more ids than rows."""
    size, rows = tokenizer.size or 0, language_config(config).get("vocab_size")
    if type(rows) is not int or size <= rows:
        return False
    with suppress(UnshardError):
        own = Tokenizer(side_files_of([sources.config_folder], {}, Findings())).size
        return own is not None and size > own
    return False
