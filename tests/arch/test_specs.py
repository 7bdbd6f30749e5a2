"""The spec language, spec files and the registry's names."""

import doctest
import json
import pickle
import pkgutil
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module

import pytest
import yaml
from pydantic import ValidationError

from support.corpus import CORPUS
from support.families import TINY
from unshard import arch
from unshard.arch import (
    Direct,
    Linear,
    Link,
    Rule,
    Spec,
    Stack,
    UnknownArchitectureError,
    UnshardError,
)
from unshard.arch.language import rules
from unshard.registry import convert, get_spec, load_spec
from unshard.registry.lookup import all_specs, names_of

NAMES = [spec.name for spec, _ in all_specs()]
CASE = "megatron-dist-qwen2-tied-tp2-pp2"


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("qwen2", "qwen2"),
        ("QWEN2", "qwen2"),
        ("Qwen2ForCausalLM", "qwen2"),
        ("qwen2fortokenclassification", "qwen2"),
        ("LlamaForSequenceClassification", "llama"),
        ("qwen3-moe", "qwen3_moe"),
        ("Qwen3MoeForCausalLM", "qwen3_moe"),
        ("DeepseekV3ForCausalLM", "deepseek_v3"),
        ("kimi_k2", "kimi_k2"),
    ],
)
def test_names_resolve(name, short):
    assert get_spec(name).name == short


def test_an_unknown_name_lists_near_matches():
    with pytest.raises(ValueError, match=r"Did you mean.*mistral") as error:
        get_spec("mistrall")
    assert isinstance(error.value, UnknownArchitectureError)


def test_archs_lists_each_family_with_its_provider(cli):
    listed = json.loads(cli("archs", "--json").out)
    assert {a["name"] for a in listed} == set(NAMES)
    assert {a["provider"] for a in listed} == {"unshard"}
    assert re.search(r"qwen3 +qwen3 +Qwen3ForCausalLM +unshard", cli("archs").out)


def test_specs_are_frozen_all_the_way_down():
    spec = get_spec("llama")
    with pytest.raises(ValidationError):
        spec.name = "other"
    with pytest.raises(ValidationError):
        spec.layer[0].hf = "other"
    with pytest.raises(TypeError, match="frozen"):
        spec.values["dense"] = False
    assert {pickle.loads(pickle.dumps(spec))} == {spec}


def test_derive_replaces_adds_and_drops_rules():
    llama = get_spec("llama")
    shape = "hidden_size", "intermediate_size"
    derived = llama.derive(
        "mine",
        without=("input_layernorm",),
        layer=(
            Linear(megatron="mlp.linear_fc2", hf="mlp.out", shape=shape),
            Direct(megatron="scale", hf="scale", shape=(3,), when="layer % 2"),
        ),
    )
    before, after = ({k.hf for k in spec.links(TINY["llama"])} for spec in (llama, derived))
    layers = [f"model.layers.{n}." for n in range(4)]
    assert after - before == {f"{p}mlp.out.weight" for p in layers} | {
        f"{p}scale" for p in layers[1::2]
    }
    assert before - after == {
        f"{p}{n}.weight" for p in layers for n in ("input_layernorm", "mlp.down_proj")
    }
    with pytest.raises(ValueError, match="no rule or entry typo"):
        llama.derive("mine", without=("typo",))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, [("s", 3)] * 4),
        ({"when": "layer > 1"}, [("s", 3)] * 2),
        ({"shape": ("grown",)}, [("s", 1), ("s", 2), ("s", 3), ("s", 4)]),
        ({"hf": "s{layer // 2}"}, [("s0", 3), ("s0", 3), ("s1", 3), ("s1", 3)]),
        ({"when": "max([n == layer for n in [1, 3]])"}, [("s", 3)] * 2),
    ],
    ids=["alike", "a condition", "through a value", "a name", "in a comprehension"],
)
def test_layers_differ_wherever_a_rule_asks_which_it_is_in(rule, expected):
    added = Direct(**{"megatron": "s", "hf": "s", "shape": (3,), **rule})
    spec = get_spec("llama").derive("mine", layer=(added,), values={"grown": "layer + 1"})
    links = [link for link in spec.links(TINY["llama"]) if link.megatron.endswith(".s")]
    assert [(link.hf.rpartition(".")[2], *link.hf_shape) for link in links] == expected


@pytest.mark.parametrize(
    "expr",
    [
        "__import__('os')",
        "a.__class__",
        "a.b()",
        "[b for a in a for b in a]",
        "2 ** 99",
        "lambda: 1",
        "open('f')",
        "1 +",
        "(" * 300,
    ],
)
def test_an_expression_cannot_reach_outside(expr):
    with pytest.raises(ValidationError):
        Direct(megatron="a", hf="b", shape=(expr,))


@pytest.mark.parametrize("width", [3, "layer + 1"], ids=["alike", "unlike"])
@pytest.mark.parametrize("counts", [(300,), (2000, 2000, 2000)], ids=["over all layers", "in one"])
def test_too_many_links_are_refused_before_all_are_made(monkeypatch, counts, width):
    monkeypatch.setattr(rules, "MOST_LINKS", 1000)
    rule = Direct(megatron="s", hf="s", shape=(width,))
    for count in counts:
        rule = Stack(megatron="stack", hf="stack", count=count, rules=(rule,))
    with pytest.raises(UnshardError, match="over 1,000 tensors"):
        get_spec("llama").derive("mine", layer=(rule,)).links(TINY["llama"])


def test_layers_that_are_alike_are_counted_from_the_first():
    rule = Direct(megatron="s", hf="s", shape=(3,))
    inner = Stack(megatron="inner", hf="inner", count=2000, rules=(rule,))
    outer = Stack(megatron="outer", hf="outer", count=2000, rules=(inner,))
    with pytest.raises(UnshardError, match="over 350,000 tensors"):
        next(outer.links(get_spec("llama").scope(TINY["llama"])))


@pytest.mark.parametrize(("count", "wanted"), [(2, "00 01 10 11"), ("layer + 1", "00 10 11")])
def test_a_stack_in_a_stack_is_numbered_on_both_levels(count, wanted):
    rule = Direct(megatron="w", hf="w", shape=(3,))
    inner = Stack(megatron="inner", hf="b", count=count, rules=(rule,))
    outer = Stack(megatron="outer", hf="a", count=2, rules=(inner,))
    links = outer.links(get_spec("llama").scope(TINY["llama"]))
    assert [(link.megatron, link.hf) for link in links] == [
        (f"outer.{i}.inner.{j}.w", f"a.{i}.b.{j}.w") for i, j in wanted.split()
    ]


class HalfOnly(Rule):
    kind: str = "half_only"

    def links(self, scope):
        size = scope.size("hidden_size")
        yield Link(
            megatron=f"{self.megatron}.weight",
            megatron_shape=(size,),
            take=(range(size // 2),) * 2,
            hf="input_layernorm.weight",
            hf_shape=(size,),
            put=range(size),
        )


def test_a_rule_that_does_not_use_each_row_once_is_refused(out):
    spec = get_spec("qwen2").derive("mine", layer=(HalfOnly(megatron="input_layernorm"),))
    with pytest.raises(UnshardError, match=r"each row of decoder.layers.0.input_layernorm.weight"):
        convert(CORPUS / CASE / "ckpt", out, arch=spec)
    assert not out.exists()


def test_two_rules_for_one_hf_tensor_are_refused(out):
    twice = Direct(megatron="other", hf="input_layernorm.weight", shape=("hidden_size",))
    with pytest.raises(UnshardError, match=r"each row of model.layers.0.input_layernorm.weight"):
        convert(CORPUS / CASE / "ckpt", out, arch=get_spec("qwen2").derive("mine", layer=(twice,)))


@pytest.mark.parametrize("model_type", NAMES)
def test_a_spec_survives_a_file(model_type, tmp_path):
    spec = get_spec(model_type)
    assert Spec.model_validate_json(spec.model_dump_json()) == spec
    (tmp_path / "spec.yaml").write_text(
        yaml.dump(spec.model_dump(mode="json"), Dumper=yaml.CSafeDumper, sort_keys=False)
    )
    assert load_spec(tmp_path / "spec.yaml") == spec


def test_no_two_families_share_a_name():
    names = [
        name.lower().replace("_", "").replace("-", "")
        for spec, _ in all_specs()
        for name in dict.fromkeys(n.replace("-", "_") for n in names_of(spec))
    ]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_a_family_loads_without_the_other_lineages():
    code = (
        "import sys; from unshard.registry import get_spec; get_spec('Qwen3MoeForCausalLM');"
        "print(*(name.rpartition('.')[2] for name in sys.modules if 'arch.families.' in name))"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert sorted(loaded.split()) == ["blocks", "llama", "moe", "qwen"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format_version: 4", "Upgrade unshard"),
        ("{extends: qwen7, name: x}", "Did you mean"),
        ("{extends: qwen2, name: x, layers: []}", "layers: Extra inputs"),
        ("{extends: qwen2}", "name:"),
        ("{extends: qwen2, name: x, layer: [{kind: fusd}]}", "fused_qkv"),
        ("{extends: qwen2, name: x, values: {head_dim: 'a.b()'}}", "values.head_dim"),
        ("{extends: qwen2, name: x, values: {head_dim: 'nothing'}}", "`nothing` is missing"),
        ("{extends: qwen2, name: x, without: 3}", "`without` is a list"),
        ("[1, 2]", "not a YAML mapping"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_bad_spec_file_is_refused(refused, tmp_path, text, words):
    (tmp_path / "spec.yaml").write_text(text)
    refused(CORPUS / CASE / "ckpt", "--spec", tmp_path / "spec.yaml", words=words)


def test_the_examples_in_the_docstrings_of_the_language_run():
    names = (module.name for module in pkgutil.iter_modules(arch.language.__path__))
    modules = arch.errors, *(import_module(f"unshard.arch.language.{name}") for name in names)
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) >= len(arch.__all__)
    assert sum(result.failed for result in results) == 0
