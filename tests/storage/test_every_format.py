"""Every format is read from a URL. These tests need no server, so they run on every Python."""

import fsspec
import pytest

from support.corpus import CASES, CORPUS, case_args, snapshot
from unshard.converters.storage.paths import files_under, place


@pytest.mark.parametrize("case", CASES)
def test_a_url_gives_the_same_bytes_as_a_folder(cli, out, case):
    store, there = fsspec.filesystem("memory"), f"memory://bucket/{case}"
    store.pipe({f"{there}/{name}": data for name, data in snapshot(CORPUS / case).items()})
    flags = [flag.replace(str(CORPUS / case), there) for flag in case_args(case)]
    cli("convert", f"{there}/ckpt", f"{there}/written", *flags)
    cli("convert", CORPUS / case / "ckpt", out, *case_args(case))
    model = place(f"{there}/written")
    written = {str(path.relative_to(model)): path.read_bytes() for path in files_under(model)}
    store.rm(there, recursive=True)
    assert written == snapshot(out)
