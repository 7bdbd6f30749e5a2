"""LLaMA-Factory and ms-swift take a few steps, and the output must be their model."""

import pytest

from trainers.environments import SLOWER, runs_of, train
from trainers.judging import judge


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize("run", runs_of(*SLOWER))
def test_the_output_is_the_model_in_the_trainers_memory(runs, out, run):
    if not (runs / run).exists():
        train(run.partition("-")[0], runs)
    judge(runs / run, out)
