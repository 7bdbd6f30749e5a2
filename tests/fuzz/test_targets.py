"""The fuzz targets stay in working order, without atheris."""

import pytest
from fuzz.targets import TARGETS

from unshard.arch import UnshardError


@pytest.mark.parametrize("target", TARGETS, ids=lambda t: getattr(t, "case", type(t).__name__))
def test_a_target_accepts_its_seed_and_refuses_half_of_it(target, tmp_path):
    seed = target.seed()
    target.run(seed, tmp_path)
    with pytest.raises(UnshardError):
        target.run(seed[: len(seed) // 2], tmp_path)
