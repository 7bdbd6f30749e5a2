"""The three stores that the manual names, each through its real client on loopback."""

import threading

import fsspec
import pytest

from support import clouds
from support.buckets import server
from support.corpus import CORPUS, snapshot
from support.folders import large_model
from unshard.arch import UnshardError
from unshard.converters.storage import url as urls
from unshard.converters.storage.paths import place
from unshard.converters.writers.publish import bucket_lock
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import staged
from unshard.registry import convert

pytestmark = pytest.mark.slow
SOURCE = CORPUS / "megatron-dist-qwen2-tied-tp2-pp2" / "ckpt"
BUCKETS = {"s3": lambda: server().bucket(), "gcs": clouds.gcs_bucket, "azure": clouds.azure_bucket}


@pytest.fixture(params=BUCKETS)
def bucket(request):
    return BUCKETS[request.param]()


def upload(folder, url):
    store, path = fsspec.url_to_fs(url)
    for name, data in snapshot(folder).items():
        store.pipe_file(f"{path}/{name}", data)
    return url


def test_a_model_is_read_written_and_replaced(cli, bucket, out):
    ckpt, model = upload(SOURCE, f"{bucket}/run"), f"{bucket}/models/new"
    neighbour = upload(SOURCE.with_name("expected"), f"{model}er")
    for flags in ["--max-shard-size", "20kB"], ["--overwrite"]:
        cli("convert", ckpt, model, *flags)
        cli("convert", SOURCE, out, *flags)
        assert clouds.contents(model) == snapshot(out)
    cli("verify", model, "--source", ckpt)
    assert "already holds a model" in cli("convert", SOURCE, model, status=2).err
    assert clouds.contents(model) == snapshot(out)
    assert clouds.contents(neighbour) == snapshot(SOURCE.with_name("expected"))


def test_a_file_of_several_parts_arrives_whole(cli, bucket, tmp_path, out):
    cli("convert", large := large_model(tmp_path / "large"), f"{bucket}/model")
    cli("convert", large, out)
    assert clouds.contents(f"{bucket}/model") == snapshot(out)


def test_a_second_run_is_refused_while_the_first_lives(bucket, monkeypatch):
    monkeypatch.setattr(bucket_lock, "BEAT", 0.5)
    model = f"{bucket}/model"
    with staged(Destination(path=place(model)), 0), pytest.raises(UnshardError, match="another"):
        convert(SOURCE, model)
    assert not clouds.contents(model)


@pytest.fixture
def azure(monkeypatch):
    """Gives a model's URL, and a function that sets how long Azure's copies of weights take."""
    if not (service := clouds.blob_service()):
        pytest.skip("Azurite's copies cannot be delayed")

    def delay(seconds):
        def copy(blobs, name, data):
            if not name.endswith("safetensors"):
                return service.write(blobs, name, data)
            service.write(blobs, name, b"")
            return seconds and threading.Timer(seconds, service.write, (blobs, name, data)).start()

        monkeypatch.setattr(service, "copy", copy)

    return f"{clouds.azure_bucket()}/model", delay


def test_a_pending_copy_is_waited_for(azure, out):
    model, delay = azure
    delay(0.5)
    convert(SOURCE, model)
    arrived = clouds.contents(model)
    convert(SOURCE, out)
    assert arrived == snapshot(out)


def test_a_copy_that_never_ends_is_an_error(azure, monkeypatch):
    model, delay = azure
    delay(None)
    monkeypatch.setattr(urls, "COPY_PATIENCE", 0.2)
    with pytest.raises(UnshardError, match=r"did not finish copying model\.safetensors"):
        convert(SOURCE, model)
    assert not clouds.contents(model)
