"""A model that goes to Megatron and back has its own repository's tensors, and no others."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import assert_same, copy_case, expected, folder_of, load_tensors
from unshard.registry import UnshardError, convert, to_megatron

GEMMA, QWEN = "text-gemma4-dense", "text-qwen35moe-hybrid-ep2-mtp"
GLM5, GLM47 = "text-glm5-hybrid-ep2-mtp", "text-glm47flash-tp2-ep2-mtp"
EMBEDDING_COPY = "model.layers.2.embed_tokens.weight"
HEAD_COPY = "model.layers.2.shared_head.head.weight"


def with_unused_kv(tensors):
    """Layers 2 and 3 borrow the K and V of layers 0 and 1."""
    generator = np.random.default_rng(0)
    for layer in 2, 3:
        for module in "k_proj", "v_proj", "k_norm":
            like = tensors[f"model.layers.{layer - 2}.self_attn.{module}.weight"]
            values = generator.normal(size=like.shape).astype(like.dtype)
            tensors[f"model.layers.{layer}.self_attn.{module}.weight"] = values
    return tensors


def with_stacked_mtp_experts(tensors):
    module = "mtp.layers.0.mlp.experts"
    count = sum(name.startswith(module) for name in tensors) // 3
    gate, up, down = (
        np.stack([tensors.pop(f"{module}.{n}.{part}_proj.weight") for n in range(count)])
        for part in ("gate", "up", "down")
    )
    fused = np.concatenate([gate, up], axis=1)
    return tensors | {f"{module}.gate_up_proj": fused, f"{module}.down_proj": down}


def with_experts_apart(tensors):
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        module = name.removesuffix(".gate_up_proj")
        gate, up = np.split(tensors.pop(name), 2, axis=1)
        stacks = {"gate": gate, "up": up, "down": tensors.pop(f"{module}.down_proj")}
        for part, stack in stacks.items():
            tensors |= {f"{module}.{n}.{part}_proj.weight": m.copy() for n, m in enumerate(stack)}
    return tensors


def with_copies(tensors):
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    return tensors | {EMBEDDING_COPY: embedding, HEAD_COPY: head}


def without(*names):
    return lambda tensors: {name: t for name, t in tensors.items() if name not in names}


FORMS = {
    "unused K and V": (GEMMA, with_unused_kv),
    "stacked MTP experts": (QWEN, with_stacked_mtp_experts),
    "experts apart": (QWEN, with_experts_apart),
    "copies": (GLM5, with_copies),
    "no copies": (GLM47, without(EMBEDDING_COPY, HEAD_COPY)),
    "one copy": (GLM47, without(HEAD_COPY)),
}


def repository(form, tmp_path):
    case, change = FORMS[form]
    folder, tensors = copy_case(case, tmp_path) / "expected", change(expected(case))
    assert tensors.keys() != expected(case).keys()
    save_file(tensors, folder / "model.safetensors")
    return folder, tensors


@pytest.mark.parametrize("form", FORMS)
def test_to_megatron_and_back_keeps_the_form(form, tmp_path, out):
    folder, tensors = repository(form, tmp_path)
    assert to_megatron(folder, tmp_path / "start").losses == ()
    convert(tmp_path / "start", out)
    assert_same(load_tensors(out), tensors)


@pytest.mark.parametrize("given", ["base", "hf_config", "index"])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_gets_the_form_of_the_repository_that_is_given(form, given, cli, tmp_path, out):
    folder, tensors = repository(form, tmp_path)
    if given == "index":
        (folder / "model.safetensors").unlink()
        index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    source = folder_of(FORMS[form][0]) / "ckpt"
    convert(source, out, **{"base" if given == "base" else "hf_config": folder})
    got = load_tensors(out)
    assert got.keys() == tensors.keys()
    # The run was not started from these random, unused values.
    used = [
        n for n in got if form != "unused K and V" or not re.search(r"[23]\.self_attn\.[kv]_", n)
    ]
    assert_same({n: got[n] for n in used}, {n: tensors[n] for n in used})
    cli("verify", out, "--source", source)


def test_a_producer_with_no_place_for_unused_tensors_loses_nothing(tmp_path, out):
    folder, _ = repository("unused K and V", tmp_path)
    assert to_megatron(folder, tmp_path / "start", producer="swift").losses == ()
    convert(tmp_path / "start", out)
    assert_same(load_tensors(out), expected(GEMMA))


def test_a_copy_that_was_trained_apart_is_not_dropped_in_silence(tmp_path, out):
    folder, tensors = repository("copies", tmp_path)
    save_file(tensors | {HEAD_COPY: -tensors[HEAD_COPY]}, folder / "model.safetensors")
    with pytest.raises(UnshardError, match=r"shared_head.head.weight differs.*--allow-lossy"):
        to_megatron(folder, out)
    assert not out.exists()
    assert HEAD_COPY in to_megatron(folder, out, allow_lossy=True).losses[0]
