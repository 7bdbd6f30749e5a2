"""The output is the model in a real trainer's memory: its logits, chat format and stop tokens."""

import pytest

from support.corpus import folder_of
from trainers.environments import SLOWER, runs_of, train
from trainers.record import NAME

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trl_runs(tmp_path_factory):
    train("trl", folder := tmp_path_factory.mktemp("trl"))
    return folder


@pytest.mark.parametrize("run", runs_of("trl"))
def test_after_a_few_steps_of_trl(trl_runs, out, run):
    from trainers.judging import judge

    judge(trl_runs / run, out)


@pytest.mark.parametrize("run", runs_of(*SLOWER))
def test_from_the_saves_of_the_slower_trainers(out, run):
    from trainers.judging import judge

    judge(folder_of(NAME) / run, out)
