"""The public names, whose modules load when they are first asked for."""

import subprocess
import sys

import pytest

from unshard import registry


@pytest.mark.parametrize("name", registry.__all__)
def test_each_public_name_is_listed_and_loads(name):
    assert name in dir(registry)
    assert callable(getattr(registry, name))


def test_another_name_cannot_be_imported():
    with pytest.raises(ImportError, match="covert"):
        from unshard.registry import covert  # noqa: F401


def test_one_function_does_not_load_the_others():
    code = "import sys; from unshard.registry import get_spec; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "unshard.registry.lookup" in loaded
    assert not {"unshard.registry.api.live", "unshard.registry.api.convert"} & set(loaded)
