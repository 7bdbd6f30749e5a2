"""Adapters and whole weights of an inner model, put back into the whole model with `--base`."""

import shutil

import pytest

from support.corpus import edit_json, folder_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CAUSAL = None
"""In place of a submodule's path: the language model that `AutoModelForCausalLM` builds."""
INNER = {
    "language model": ("vision-qwen35-mbridge-tp2", CAUSAL),
    "language model with experts": ("vision-qwen35moe-bridge-tp2-ep2", CAUSAL),
    "thinker": ("peer-qwen25omni-swift", "thinker"),
    "thinker with experts": ("peer-qwen3omni-swift", "thinker"),
    "body": ("qwen3", "model"),
    "body with towers": ("llava", "model"),
    "body of a language model": ("llava", "model.language_model"),
    "body under a head with a bias": ("phi", "model"),
    "body with a prefix of its own": ("gpt_neox", "gpt_neox"),
    "body of an encoder": ("bert", "bert"),
}


@pytest.fixture
def models(hf, base, request):
    """Return the whole model, and the inner model, which shares its parameters."""
    import transformers

    name, path = INNER[request.param]
    if "-" in name:
        shutil.copytree(folder_of(name) / "expected", base)
    else:
        hf.tiny(name).save_pretrained(base)
    whole = hf.load(base)
    if path:
        return whole, whole.get_submodule(path)
    inner = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    inner.model, inner.lm_head = whole.model.language_model, whole.lm_head
    return whole, inner


@pytest.mark.parametrize("models", INNER, indirect=True)
def test_an_inner_models_adapter_merges_into_the_whole(cli, hf, judging, models, base, tmp_path):
    whole, inner = models
    stacks = {n for n, _ in inner.named_parameters() if n.endswith("experts.down_proj")}
    model = hf.adapted(
        inner,
        target_modules=["q_proj", "qkv", "out_proj", "dense"],
        target_parameters=sorted(stacks) or None,
        alpha_pattern={r"^(model\.)?(language_model\.)?layers\.1\..*": 11},
        task_type=None,
    )
    model.save_pretrained(tmp_path / "peft")
    shards = hf.save_alone(model.state_dict(), tmp_path / "shards", inner.config)
    model.peft_config["default"].save_pretrained(shards / "lora_adapter")
    saved = judging.save_trained_only(model, tmp_path / "deepspeed")
    model.merge_and_unload()
    judging.assert_both_forms(cli, tmp_path / "peft", base, whole.state_dict(), tmp_path)
    for source in shards, saved:
        cli("convert", source, tmp_path / "out", "--base", base, "--overwrite")
        judging.assert_close(hf.load(tmp_path / "out"), whole.state_dict())


@pytest.mark.parametrize("models", INNER, indirect=True)
def test_an_inner_models_weights_go_back_into_the_whole(cli, hf, judging, models, base, tmp_path):
    whole, inner = models
    hf.scramble(inner, lambda *_: True, seed=3).save_pretrained(tmp_path / "folder")
    shards = hf.save_alone(inner.state_dict(), tmp_path / "shards", inner.config)
    for source in tmp_path / "folder", shards:
        cli("convert", source, tmp_path / "out", "--base", base, "--overwrite")
        judging.assert_close(hf.load(tmp_path / "out"), whole.state_dict())


def test_the_base_supplies_a_projector_that_is_no_part_of_the_spec(cli, hf, judging, base, out):
    import transformers

    shutil.copytree(folder_of("vision-gemma3vl-bridge-tp2") / "expected", base)
    whole, run = hf.load(base), base.with_name("run")
    inner = transformers.Gemma3ForCausalLM(whole.config.text_config)
    inner.model, inner.lm_head = whole.model.language_model, whole.lm_head
    hf.scramble(inner, lambda *_: True, seed=3).save_pretrained(run)
    cli("convert", run, out, "--base", base)
    judging.assert_close(hf.load(out), whole.state_dict())


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedding_models_config_may_name_the_causal_class(
    cli, hf, judging, adapter, base, out, tied
):
    import transformers

    body = hf.tiny("qwen3", tie_word_embeddings=tied).model
    body.save_pretrained(base)
    edit_json(base / "config.json", architectures=["Qwen3ForCausalLM"])
    model = hf.adapted(body, task_type="FEATURE_EXTRACTION")
    model.save_pretrained(adapter)
    cli("convert", adapter, out, "--base", base)
    merged = model.merge_and_unload().state_dict()
    judging.assert_close(transformers.AutoModel.from_pretrained(out), merged)
