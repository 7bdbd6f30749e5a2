"""Choose a model's tokenizer, chat templates, processors, generation settings and code.

One rule holds for all of them: the first folder that records a thing supplies it, and later folders
fill in what is left. Loaders can read some things from several files and prefer one of these, so
the choice is made by thing and not by file name. No later folder's file may hide an earlier one's.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence

from unshard.converters.configs.hf_config import Config
from unshard.converters.findings import Findings
from unshard.converters.runs.file_set import Fields, FileSet
from unshard.converters.runs.local_paths import without_local_paths
from unshard.converters.runs.model_files import ModelFolder
from unshard.converters.runs.remote_code import add_code
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import (
    ADDED_TOKENS,
    CONFIG,
    NAMED_TEMPLATES,
    PROCESSOR_CONFIG,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
)
from unshard.converters.storage.paths import real
from unshard.converters.storage.protocol import StoragePath

_VOCABULARY = *hf_files.VOCABULARIES, hf_files.OTHER_VOCABULARY
_PARTS = "image_processor", "video_processor", "feature_extractor", "audio_processor"
"""The parts of a processor, as `processor_config.json` names them."""
_PART_FILES = "preprocessor_config.json", "video_preprocessor_config.json"
_SETTINGS = "*config.json", "config_*.json", SPECIAL_TOKENS, "*_path.json"
log = logging.getLogger(__name__)


def side_files_of(
    paths: Iterable[StoragePath | None],
    config: Config,
    findings: Findings,
    within: Mapping[StoragePath, StoragePath] | None = None,
) -> FileSet:
    """Return the files that go beside a model's weights.

    Args:
        paths: The folders to take files from, in order of preference.
        config: The model's config, whose `auto_map` says which code the model needs.
        findings: Receives the files that cannot be copied, and notes.
        within: For each folder that was found in a save and not named by the user, that save.
            Links are not followed out of a save, or out of a folder that the user named.
    """
    places = list(dict.fromkeys(filter(None, paths)))
    roots = {place: real((within or {}).get(place, place)) for place in places}
    others = [real(place) for place in places if real(place).is_relative_to(roots[place])]
    folders = [ModelFolder(place, roots[place], others).list_files() for place in places]
    layers, files = [folder.files for folder in folders], FileSet()
    _choose_tokenizer(files, layers)
    _choose_templates(files, layers)
    _choose_processors(files, layers)
    _choose_the_rest(files, layers)
    # A folder that merely holds the run, such as a project's, has no code of the model.
    with_code = [f for f in folders if f.files.matching(*_SETTINGS) or (f.path / CONFIG).exists()]
    if missing := add_code(files, config, with_code):
        findings.notes.append(
            f"The model's auto_map needs {', '.join(missing)}, which was not found. Copy the base "
            "model's code into the output, or give that model with --base."
        )
    _report_links(folders, findings)
    for name in files.matching("*.json"):
        # Parsing shows a file that was cut off, or that the trainer is still writing.
        fields = files.value(name)
        if isinstance(fields, dict) and hf_files.matches(name, *_SETTINGS):
            files.set_fields(name, without_local_paths(fields, name, findings))
    Tokenizer(files).suit_transformers_4()
    for name, folder in files.folders.items():
        log.debug("The side file %s is from %s.", name, folder)
    return files


def _choose_tokenizer(files: FileSet, layers: Sequence[FileSet]) -> None:
    """Take the first vocabulary, and the first settings for it."""
    has_vocabulary = False
    for layer in layers:
        if TOKENIZER_CONFIG not in files:
            files.take(layer, TOKENIZER_CONFIG)
            if has_vocabulary:
                # This list describes another vocabulary, and would replace the chosen one's.
                files.remove_fields(TOKENIZER_CONFIG, "added_tokens_decoder")
            files.take(layer, SPECIAL_TOKENS)
        elif not has_vocabulary:
            # Settings were saved without a vocabulary. They add to those of the vocabulary.
            stated = layer.fields(TOKENIZER_CONFIG) | _special_tokens(layer)
            stated.pop("chat_template", None)
            files.set_fields(TOKENIZER_CONFIG, stated | files.fields(TOKENIZER_CONFIG))
        if not has_vocabulary:
            files.take(
                layer, ADDED_TOKENS, *layer.matching(*_VOCABULARY, *hf_files.VOCABULARY_PARTS)
            )
            has_vocabulary = any("/" not in name for name in layer.matching(*_VOCABULARY))


def _special_tokens(layer: FileSet) -> Fields:
    """Return the tokens of `special_tokens_map.json` as plain text, which any file may hold."""
    tokens = layer.fields(SPECIAL_TOKENS).items()
    texts = {role: t.get("content") if isinstance(t, dict) else t for role, t in tokens}
    return {role: text for role, text in texts.items() if isinstance(text, str)}


def _choose_templates(files: FileSet, layers: Sequence[FileSet]) -> None:
    """Take the first chat templates, in a form that both tokenizers and processors read."""
    having = [
        layer for layer in layers if Tokenizer(layer).templates or PROCESSOR_TEMPLATE in layer
    ]
    if not having:
        return
    first = having[0]
    files.take(first, *first.matching(*hf_files.TEMPLATES))
    wanted = next(filter(None, (Tokenizer(layer).templates for layer in having)), {})
    # A processor may have a template of its own. That one holds while the tokenizer's is unchanged.
    for layer in having[1:]:
        if Tokenizer(layer).templates == wanted and TEMPLATE not in first:
            files.take(layer, *layer.matching(*hf_files.TEMPLATES))
        elif Tokenizer(layer).templates == wanted and not files.matching(f"{NAMED_TEMPLATES}/*"):
            files.take(layer, PROCESSOR_TEMPLATE)
    is_elsewhere = Tokenizer(files).templates != wanted
    serves_processor = files.matching(TEMPLATE, PROCESSOR_TEMPLATE)
    had_file = any(layer.matching(TEMPLATE, PROCESSOR_TEMPLATE) for layer in having)
    if is_elsewhere or (had_file and not serves_processor):
        Tokenizer(files).set_templates(wanted)
    if files.folders.get(TOKENIZER_CONFIG) not in first.folders.values() and TEMPLATE in files:
        files.remove_fields(TOKENIZER_CONFIG, "chat_template")


def _choose_processors(files: FileSet, layers: Sequence[FileSet]) -> None:
    """Take each part of the processor from the first folder that has it, in either of its places.

    A part is nested in `processor_config.json`, or has a file of its own. The nested one wins.
    """
    chosen: set[str] = set()
    for layer in layers:
        fields = layer.fields(PROCESSOR_CONFIG)
        nested = {part: fields[part] for part in _PARTS if part in fields}
        if PROCESSOR_CONFIG in files:
            files.update(PROCESSOR_CONFIG, **{p: v for p, v in nested.items() if p not in chosen})
        else:
            files.take(layer, PROCESSOR_CONFIG)
            files.remove_fields(PROCESSOR_CONFIG, *chosen)
            if files.matching(TEMPLATE, PROCESSOR_TEMPLATE):
                files.remove_fields(PROCESSOR_CONFIG, "chat_template")
        apart = {name: _parts_in(layer, name) for name in _PART_FILES if name in layer}
        files.take(layer, *(name for name, parts in apart.items() if not parts <= chosen))
        chosen.update(nested, *apart.values())
        if chosen & {"feature_extractor", "audio_processor"}:
            chosen |= {"feature_extractor", "audio_processor"}  # Two names for one part.


def _parts_in(layer: FileSet, name: str) -> set[str]:
    """Return the parts of a processor that a file of their own describes."""
    if name.startswith("video"):
        return {"video_processor"}
    parts = {part for part in _PARTS if f"{part}_type" in layer.fields(name)}
    return parts or {"image_processor"}


def _choose_the_rest(files: FileSet, layers: Sequence[FileSet]) -> None:
    """Take every other file, and every folder as a whole, from the first folder that has it."""
    chosen = (
        *(*_VOCABULARY, *hf_files.VOCABULARY_PARTS, *hf_files.TEMPLATES, *_PART_FILES),
        *(TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS),
    )
    for layer in layers:
        taken = {name.partition("/")[0] for name in files.files}
        has_modules = hf_files.MODULES in files
        for name in layer.files:
            top, inside, _ = name.partition("/")
            if inside:
                is_unlisted_module = has_modules and not top.endswith("_tokenizer")
                is_wanted = top != NAMED_TEMPLATES and not is_unlisted_module
            else:
                is_wanted = not hf_files.matches(name, *chosen)
            if is_wanted and top not in taken:
                files.take(layer, name)


def _report_links(folders: Sequence[ModelFolder], findings: Findings) -> None:
    """Record the links that were not followed, unless an earlier folder made them needless."""
    supplied: set[str] = set()
    for folder in folders:
        for name in sorted(folder.links_out - supplied):
            text = (
                f"{folder.path / name} is left out, because it is a link to outside the "
                f"checkpoint. Replace the link with a copy of {real(folder.path / name)}."
            )
            if hf_files.matches(name, *hf_files.LICENCES):
                findings.notes.append(text)
            else:
                findings.drop(text)
        supplied |= folder.files.files.keys()
