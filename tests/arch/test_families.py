"""Every family against real megatron-core and transformers, in both directions."""

import json
import shutil

import pytest

from support.corpus import assert_same, load_tensors, read_json
from support.families import BY_LOGITS, TINY, hf_config, hf_model
from unshard.registry import check_spec, convert, get_spec

pytestmark = pytest.mark.slow
SIGMOID = ["deepseek_v3", "glm4_moe"]
PAIRABLE = ["llama_bias", "qwen2", "qwen3", "glm4_moe"]  # With biases, norms, partial rotary.


def token_ids():
    import torch

    return torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(1))


def hf_logits(folder):
    import transformers
    from transformers import modeling_layers

    config = read_json(folder / "config.json")
    (name,) = config["architectures"]
    if name == "SarvamMLAForCausalLM":
        kind = transformers.AutoModelForCausalLM
    elif not hasattr(transformers, name):
        # transformers has no GLM-4.5 classifiers; they are made as its other families' are.
        generic = getattr(modeling_layers, name.replace("Glm4Moe", "Generic"))
        kind = type(name, (generic, transformers.Glm4MoePreTrainedModel), {})
    else:
        kind = getattr(transformers, name)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, info = kind.from_pretrained(
        folder, config=hf_config(config), output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    assert all(key.startswith("model.layers.4.") for key in info["unexpected_keys"])
    return model.eval()(token_ids()).logits.detach()


def assert_close(got, wanted):
    import torch

    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=0)


# Name -> the family, and how its Megatron model is built.
RUNS = {
    **{name: (name, {}) for name in TINY},
    **{f"{name} critic": (name, {"value_head": True}) for name in TINY},
    **{f"{name} interleaved": (name, {"rotary_interleaved": True}) for name in PAIRABLE},
    **{f"{name} mtp": (name, {"mtp_num_layers": 1}) for name in SIGMOID},
    **{name: (name, family.settings) for name, family in BY_LOGITS.items()},
}
CONFIGS = TINY | {name: family.config for name, family in BY_LOGITS.items()}
# The flags with which Megatron-LM chooses their activations.
FLAGS = {"arcee": "squared_relu", "starcoder2": "bias_gelu_fusion", "gpt_oss": "quick_geglu"}


def build(name):
    from megatron.core import activations

    from support import megatron

    family, options = RUNS[name]
    like = {"model_type": BY_LOGITS[family].like} if family in BY_LOGITS else {}
    if activation := options.get("activation_func"):
        options = options | {"activation_func": getattr(activations, activation)}
    return megatron.build_model(CONFIGS[family] | like, vocab=64, **options)


def train(folder):
    from support import megatron

    logits = {}
    for name, (family, _) in RUNS.items():
        sparse = "num_experts_per_tok" in CONFIGS[family]
        megatron.init_parallel(tp=2, **({"ep": 2, "etp": 1} if sparse else {}))
        models = megatron.randomize(build(name))
        args = megatron.run_args(
            models, vocab_size=50, **({FLAGS[family]: True} if family in FLAGS else {})
        )
        megatron.save_dist(models, folder / name / "dist", args)
        megatron.save_ranks(models, folder / name / "ranks", args)
        logits[name] = megatron.logits(models, token_ids())
    return logits


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder of checkpoints that Megatron saved, and each model's logits."""
    import support.megatron  # noqa: F401
    from support.ranks import run_ranks

    folder = tmp_path_factory.mktemp("trained")
    logits = run_ranks(2, train, folder, timeout=400)[0]
    for name, (family, _) in RUNS.items():
        (folder / name / "config.json").write_text(json.dumps(CONFIGS[family]))
    return folder, logits


@pytest.mark.parametrize("name", RUNS)
def test_transformers_reproduces_megatrons_logits(trained, tmp_path, name):
    folder, logits = trained
    for source in ("dist", "ranks"):
        convert(folder / name / source, tmp_path / source, hf_config=folder / name)
    assert_same(load_tensors(tmp_path / "ranks"), load_tensors(tmp_path / "dist"))
    assert_close(hf_logits(tmp_path / "dist"), logits[name])


@pytest.mark.parametrize("family", TINY)
def test_a_reward_model_scores_the_last_token_but_for_its_bias(trained, out, family):
    folder, logits = trained[0] / f"{family} critic", trained[1][f"{family} critic"]
    convert(folder / "dist", out / "critic", hf_config=folder)
    report = convert(
        folder / "dist", out / "reward", hf_config=folder, head="sequence", allow_lossy=True
    )
    bias = float(load_tensors(out / "critic")["score.bias"][0])
    assert_close(hf_logits(out / "reward") + bias, logits[:, -1])
    assert any("bias is left out" in note for note in report.notes)


@pytest.mark.parametrize(
    "family",
    [f for f in CONFIGS if get_spec(CONFIGS[f]["model_type"]).derivable and f != "gpt_oss"],
)
def test_a_config_derived_from_the_runs_arguments_gives_the_same_logits(trained, out, family):
    folder, logits = trained
    convert(folder / family / "dist", out, arch=CONFIGS[family]["model_type"])
    assert_close(hf_logits(out), logits[family])


def test_a_config_that_does_not_follow_from_the_arguments_is_asked_for(trained, refused):
    refused(trained[0] / "gpt_oss" / "dist", "--arch", "gpt_oss", words="--hf-config")


@pytest.mark.parametrize("family", SIGMOID)
def test_mtp_layers_are_written_as_the_hub_has_them(trained, out, family):
    folder = trained[0] / f"{family} mtp"
    report = convert(folder / "ranks", out, hf_config=folder)
    tensors = load_tensors(out)
    last, mtp = (
        {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        for prefix in ("model.layers.3.", "model.layers.4.")
    )
    own = "enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head", "embed_tokens"
    assert set(mtp) == {*last, *(f"{module}.weight" for module in own)}
    assert (mtp["embed_tokens.weight"] == tensors["model.embed_tokens.weight"]).all()
    assert (mtp["shared_head.head.weight"] == tensors["lm_head.weight"]).all()
    assert read_json(out / "config.json")["num_nextn_predict_layers"] == 1
    assert any("MTP" in note for note in report.notes)


@pytest.mark.parametrize("family", SIGMOID)
def test_the_router_stays_fp32_under_a_cast(trained, out, family):
    convert(trained[0] / family / "dist", out, hf_config=trained[0] / family, dtype="bfloat16")
    for name, tensor in load_tensors(out).items():
        assert tensor.dtype.name == ("float32" if ".mlp.gate." in name else "bfloat16")


@pytest.mark.parametrize("family", TINY)
def test_the_spec_has_every_key_and_shape_of_transformers_class(family):
    assert check_spec(TINY[family]["model_type"], TINY[family]) is None


def load_in_megatron(folder, names):
    from megatron.core import dist_checkpointing

    from support import megatron
    from support.megatron_models import sharded_state

    logits = {}
    for layout in ({"tp": 2, "ep": 2, "etp": 1}, {"pp": 2}):
        megatron.init_parallel(**layout)
        for name in names:
            (model,) = build(name)
            # With its `_extra_state` entries, as a trainer loads it.
            loaded = dist_checkpointing.load(sharded_state(model), str(folder / name))
            del loaded["args"], loaded["checkpoint_version"], loaded["iteration"]
            model.load_state_dict(loaded)
            logits.setdefault(name, []).append(megatron.logits([model], token_ids()))
    return logits


BACK = [*CONFIGS, "qwen2 critic", "deepseek_v3 mtp"]


@pytest.fixture(scope="module")
def returned(trained, tmp_path_factory):
    """HF folders, what `to-megatron` made of them, and the logits of Megatron on loading that."""
    from support.ranks import run_ranks
    from unshard.tools.cli import main

    hf, back = tmp_path_factory.mktemp("hf"), tmp_path_factory.mktemp("back")
    for name in BACK:
        if name in TINY:
            hf_model(TINY[name]).save_pretrained(hf / name)
            shutil.copy(trained[0] / name / "config.json", hf / name)
        else:
            convert(trained[0] / name / "dist", hf / name, hf_config=trained[0] / name)
        assert main(["to-megatron", str(hf / name), str(back / name)]) == 0
    return hf, back, run_ranks(2, load_in_megatron, back, BACK, timeout=400)[0]


@pytest.mark.parametrize("name", BACK)
def test_megatron_loads_what_to_megatron_wrote(returned, name):
    hf, _, logits = returned
    assert len(logits[name]) == 2
    for found in logits[name]:
        assert_close(found, hf_logits(hf / name))


@pytest.mark.parametrize("name", BACK)
def test_to_megatron_and_back_is_bit_for_bit(returned, cli, out, name):
    hf, back, _ = returned
    cli("convert", back / name, out)
    assert_same(load_tensors(out), load_tensors(hf / name))
    assert_close(hf_logits(out), hf_logits(hf / name))
