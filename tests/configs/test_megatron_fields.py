"""Every field of the newest megatron-core's model configs has been given a meaning."""

import ast
from collections import Counter
from pathlib import Path

import pytest
import yaml

from support.corpus import copy_case
from support.upstream import unpacked
from unshard.arch.megatron.settings import NEUTRAL

CLASSED = yaml.safe_load(Path(__file__).with_name("megatron_fields.yaml").read_text())
# Its source is only parsed, so any Python will do.
NEWEST = "megatron-core==0.21.0", "--python-version=3.12", "--ignore-requires-python"
CONFIGS = (
    "model_parallel_config.py",
    "transformer/transformer_config.py",
    "transformer/heterogeneous/heterogeneous_config.py",
)


def fields_of(package):
    trees = (ast.parse((package / file).read_text()) for file in CONFIGS)
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    models = (c for c in classes if c.name.endswith(("TransformerConfig", "ModelParallelConfig")))
    return {line.target.id for c in models for line in c.body if isinstance(line, ast.AnnAssign)}


@pytest.mark.slow
def test_no_field_is_unclassed():
    fields = fields_of(unpacked(*NEWEST) / "megatron" / "core")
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
