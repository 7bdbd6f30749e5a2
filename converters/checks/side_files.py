"""Check a folder's tokenizer and generation config, which no comparison of tensors shows."""

from collections.abc import Iterator

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.configs.hf_config import Config, class_of, head_of_class, read_config
from unshard.converters.hf_model import HfModel
from unshard.converters.runs.file_set import FileSet
from unshard.converters.runs.model_files import files_in
from unshard.converters.runs.same_tokenizer import is_vocabulary, same_meaning
from unshard.converters.runs.token_ids import disagreements, stated_ids, stop_tokens
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.storage.hf_files import CONFIG
from unshard.converters.storage.protocol import StoragePath


def side_file_faults(folder: StoragePath, model: HfModel | None) -> Iterator[str]:
    """Describe how a folder's side files contradict its config, or the model of its checkpoint."""
    if not (folder / CONFIG).is_file():
        return
    try:
        files = files_in(folder)
        for name in files.matching("*.json"):
            files.value(name)
        config = read_config(folder)[1]
        yield from disagreements(config, files)
        if model:
            yield from _pad_difference(config, model.config)
        if model and Tokenizer(files).exists:
            wanted = FileSet(dict(model.side_files))
            yield from _tokenizer_differences(Tokenizer(files), Tokenizer(wanted))
            stops = stop_tokens(config, files)
            if lacking := [n for n in stop_tokens(model.config, wanted) if n not in stops]:
                yield f"generation does not stop at {listing(lacking)}, as the run's model did"
    except UnshardError as error:
        yield from (problem.rstrip(".") for problem in error.problems)


def vocabulary_faults(folder: StoragePath, model: HfModel) -> Iterator[str]:
    """Describe a file of the model's vocabulary that a folder lacks, or has with other tokens."""
    for name, file in model.side_files.items():
        if not is_vocabulary(name):
            continue
        if not (folder / name).is_file():
            yield f"the folder lacks the run's {name}"
        elif not same_meaning(name, folder / name, file):
            yield f"{name} is not the run's"


def _pad_difference(got: Config, wanted: Config) -> Iterator[str]:
    """Describe a classifier that does not skip the run's padding when it picks a token to score."""
    pad = stated_ids(wanted, "pad_token_id")
    is_scorer = head_of_class(class_of(wanted)) == "sequence"
    if is_scorer and pad and stated_ids(got, "pad_token_id") != pad:
        yield f"the config's pad_token_id is not the run's {pad[0]}, so another token may be scored"


def _tokenizer_differences(got: Tokenizer, wanted: Tokenizer) -> Iterator[str]:
    if lacking := [token for token, n in wanted.added.items() if got.id_of(token) != n]:
        yield f"the tokenizer lacks the run's {listing(lacking, 4)}, or has other ids for them"
    ids = got.special_ids()
    for field, number in wanted.special_ids().items():
        if ids.get(field) != number:
            yield f"the tokenizer's {field} is {ids.get(field)}, but the run's is {number}"
    if wanted.templates and got.templates != wanted.templates:
        yield "the chat template is not the run's"
