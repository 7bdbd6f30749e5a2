"""Each family as its producers store it: their checkpoints, and ours for them."""

import json
from functools import cache
from itertools import chain

import numpy as np
import pytest
from safetensors.numpy import save_file

from families_table import evidence, producer_of
from support.corpus import (
    assert_converted,
    assert_same,
    case_args,
    copy_case,
    dist_tensors,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    packed,
    read_json,
)
from unshard.arch.language.variants import variants
from unshard.converters.sources.torch_dist import TorchDist
from unshard.registry import convert, get_spec, inspect, to_megatron
from unshard.registry.lookup import all_specs, spec_for

CASES = packed("text-*", "vision-*", "peer-*")


@pytest.mark.parametrize("case", packed("peer-*"))
def test_what_a_peer_saved_is_what_it_imported(case, cli, out):
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case))
    assert_converted(out, case)


def test_every_family_has_outside_evidence():
    assert [spec.name for spec, _ in all_specs() if not evidence()[spec.name]] == []
    assert len(all_specs()) >= 60


@cache
def family_of(case):
    return spec_for(read_json(folder_of(case) / "expected" / "config.json"))


@pytest.mark.parametrize("name", [spec.name for spec, _ in all_specs()])
def test_to_megatron_and_back_is_bit_for_bit_for_each_producer(name, tmp_path):
    cases = [case for case in CASES if family_of(case).name == name]
    if not cases:
        # Real Megatron loads those; see test_families.py.
        inside = {family_of(case).language.name for case in CASES}
        assert "logits" in evidence()[name] or name in {"ministral3", *inside}
        return
    for producer in dict.fromkeys(v.producers[0] for v in variants(family_of(cases[0]))):
        case = max(cases, key=lambda case: ("mtp" in case, producer_of(case) == producer))
        to_megatron(folder_of(case) / "expected", tmp_path / producer, producer=producer)
        convert(tmp_path / producer, tmp_path / f"{producer}-back")
        assert_same(load_tensors(tmp_path / f"{producer}-back"), expected(case))


# `--producer` writes the form that the producer has by default.
OTHER_FORMS = {
    "text-qwen3next-swift-split-pp2",
    "peer-qwen35moe-hfnet-swift",
    "text-qwen3next-tp2-ranks",
    "vision-qwen3vl-bridge-tp2-ranks",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted(set(CASES) - OTHER_FORMS))
def test_to_megatron_writes_the_producers_own_keys_and_tensors(case, out):
    import torch

    producer = "hybrid" if "hybridmodel" in case else producer_of(case)
    written_by = read_json(folder_of(case) / "case.json")["written_by"]
    if producer == "bridge" and "megatron-bridge 0.6" in written_by.lower():
        producer = "bridge-0.6"
    to_megatron(folder_of(case) / "expected", out, producer=producer)
    ours, theirs = dist_tensors(out), dist_tensors(folder_of(case) / "ckpt")
    assert theirs.keys() - ours.keys() == set()
    # Layer specs disagree on the keys of some norms, so those are written under both.
    extra = [key for key in ours.keys() - theirs.keys() if "norm" not in key]
    # A producer that needs a base left tensors out of its own checkpoint.
    assert bool(extra) == ("--base" in case_args(case)), extra
    for key, tensor in theirs.items():
        padded = key.endswith(("word_embeddings.weight", "output_layer.weight"))
        wanted = tensor[: len(ours[key])] if padded else tensor
        assert torch.equal(ours[key].float(), wanted.float()), key


@pytest.mark.parametrize(
    ("case", "producer"),
    [
        ("text-qwen3next-tp2-ep2", "bridge"),
        ("text-qwen35-hybrid-tp2", "bridge"),
        ("text-qwen3next-swift-tp2", "swift"),
        ("text-qwen3next-slime-tp2", "slime"),
        ("vision-qwen35-mbridge-tp2", "mbridge"),
        ("vision-qwen35-swift-tp2", "swift"),
        ("peer-gemma4moe-swift", "swift"),
    ],
)
def test_inspect_names_the_producer(case, producer):
    folder = folder_of(case)
    assert inspect(folder / "ckpt", hf_config=folder / "expected")["producer"] == producer


def test_a_producer_that_the_names_contradict_is_refused(refused):
    case = "text-qwen3next-swift-tp2"
    flags = *case_args(case), "--producer", "bridge"
    refused(folder_of(case) / "ckpt", *flags, words=("--producer", "swift"))


def test_an_unknown_producer_is_refused_with_the_choices(refused):
    case = "text-qwen3next-swift-tp2"
    refused(folder_of(case) / "ckpt", *case_args(case), "--producer", "x", words="slime")


@pytest.mark.parametrize("producer", ["bridge", "bridge-0.6", "Megatron_Bridge"])
@pytest.mark.parametrize("case", ["text-qwen35-tp2", "text-qwen35-hybrid-tp2"])
def test_reading_needs_no_release(case, producer, cli, out):
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case), "--producer", producer)
    assert_converted(out, case)


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("text-qwen35-hybrid-tp2", "G-*-G-"),
        ("text-qwen35moe-hybrid-ep2-mtp", "GE*E/*E"),
        ("text-glm5-hybrid-ep2-mtp", "D-DE/DE"),
        ("vision-qwen35-hybrid-bridge-tied-tp2", "G-*-"),
    ],
)
def test_to_megatron_records_the_layer_pattern_that_bridge_has(case, pattern, tmp_path, out):
    to_megatron(folder_of(case) / "expected", tmp_path / "start", layout="release")
    args = TorchDist(tmp_path / "start" / "release").settings()
    assert args["hybrid_layer_pattern"] == pattern
    convert(tmp_path / "start", out)
    assert_converted(out, case)


def test_a_hybrid_run_with_another_depth_is_refused(tmp_path, refused):
    case = copy_case("text-glm5-hybrid-ep2-mtp", tmp_path)
    edit_json(case / "hf" / "config.json", num_hidden_layers=4)
    refused(case / "ckpt", *case_args(case), words="num_hidden_layers")


def test_ernies_sigmoid_router_is_a_softmax_only_with_bridges_own_router(refused):
    case = folder_of("text-ernie45moe-tp2-ep2")
    refused(case / "ckpt", "--hf-config", case / "hf", words="sigmoid")


def only_attention(folder, producer):
    """With no delta net, ms-swift's keys and shapes are Megatron-Bridge's. Its rows are not."""
    hf = copy_case("text-qwen35-tp2", folder / producer) / "expected"
    config, tensors = read_json(hf / "config.json"), load_tensors(hf)
    full = f"layers.{config['layer_types'].index('full_attention')}."
    kept = {name.replace(full, "layers.0."): t for name, t in tensors.items() if full in name}
    kept |= {name: tensor for name, tensor in tensors.items() if "layers." not in name}
    save_file(kept, hf / "model.safetensors")
    edit_json(hf / "config.json", num_hidden_layers=1, layer_types=["full_attention"])
    to_megatron(hf, ckpt := folder / producer / "megatron", producer=producer)
    edit_json(ckpt / "release/transformer_config.json", drop=["producer"])
    (ckpt / "unshard.json").unlink()
    return ckpt, kept


@pytest.mark.parametrize("producer", ["bridge-0.6", "swift"])
def test_names_that_do_not_tell_the_order_of_rows_need_the_flag(producer, tmp_path, refused, out):
    ckpt, wanted = only_attention(tmp_path, producer)
    refused(ckpt, words="--producer")
    convert(ckpt, out, producer=producer)
    assert_same(load_tensors(out), wanted)


def test_a_language_model_trained_alone_gets_its_tower_from_the_base(tmp_path, refused, out):
    whole, text = folder_of("vision-qwen35-swift-tp2") / "expected", tmp_path / "text"
    config, tensors = read_json(whole / "config.json"), load_tensors(whole)
    text.mkdir()
    own = {n.replace("language_model.", ""): t for n, t in tensors.items() if "visual" not in n}
    save_file(own, text / "model.safetensors")
    (text / "config.json").write_text(json.dumps(config["text_config"]))
    to_megatron(text, tmp_path / "ckpt", producer="slime")
    refused(tmp_path / "ckpt", "--hf-config", whole, words="--base")
    convert(tmp_path / "ckpt", out, hf_config=whole, base=whole)
    assert_same(load_tensors(out), tensors)


def test_an_omni_model_speaks_only_if_the_base_gives_its_voice(tmp_path):
    case = "peer-qwen3omni-swift"
    base = copy_case(case, tmp_path) / "expected"
    tensors = expected(case) | {"talker.codec_head.weight": np.ones((3, 4), np.float32)}
    save_file(tensors, base / "model.safetensors")
    edit_json(base / "config.json", enable_audio_output=True)
    report = convert(folder_of(case) / "ckpt", tmp_path / "mute", hf_config=base)
    assert read_json(tmp_path / "mute" / "config.json")["enable_audio_output"] is False
    assert any("--base" in note for note in report.notes)
    convert(folder_of(case) / "ckpt", tmp_path / "whole", base=base)
    assert read_json(tmp_path / "whole" / "config.json")["enable_audio_output"] is True
    assert_same(load_tensors(tmp_path / "whole"), tensors)


def test_a_language_model_that_is_not_registered_is_named(tmp_path, refused):
    case = copy_case("peer-internvl-swift", tmp_path)
    config = case / "expected" / "config.json"
    edit_json(config, text_config=read_json(config)["text_config"] | {"model_type": "internlm2"})
    refused(case / "ckpt", "--hf-config", config.parent, words=("language model", "internlm2"))


def test_arch_names_the_wrapper_and_the_config_its_language_model(out):
    case = folder_of("peer-internvl-swift")
    convert(
        case / "ckpt", out, hf_config=case / "expected", arch="InternVLForConditionalGeneration"
    )
    assert_converted(out, case.name)


def test_slimes_indexer_has_the_halves_of_each_head_swapped():
    case = folder_of("text-glm5-tp2-ep2")
    config = read_json(case / "expected" / "config.json")
    size, half = config["index_head_dim"], config["index_head_dim"] // 2
    (slime,) = (v.spec for v in variants(get_spec("glm_moe_dsa")) if "slime" in v.producers)
    links = [k for k in slime.links(config) if k.megatron.endswith("0.self_attention.wq_b.weight")]
    moves = {to: at for k in links for at, to in zip(chain(*k.take), k.put)}
    assert moves == {
        row: row // size * size + (row + half) % size
        for row in range(size * config["index_n_heads"])
    }
