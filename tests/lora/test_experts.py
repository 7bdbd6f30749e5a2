"""Adapters on stacked experts, in each layout that PEFT's releases and Unsloth have written."""

import pytest

from support.corpus import edit_json, read_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

EXPERTS, RANK = 4, 3
UNSLOTH = {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}
GROUPED = "grouped_by_expert"


def on(*parameters):
    return {"target_modules": ["q_proj"], "target_parameters": [f"experts.{p}" for p in parameters]}


BOTH = on("gate_up_proj", "down_proj")


@pytest.fixture
def moe(train):
    """Train Qwen3-MoE. With a width of 8, `gate_up_proj` is square."""

    def run(targets=BOTH, width=12):
        sizes = {"hidden_size": 16, "moe_intermediate_size": width, "num_experts": EXPERTS}
        return train("qwen3_moe", sizes, **targets)

    return run


def transposed(factors):
    """Return the same updates with A on the other side, as PEFT before 0.19.1 has it."""
    for name in [name for name in factors if ".experts." in name and "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = factors[name].unflatten(0, (-1, RANK)), factors[other].unflatten(1, (RANK, -1))
        factors[name] = b.permute(2, 1, 0).flatten(0, 1)
        factors[other] = a.permute(2, 1, 0).flatten(1)
    return factors


def grouped(factors, flat=True, only=""):
    for name in [name for name in factors if f".experts.{only}" in name and "lora_B" in name]:
        by_expert = factors[name].unflatten(1, (RANK, -1)).transpose(1, 2)
        factors[name] = by_expert.flatten(1) if flat else by_expert
    return factors


@pytest.fixture
def converts(cli, hf, adapter, base, tmp_path):
    """Require that both the merge and the rewritten adapter give the model's logits."""

    def run(model, *flags):
        merged, alone, again = (tmp_path / name for name in ("merged", "alone", "again"))
        cli("convert", adapter, merged, "--base", base, *flags)
        hf.assert_logits(hf.load(merged), hf.logits(model))
        cli("convert", adapter, alone, "--base", base, "--lora", "adapter", *flags)
        hf.assert_logits(hf.load_adapter(base, alone), hf.logits(model))
        cli("verify", merged, "--source", adapter, "--base", base)
        cli("convert", alone, again, "--base", base)
        hf.assert_logits(hf.load(again), hf.logits(model))

    return run


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0"])
@pytest.mark.parametrize(("targets", "width"), [(BOTH, 8), (on("gate_up_proj"), 8)])
def test_an_older_pefts_transposed_product(
    moe, judging, adapter, converts, version, targets, width
):
    model = moe(targets, width)
    judging.rewrite(adapter, transposed)
    edit_json(adapter / "adapter_config.json", peft_version=version)
    converts(model)


@pytest.mark.parametrize("order", ["interleaved", "interleaved-transposed"])
def test_square_experts_with_no_version_need_the_flag(
    moe, judging, refused, adapter, base, converts, order
):
    model = moe(on("gate_up_proj"), width=8)
    if order.endswith("transposed"):
        judging.rewrite(adapter, transposed)
    edit_json(adapter / "adapter_config.json", drop=["peft_version"])
    assert refused(adapter, "--base", base, words=["square", order]).count("--lora-experts") == 1
    converts(model, "--lora-experts", order)


@pytest.mark.parametrize(
    ("how", "fields"),
    [
        ({}, {"lora_B_layout": GROUPED}),
        ({}, {"auto_mapping": UNSLOTH | {"lora_B_layout": GROUPED}}),
        ({"flat": False}, {"auto_mapping": UNSLOTH}),
        (
            {"only": "base_layer"},
            {
                "unsloth_fused_expert_lora": {
                    "parameters": {
                        "gate_up_proj": {"lora_B_layout": GROUPED},
                        "down_proj": {"lora_B_layout": "rank_major"},
                    }
                }
            },
        ),
    ],
)
def test_unsloths_recorded_order_is_followed(moe, judging, adapter, converts, how, fields):
    model = moe()
    judging.rewrite(adapter, lambda factors: grouped(factors, **how))
    edit_json(adapter / "adapter_config.json", **fields)
    converts(model)


def test_an_older_unsloths_order_needs_the_flag(moe, judging, refused, adapter, base, converts):
    model = moe()
    judging.rewrite(adapter, lambda factors: grouped(transposed(factors)))
    edit_json(adapter / "adapter_config.json", auto_mapping=UNSLOTH, peft_version="0.18.1")
    refused(adapter, "--base", base, words=["Unsloth", "--lora-experts grouped"])
    converts(model, "--lora-experts", "grouped")
    edit_json(adapter / "adapter_config.json", lora_B_layout=GROUPED)
    refused(adapter, "--base", base, "--lora-experts", "interleaved", words="grouped by expert")


@pytest.mark.parametrize(("targets", "width"), [(BOTH, 12), (on("gate_up_proj"), 8)])
def test_llama4s_experts(train, converts, targets, width):
    sizes = {"hidden_size": 16, "intermediate_size": width, "intermediate_size_mlp": 24}
    converts(train("llama4_text", sizes, **targets))


def test_ungated_experts_are_told_apart_by_their_nesting(hf, judging, adapter, base, converts):
    """Transposed, the factors of `up_proj` have the shapes that `down_proj`'s would have."""
    from support.corpus import folder_of

    hf.load(folder_of("text-nemotronh-tp2") / "expected").save_pretrained(base)
    model = hf.adapted(hf.load(base), **on("up_proj", "down_proj"))
    model.save_pretrained(adapter)
    judging.rewrite(adapter, transposed)
    converts(model)


def test_the_factors_of_only_some_experts_are_refused(train, judging, refused, adapter, base):
    train("qwen3_moe", {"num_experts": EXPERTS}, r=2, **on("down_proj"))

    def halved(name, t):
        if ".experts." not in name:
            return t
        return t[: len(t) // 2] if "lora_A" in name else t[:, ::2]

    judging.rewrite(adapter, lambda factors: {n: halved(n, t) for n, t in factors.items()})
    refused(adapter, "--base", base, words="some experts' factors are missing")


def test_a_stack_that_the_config_names_must_have_factors(moe, refused, adapter, base):
    moe(on("down_proj"))
    config = read_json(adapter / "adapter_config.json")
    targets = [*config["target_parameters"], "experts.gate_up_proj"]
    edit_json(adapter / "adapter_config.json", target_parameters=targets)
    refused(adapter, "--base", base, words=["experts.gate_up_proj", "target_parameters"])
