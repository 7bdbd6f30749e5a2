"""A folder that describes a model, for libraries that read configs and tokenizers only by path."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from unshard.converters.hf_model import HfModel
from unshard.converters.storage import hf_files


@contextmanager
def description_of(model: HfModel) -> Iterator[Path]:
    """Give a temporary folder with a model's config and side files, and no weights."""
    with TemporaryDirectory(prefix="unshard-") as name:
        folder = Path(name)
        (folder / hf_files.CONFIG).write_text(json.dumps(model.config), encoding="utf-8")
        for path, file in model.side_files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(hf_files.contents_of(file))
        yield folder
