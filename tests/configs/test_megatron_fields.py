"""Every field of the newest megatron-core's model configs has been given a meaning."""

from collections import Counter
from pathlib import Path

import pytest
import yaml
from peers.stacks import NEWEST
from peers.upstream_source import core_fields

from support.corpus import copy_case
from support.upstream import unpacked
from unshard.arch.megatron.settings import NEUTRAL

CLASSED = yaml.safe_load(Path(__file__).with_name("megatron_fields.yaml").read_text())


@pytest.mark.slow
def test_no_field_is_unclassed():
    fields = core_fields(unpacked(*NEWEST.folders[0]))
    assert len(fields) > 300
    assert sorted(fields.difference(NEUTRAL, *CLASSED.values())) == []


def test_no_field_is_classed_twice():
    counts = Counter(name for names in (NEUTRAL, *CLASSED.values()) for name in names)
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.fixture
def run(tmp_path):
    source = copy_case("megatron-dist-qwen3-verl09", tmp_path) / "ckpt"

    def with_settings(**settings):
        (source / "run_config.yaml").write_text(yaml.safe_dump({"model": settings}))
        return source

    return with_settings


@pytest.mark.parametrize("name", NEUTRAL)
def test_a_feature_that_the_family_lacks_is_refused_by_name(refused, run, name):
    switch = {"position_embedding_type": "mrope"} if name == "mrope_section" else {}
    on = not NEUTRAL[name] if isinstance(NEUTRAL[name], bool) else 30.0
    refused(run(**{name: on}, **switch), words=[name, "--allow-mismatch"])


def test_harmless_fields_pass_whatever_they_say(cli, run, out):
    summary = cli("convert", run(**dict.fromkeys(CLASSED["harmless"], 3)), out).out
    assert "the run's" not in summary
