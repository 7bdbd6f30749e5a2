"""The first release as a contender, taken from the repository's history."""

import compileall
import io
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

from measure import Failure

COMMIT = "8153bf6"
_FOLDERS = "arch", "converters", "registry", "tools"
_LAUNCHER = """import sys
from unshard.tools import cli
assert cli.__file__.startswith(sys.path[0]), f"{cli.__file__} is not the release's"
sys.exit(cli.main())
"""


def _launcher(work):
    """A script beside the release's package, which Python therefore finds first."""
    script = work / f"release-{COMMIT}" / "launch_release.py"
    if not script.exists():
        git = ["git", "-C", Path(__file__).parents[3], "archive", COMMIT, *_FOLDERS]
        done = subprocess.run(git, capture_output=True)
        if done.returncode:
            raise Failure(f"this needs a clone that has {COMMIT}: {done.stderr.decode()}")
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(script.with_name("unshard"), filter="data")
        compileall.compile_dir(script.parent, quiet=1)
        script.write_text(_LAUNCHER)
    return script


def released(contender):
    """The same `unshard` command and check, named `release` in place of `unshard`."""
    return replace(
        contender,
        name=contender.name.replace("unshard", "release"),
        command=lambda job: [sys.executable, _launcher(job.work), *contender.command(job)[1:]],
    )
