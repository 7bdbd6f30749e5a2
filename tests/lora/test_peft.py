"""Adapters that real PEFT trained, merged and written again. PEFT's own logits are the truth."""

import pytest
from safetensors.numpy import save_file

from support.corpus import CORPUS, case_args, edit_json, load_tensors, read_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 11}}
EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}
BOTH_STACKS = EXPERTS | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BOTH_ENDS = {"embed_tokens": [4, 9], "lm_head": [5]}
RUNS = {
    "plain": ("qwen2", {}, {}),
    "rslora with patterns": ("llama", {}, {"use_rslora": True, **PATTERNS}),
    "dora": ("llama", {}, {"use_dora": True, **PATTERNS}),
    "embedding": ("llama", {}, EMBEDDING),
    "tied embedding": ("llama", TIED, EMBEDDING),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head", "q_proj"]}),
    "only the embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "saved head and norm": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "saved tied embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "conv1d": ("gpt2", {}, {}),
    "square conv1d": ("gpt2", {}, {"target_modules": ["attn.c_proj"]}),
    "unregistered tied embedding": ("cohere2", {}, EMBEDDING),
    "vision-language": ("llava", {}, {"modules_to_save": ["multi_modal_projector"]}),
    "all of a moe": ("qwen3_moe", {}, {}),
    "renamed router and experts": ("mixtral", {}, {}),
    "shared and routed experts": ("deepseek_v3", {}, {}),
    "one stack of experts": ("qwen2_moe", {}, EXPERTS),
    "unregistered experts": ("granitemoeshared", {}, BOTH_STACKS),
    "unregistered experts stored apart": ("phimoe", {}, BOTH_STACKS),
    "trainable tokens": ("llama", {}, {"trainable_token_indices": [30, 7, 8, 4]}),
    "tied trainable tokens": ("llama", TIED, {"trainable_token_indices": [7, 4]}),
    "tokens of both ends": ("llama", TIED, {"trainable_token_indices": BOTH_ENDS}),
    "some layers": ("llama", {}, {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
    "excluded modules": ("llama", {}, {"exclude_modules": r".*\.0\.mlp\..*"}),
    "transposed experts": ("gpt_oss", {}, BOTH_STACKS | {"use_rslora": True}),
}


@pytest.mark.parametrize("run", RUNS)
def test_merged_and_exported_adapters_give_pefts_logits(cli, hf, train, tmp_path, run):
    family, config, lora = RUNS[run]
    wanted, base = hf.logits(train(family, config, **lora)), tmp_path / "base"
    for source, flags in ("shards", []), ("peft", ["--base", base]):
        merged, alone = tmp_path / f"{source}-merged", tmp_path / f"{source}-alone"
        cli("convert", tmp_path / source, merged, *flags)
        hf.assert_logits(hf.load(merged), wanted)
        cli("convert", tmp_path / source, alone, *flags, "--lora", "adapter")
        hf.assert_logits(hf.load_adapter(base, alone), wanted)


@pytest.mark.parametrize("run", ["plain", "square conv1d", "all of a moe", "vision-language"])
def test_adapter_only_shards_need_only_verls_record_and_the_base(
    cli, hf, train, tmp_path, out, run
):
    family, config, lora = RUNS[run]
    model = train(family, config, **lora)
    state = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    hf.save_alone(state, tmp_path / "only", model.config, r=3, lora_alpha=5)
    assert "--base" in cli("convert", tmp_path / "only", out, status=2).err
    cli("convert", tmp_path / "only", out, "--base", tmp_path / "base")
    hf.assert_logits(hf.load(out), hf.logits(model))
    cli("convert", tmp_path / "only", tmp_path / "alone", "--lora", "adapter")
    hf.assert_logits(hf.load_adapter(tmp_path / "base", tmp_path / "alone"), hf.logits(model))


@pytest.mark.parametrize("case", sorted(path.name for path in CORPUS.glob("*lora*")))
def test_peft_reproduces_the_trainers_logits_from_an_exported_adapter(cli, hf, tmp_path, out, case):
    from safetensors.torch import load_file

    base, source = CORPUS / case / "base", CORPUS / case / "ckpt"
    cli("convert", source, out, *case_args(case), "--lora", "adapter")
    if not base.exists():
        from unshard.registry import convert

        base = convert(source, tmp_path / "base", lora_alpha=1e-20, allow_mismatch=True).output
    probe = load_file(CORPUS / case / "probe.safetensors")
    hf.assert_logits(hf.load_adapter(base, out), probe["logits"], probe["input_ids"])


@pytest.mark.parametrize(
    ("hf_class", "task"),
    [
        ("Qwen2ForTokenClassification", "TOKEN_CLS"),
        ("Qwen2ForSequenceClassification", "SEQ_CLS"),
        # verl says CAUSAL_LM for its critics, so the head gets an adapter too.
        ("Qwen2ForTokenClassification", None),
    ],
)
def test_a_critics_head_goes_with_its_adapter(cli, hf, train, tmp_path, out, hf_class, task):
    targets = ["q_proj", "up_proj"] + ["score"] * (task is None)
    model = train("qwen2", {"num_labels": 1}, hf_class, task_type=task, target_modules=targets)
    actor = tmp_path / "actor"
    hf.load(tmp_path / "base", "Qwen2ForCausalLM").save_pretrained(actor)
    sources = [["shards"], ["peft", "--base", actor if task else tmp_path / "base"]]
    for source, *flags in sources:
        cli("convert", tmp_path / source, out, *flags, "--overwrite")
        assert read_json(out / "config.json")["architectures"] == [hf_class]
        hf.assert_logits(hf.load(out), hf.logits(model))
        cli("convert", tmp_path / source, out, *flags, "--overwrite", "--lora", "adapter")
        hf.assert_logits(hf.load_adapter(actor, out, hf_class), hf.logits(model))


def test_a_head_is_untied_although_the_config_leaves_tying_to_its_default(
    cli, hf, train, tmp_path, out
):
    model = train("gpt2", target_modules=["wte", "c_attn"])
    edit_json(tmp_path / "base" / "config.json", drop=["tie_word_embeddings"])
    cli("convert", tmp_path / "peft", out, "--base", tmp_path / "base")
    hf.assert_logits(hf.load(out), hf.logits(model))


@pytest.mark.parametrize(
    "lora", [EMBEDDING, {"modules_to_save": ["embed_tokens"]}, {"bias": "all"}], ids=str
)
def test_what_peft_trains_or_ties_besides_is_merged(cli, hf, train, tmp_path, out, lora):
    model = train("qwen2", TIED, ensure_weight_tying="bias" not in lora, **lora)
    for source in ["shards"], ["peft", "--base", tmp_path / "base"]:
        cli("convert", tmp_path / source[0], out, *source[1:], "--overwrite")
        hf.assert_logits(hf.load(out), hf.logits(model))


def test_a_wrong_fan_in_fan_out_is_ignored_as_peft_ignores_it(cli, hf, train, tmp_path, out):
    model = train("qwen2", target_modules=["q_proj"])
    edit_json(tmp_path / "peft" / "adapter_config.json", fan_in_fan_out=True)
    cli("convert", tmp_path / "peft", out, "--base", tmp_path / "base")
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_verls_merge_writes_what_peft_loads_as_the_trained_model(cli, hf, train, tmp_path, out):
    import torch

    model = train("qwen2", TIED, bias="all", modules_to_save=["lm_head"], use_rslora=True)
    flags = "--backend", "fsdp", "--lora", "beside"
    cli("merge", *flags, "--local_dir", tmp_path / "shards", "--target_dir", out)
    wanted = hf.logits(model.to(torch.bfloat16).float())
    loaded = hf.load_adapter(out, out / "lora_adapter")
    hf.assert_logits(loaded.to(torch.bfloat16).float(), wanted)


def test_a_base_may_lack_the_prefix_that_it_has_in_memory(cli, hf, train, tmp_path, out):
    """As GPT-2's files on the Hub do."""
    model, file = train("gpt2"), tmp_path / "base/model.safetensors"
    stored = load_tensors(file.parent)
    save_file({name.removeprefix("transformer."): t for name, t in stored.items()}, file)
    cli("convert", tmp_path / "peft", out, "--base", file.parent)
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_added_tokens_come_from_the_adapter(cli, hf, tmp_path, out):
    model = hf.tiny("llama")
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(53, mean_resizing=False)
    model = hf.adapted(model, modules_to_save=["embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path / "peft")
    model.config.save_pretrained(tmp_path / "config")
    flags = "--base", tmp_path / "base", "--hf-config", tmp_path / "config"
    cli("convert", tmp_path / "peft", out, *flags)
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_experts_adapted_one_by_one_load_under_transformers_5(cli, hf, tmp_path, out):
    """transformers 4 has a module for each expert; the truth is the sum of the matrices."""
    import torch
    from safetensors.torch import load_file

    base, peft = tmp_path / "base", tmp_path / "peft"
    hf.tiny("mixtral").save_pretrained(base)
    weights, factors = load_file(base / "model.safetensors"), {}
    for name, weight in weights.items():
        if ".experts." in name or "q_proj" in name:
            a, b = torch.randn(3, weight.shape[1]) / 8, torch.randn(weight.shape[0], 3) / 8
            stem = "base_model.model." + name.removesuffix("weight")
            factors |= {f"{stem}lora_A.weight": a, f"{stem}lora_B.weight": b}
            weights[name] = weight + 2 * b @ a
    peft.mkdir()
    save_file(hf.as_arrays(factors), peft / "adapter_model.safetensors")
    (peft / "adapter_config.json").write_text('{"r": 3, "lora_alpha": 6}')
    cli("convert", peft, out, "--base", base)
    torch.testing.assert_close(load_file(out / "model.safetensors"), weights)
    cli("convert", peft, tmp_path / "alone", "--base", base, "--lora", "adapter")
    assert load_tensors(tmp_path / "alone").keys() == factors.keys()
    hf.assert_logits(hf.load_adapter(base, tmp_path / "alone"), hf.logits(hf.load(out)))


@pytest.mark.parametrize(
    ("family", "lora", "words"),
    [
        ("qwen2", {"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ("llama", {"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ("gpt2", {"use_dora": True}, "DoRA"),
        ("llava", {"target_modules": ["patch_embedding"], "use_dora": True}, "convolution"),
    ],
)
def test_a_variant_that_cannot_be_merged_is_refused_by_name(
    refused, train, tmp_path, family, lora, words
):
    train(family, **lora)
    refused(tmp_path / "peft", "--base", tmp_path / "base", words=words)


def test_pissa_merges_into_the_residual_weights_that_its_shards_hold(cli, hf, train, tmp_path, out):
    model = train(init_lora_weights="pissa")
    cli("convert", tmp_path / "shards", out)
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_another_method_is_never_passed_off_as_the_base(hf, refused, tmp_path):
    import peft

    model = peft.get_peft_model(hf.tiny("gpt2"), peft.IA3Config(fan_in_fan_out=True))
    model.save_pretrained(tmp_path / "peft")
    hf.save_alone(model.state_dict(), tmp_path / "shards", model.config)
    refused(tmp_path / "shards", words="another kind")
    refused(tmp_path / "peft", "--hf-config", tmp_path / "shards/huggingface", words="IA3")


def test_two_adapters_in_one_save_are_refused(hf, refused, train, tmp_path):
    model = train()
    model.add_adapter("second", model.peft_config["default"])
    hf.save_alone(model.state_dict(), tmp_path / "two", model.config, lora_alpha=5)
    refused(tmp_path / "two", words=["default", "second"])
