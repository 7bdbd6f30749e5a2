"""Whichever request an object store refuses, a destination is as it was or whole."""

import itertools
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.buckets import DENIED
from support.corpus import CORPUS, snapshot
from unshard.arch import UnshardError
from unshard.converters.files.disk import names_in
from unshard.converters.storage.places import place
from unshard.converters.writers import bucket_stage
from unshard.converters.writers.destination import Destination
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.staging import staged

pytestmark = pytest.mark.slow
SOURCE = CORPUS / "fsdp-v2-qwen2-tied" / "ckpt"
INDEX, SHARD = "model.safetensors.index.json", "model-1.safetensors"
NEW = {"config.json": b"new", SHARD: b"new", INDEX: b"same"}
OLD = {"config.json": b"old", SHARD: b"old", INDEX: b"same", "model-2.safetensors": b"old"}


@pytest.fixture(autouse=True)
def quick_beat(monkeypatch):
    monkeypatch.setattr(bucket_stage, "BEAT", 0.02)


def publish(url, commit=True):
    destination = Destination(path=place(url), overwrite=True)
    with staged(destination, 0, [SHARD]) as stage, writing(destination.path):
        if commit:
            for name, data in NEW.items():
                ((stage.weights if name == SHARD else stage.folder) / name).write_bytes(data)
            stage.commit()


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".unshard/")}


@pytest.mark.parametrize("before", [{}, OLD], ids=["new", "replacing"])
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "for good"])
def test_a_failure_at_any_change(s3, before, lasting):
    """A store that fails for good leaves what a kill at that moment would."""
    outcomes = set()
    for step in itertools.count():
        url, changes = s3.put(f"{s3.bucket()}/model", before), itertools.count()

        def fail(request, step=step, changes=changes):
            if request.changes and not request.path.endswith("/lock"):
                number = next(changes)
                return (number >= step if lasting else number == step) and DENIED
            return None

        s3.before = fail
        with warnings.catch_warnings(action="ignore"):
            try:
                publish(url)
                wanted = NEW
            except UnshardError:
                wanted = before
        s3.reset()
        seen = visible(s3.snapshot(url))
        assert seen == wanted or (lasting and wanted is before and INDEX not in seen)
        publish(url, commit=False)
        assert s3.snapshot(url) == wanted
        outcomes.add(wanted is NEW)
        if next(changes) <= step:
            break
    assert outcomes == {False, True}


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


def test_a_dead_runs_lock_is_taken_over(s3):
    publish(url := s3.put(f"{s3.bucket()}/model", {".unshard/lock": b"dead 7"}))
    assert s3.snapshot(url) == NEW


def test_a_run_that_lost_its_lock_touches_nothing_more(s3, monkeypatch):
    monkeypatch.setattr(bucket_stage, "BEAT", 60)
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
