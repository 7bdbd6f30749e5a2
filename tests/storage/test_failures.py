"""Whichever request an object store refuses, a destination is as it was or whole."""

import itertools
from functools import partialmethod
from typing import ClassVar

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support.buckets import DENIED
from support.corpus import CORPUS, snapshot
from support.folders import large_model
from unshard.arch import UnshardError
from unshard.converters.storage.paths import place
from unshard.converters.storage.uploads import PART, part_size
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish import bucket_lock, bucket_stage
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import staged

pytestmark = pytest.mark.slow
SOURCE = CORPUS / "fsdp-v2-qwen2-tied" / "ckpt"
INDEX, SHARD = "model.safetensors.index.json", "model-1.safetensors"
NEW = {"config.json": b"new", SHARD: b"new", INDEX: b"same"}
OLD = {"config.json": b"old", SHARD: b"old", INDEX: b"same", "model-2.safetensors": b"old"}
WEIGHTLESS = {"config.json": b'{"model_type": "x"}', INDEX: b"stale"}


def publish(url, commit=True, files=NEW):
    destination = Destination(path=place(url), overwrite=True)
    with staged(destination, 0, [SHARD]) as stage, writing(destination.path):
        if commit:
            for name, data in files.items():
                (stage.folder / name).write_bytes(data)
            stage.commit()


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".unshard/")}


class Flaky(MemoryFileSystem):
    """Far quicker than moto, for trying every step."""

    protocol = "flaky"
    store: ClassVar = {}
    refuses = staticmethod(lambda path: False)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky:/"))

    def _change(self, name, path, *args, **more):
        if path.endswith("/heartbeat"):
            return None
        if not path.endswith("/lock") and Flaky.refuses(path):
            raise ConnectionResetError("injected")
        return getattr(super(), name)(path, *args, **more)

    pipe_file = partialmethod(_change, "pipe_file")
    cp_file = partialmethod(_change, "cp_file")
    rm_file = partialmethod(_change, "rm_file")

    @classmethod
    def files(cls):
        return {name.removeprefix("/b/model/"): file.getvalue() for name, file in cls.store.items()}


fsspec.register_implementation("flaky", Flaky)


@pytest.mark.filterwarnings("ignore:.*could not be cleared")
@pytest.mark.parametrize("before", [{}, OLD, WEIGHTLESS], ids=["new", "replacing", "weightless"])
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "for good"])
def test_a_failure_at_any_change(monkeypatch, before, lasting):
    """A store that fails for good leaves what a kill at that moment would."""
    url, outcomes = "flaky://b/model", set()
    after = NEW | {f"{name}.orig": data for name, data in before.items() if before is WEIGHTLESS}
    for step in itertools.count():
        Flaky.store.clear()
        for name, data in before.items():
            (place(url) / name).write_bytes(data)
        answers = itertools.chain([False] * step, [True], itertools.repeat(lasting))
        with monkeypatch.context() as patch:
            patch.setattr(Flaky, "refuses", lambda path, answers=answers: next(answers))
            try:
                publish(url)
                wanted = after
            except UnshardError:
                wanted = before
        seen = visible(Flaky.files())
        assert seen == wanted or (lasting and wanted is before and not seen.get(INDEX))
        untouched = Flaky.files() == after
        publish(url, commit=False)
        assert Flaky.files() == wanted
        outcomes.add(wanted is after)
        if untouched:
            break
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_a_refused_copy_brings_the_old_model_back(s3, name):
    url, refusals = s3.put(f"{s3.bucket()}/model", OLD), iter([DENIED])

    def fail(request):
        return request.kind == "COPY" and f"/model/{name}" in request.path and next(refusals, None)

    s3.before = fail
    with pytest.raises(UnshardError, match="cannot be written"):
        publish(url)
    assert s3.snapshot(url) == OLD


def test_the_index_is_the_last_to_appear(cli, s3):
    cli("convert", SOURCE, f"{s3.bucket()}/model", "--max-shard-size", "20kB")
    made = [r for r in s3.requests if r.kind in ("PUT", "COPY") and "/.unshard/" not in r.path]
    assert made[-1].path.endswith(INDEX)
    assert {r.kind for r in made} == {"COPY"}


@pytest.fixture
def large(tmp_path):
    return large_model(tmp_path / "large")


def test_a_large_file_goes_up_in_parts_and_is_read_once(cli, s3, large, out):
    source, model = s3.put(f"{s3.bucket()}/large", large), f"{s3.bucket()}/model"
    cli("convert", source, model)
    cli("convert", large, out)
    assert s3.snapshot(model) == snapshot(out)
    assert s3.counts["PART"] > 2
    assert s3.bytes_sent < 1.01 * (large / "model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["PART", "GET"])
def test_a_failure_in_mid_file_leaves_no_parts(cli, s3, large, kind):
    source, model = s3.put(f"{s3.bucket()}/large", large), s3.put(f"{s3.bucket()}/model", OLD)

    def fail(request):
        begun = s3.counts["PART"] > (kind == "PART")
        return begun and request.kind == kind and request.path.endswith("safetensors") and DENIED

    s3.before = fail
    error = cli(
        "convert", source, model, "--overwrite", "--workers", 1 + (kind == "PART"), status=2
    )
    assert "model.safetensors: cannot be" in error.err
    assert (s3.snapshot(model), s3.open_uploads(model)) == (OLD, [])


def test_parts_are_equal_and_few_enough(cli, s3, large):
    cli("convert", large, f"{s3.bucket()}/model")
    *sizes, last = [request.size for request in s3.requests if request.kind == "PART"]
    assert set(sizes) == {PART} and last <= PART
    for mebibytes in 79_999, 80_001, 80_999, 5_000_000:
        assert (mebibytes << 20) / part_size(mebibytes << 20) <= 10_000


def test_a_dead_runs_lock_is_taken_over_and_its_parts_are_dropped(s3, monkeypatch):
    monkeypatch.setattr(bucket_lock, "BEAT", 0.1)
    dead = f"run-{'0' * 32}"
    left = {".unshard/lock": dead.encode(), f".unshard/{dead}/new/config.json": b"{}"}
    url = s3.put(f"{s3.bucket()}/model", left)
    with place(url).store() as (store, _):
        uploads = [
            store.call_s3("create_multipart_upload", Bucket=url.split("/")[2], Key=key)["UploadId"]
            for key in (f"model/.unshard/{dead}/new/{SHARD}", "model/someone else's")
        ]
    publish(url)
    assert (s3.snapshot(url), s3.open_uploads(url)) == (NEW, uploads[1:])


def test_of_two_runs_that_find_no_lock_only_one_gets_it(s3):
    url = f"{s3.bucket()}/model"
    theirs = {".unshard/lock": b"another"}
    s3.before = lambda request: request.kind == "PUT" and s3.put(url, theirs)
    with pytest.raises(UnshardError, match="another run is writing"):
        publish(url)
    assert s3.snapshot(url) == theirs


@pytest.mark.parametrize("before", [{}, OLD], ids=["new", "replacing"])
@pytest.mark.parametrize("publishes", [True, False], ids=["publishes", "gives up"])
def test_a_run_that_is_suspended_at_any_change_spoils_nothing(monkeypatch, before, publishes):
    """The run stops just before a request, and goes on after another run has come and gone."""
    url, theirs = "flaky://b/model", dict.fromkeys(NEW, b"theirs")
    monkeypatch.setattr(bucket_lock, "BEAT", 0.004)
    monkeypatch.setattr(bucket_stage, "at_once", lambda do, items: list(map(do, items)))
    for step in itertools.count():
        Flaky.store.clear()
        for name, data in before.items():
            (place(url) / name).write_bytes(data)
        changes, left = itertools.count(), []

        def suspend(path, changes=changes, left=left, step=step):
            # The one request that nothing can call back is the deletion of an old shard.
            if not path.endswith("model/model-2.safetensors") and next(changes) == step:
                publish(url, publishes, theirs)
                left.append(visible(Flaky.files()))

        with monkeypatch.context() as patch:
            patch.setattr(Flaky, "refuses", suspend)
            try:
                publish(url)
            except UnshardError as error:
                assert "took flaky://b/model over" in str(error)
        if not left:
            break
        assert left[0] in ([theirs] if publishes else [before, NEW])
        assert visible(Flaky.files()) == left[0]
        publish(url, commit=False)
        assert Flaky.files() == left[0]
    assert step > 10
