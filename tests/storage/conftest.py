import pytest

from support.buckets import server


@pytest.fixture
def s3():
    server().reset()
    yield server()
    server().reset()
