import pytest

from consumers import environments


@pytest.fixture(scope="session")
def vllm():
    with environments.started(environments.VLLM, "consumers.in_vllm") as consumer:
        yield consumer


@pytest.fixture(scope="session")
def transformers_4():
    steps = environments.TRANSFORMERS_4
    with environments.started(steps, "consumers.in_transformers_4") as consumer:
        yield consumer
