"""Whichever request an object store refuses, a destination is as it was or whole."""

import itertools
from functools import partialmethod
from typing import ClassVar

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import save_file

from support.buckets import DENIED
from support.corpus import CORPUS, snapshot
from unshard.arch import UnshardError
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import place
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish import bucket_stage
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import staged

pytestmark = pytest.mark.slow
SOURCE = CORPUS / "fsdp-v2-qwen2-tied" / "ckpt"
INDEX, SHARD = "model.safetensors.index.json", "model-1.safetensors"
NEW = {"config.json": b"new", SHARD: b"new", INDEX: b"same"}
OLD = {"config.json": b"old", SHARD: b"old", INDEX: b"same", "model-2.safetensors": b"old"}
WEIGHTLESS = {"config.json": b'{"model_type": "x"}', INDEX: b"stale"}


def publish(url, commit=True):
    destination = Destination(path=place(url), overwrite=True)
    with staged(destination, 0, [SHARD]) as stage, writing(destination.path):
        if commit:
            for name, data in NEW.items():
                ((stage.weights if name == SHARD else stage.folder) / name).write_bytes(data)
            stage.commit()


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".unshard/")}


class Flaky(MemoryFileSystem):
    """Far quicker than moto, for trying every step."""

    protocol = "flaky"
    store: ClassVar = {}
    refuses = staticmethod(lambda: False)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky:/"))

    def _change(self, name, path, *args):
        if not path.endswith("/lock") and Flaky.refuses():
            raise ConnectionResetError("injected")
        return getattr(super(), name)(path, *args)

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
            patch.setattr(Flaky, "refuses", answers.__next__)
            try:
                publish(url)
                wanted = after
            except UnshardError:
                wanted = before
        seen = visible(Flaky.files())
        assert seen == wanted or (lasting and wanted is before and INDEX not in seen)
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
    assert {r.kind for r in made if r.path.endswith(".safetensors")} == {"PUT"}


@pytest.fixture
def large(tmp_path):
    """A model of several parts."""
    (folder := tmp_path / "large").mkdir()
    values = np.random.default_rng(0).random((5, 1024, 1400), np.float32)
    tensors = {f"blocks.{n}.weight": tensor for n, tensor in enumerate(values)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text('{"model_type": "any", "architectures": ["AnyModel"]}')
    return folder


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


def test_a_second_run_is_refused_while_the_first_lives(s3, monkeypatch):
    monkeypatch.setattr(bucket_stage, "BEAT", 0.5)
    url = f"{s3.bucket()}/model"
    with staged(Destination(path=place(url)), 0), pytest.raises(UnshardError, match="another run"):
        publish(url)
    assert not s3.snapshot(url)


def test_a_dead_runs_lock_is_taken_over(s3, monkeypatch):
    monkeypatch.setattr(bucket_stage, "BEAT", 0.1)
    publish(url := s3.put(f"{s3.bucket()}/model", {".unshard/lock": b"dead 7"}))
    assert s3.snapshot(url) == NEW


def test_a_run_that_lost_its_lock_touches_nothing_more(s3):
    url = f"{s3.bucket()}/model"
    theirs = {".unshard/lock": b"another", ".unshard/new/config.json": b"theirs"}
    with (
        pytest.raises(UnshardError, match="another run"),
        staged(Destination(path=place(url)), 0) as stage,
    ):
        s3.put(url, theirs)
        stage.commit()
    assert s3.snapshot(url) == theirs
    assert names_in(place(url)) == [".unshard"]
