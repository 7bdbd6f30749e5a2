import os
from typing import NamedTuple

import pytest

from unshard.tools.cli import main

# No test may reach a real object store. Those that need one start a server on loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # It asks Google what kind of bucket it has.
    AZURE_STORAGE_CONNECTION_STRING="BlobEndpoint=http://127.0.0.1:9/test",
)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `unshard` in this process, and requires the exit status `status`.

    An exception that the command does not mean to raise fails the test with its traceback.
    """
    monkeypatch.setenv("UNSHARD_TRACEBACK", "1")

    def run(*args, status=0):
        capsys.readouterr()
        try:
            found = main([str(arg) for arg in args])
        except SystemExit as stop:
            found = stop.code
        result = Result(found, *capsys.readouterr())
        assert status is None or found == status, result.out + result.err
        return result

    return run


@pytest.fixture
def out(tmp_path):
    """Where a test's output goes. It does not exist yet."""
    return tmp_path / "out"


@pytest.fixture
def refused(cli, out):
    """Requires `convert` to refuse, with all of `words`, and to write nothing."""

    def run(source, *flags, words=()):
        before = sorted(out.parent.iterdir())
        message = cli("convert", source, out, *flags, status=2).err
        assert sorted(out.parent.iterdir()) == before
        for word in [words] if isinstance(words, str) else words:
            assert word in message
        return message

    return run
