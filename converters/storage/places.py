"""What a user's name for a file or folder stands for."""

import os
import re
from pathlib import Path

from unshard.arch import UnshardError

Location = str | os.PathLike[str]
# pathlib turns `s3://bucket` into `s3:/bucket`.
_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")


def place(location: Location) -> Path:
    text = os.fspath(location)
    if _URL.match(text):
        raise UnshardError(f"{text} is a URL, not a local folder. Give a local path.")
    return Path(os.path.expanduser(text))
