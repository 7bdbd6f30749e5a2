"""`load_hf` and verl's loader fill a running model at any layout."""

import os
from unittest import mock

import pytest

from support.corpus import CORPUS, edit_json
from support.families import TINY
from unshard.registry import get_weight_loader, iter_hf_weights, load_hf, save_hf

pytestmark = pytest.mark.slow

LLAMA = "megatron-dist-llama-padded-run"
TIED = "megatron-dist-qwen2-tied-tp2-pp2"
CRITIC = "megatron-dist-qwen2-critic"
MOE = [f"megatron-dist-{name}" for name in ("deepseekv3-ep2", "qwen2moe-ep2", "qwen3moe-ep2-tp2")]
LAYOUTS = {
    "tp2-pp2-vpp2": ({"tp": 2, "pp": 2, "vpp": 2}, [LLAMA], {}),
    "tp2-pp2": ({"tp": 2, "pp": 2, "order": "pp-tp-cp-ep-dp"}, [TIED, CRITIC], {}),
    "tp2-cp2": ({"tp": 2, "cp": 2}, [TIED], {}),
    "ep2-tp2-etp1": ({"ep": 2, "tp": 2, "etp": 1}, MOE[:2], {}),
    "ep2-tp1-etp2": ({"ep": 2, "etp": 2}, MOE[2:], {}),
    "legacy-grouped": ({"ep": 2, "tp": 2, "etp": 2}, MOE[2:], {"grouped": True}),
}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def both_loaders(live, config, folder, **flags):
    import torch.distributed as dist

    state = live.read_folder(folder) if dist.get_rank() == 0 else None
    loader = get_weight_loader(config["model_type"])
    yield lambda models: load_hf(models, config, folder)
    yield lambda models: loader(state, models, config, "float32", **flags)


def spoil(models):
    """Any element that a loader skips then shows."""
    for chunk in models:
        for tensor in chunk.state_dict().values():
            if tensor is not None:
                tensor.fill_(float("nan"))
    return models


def without_padding(tensors, rows):
    return {n: t[:rows] if "embeddings" in n or "output_l" in n else t for n, t in tensors.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_gets_what_megatrons_own_loader_gives_it(live, layout):
    from megatron.core import parallel_state

    sizes, cases, settings = LAYOUTS[layout]

    @live.on_ranks(4, **sizes)
    def _():
        for case in cases:
            config, models = live.mcore.case_config(case), live.load_case(case, **settings)
            # The checkpoint's padding rows are not zero, as the loaders' are.
            share = models[0].vocab_size // sizes.get("tp", 1)
            rows = config["vocab_size"] - share * parallel_state.get_tensor_model_parallel_rank()
            wanted = without_padding(live.snapshot(models), rows)
            for load in both_loaders(live, config, CORPUS / case / "expected"):
                load(spoil(models))
                live.assert_equal(without_padding(live.snapshot(models), rows), wanted)


def test_megatron_reproduces_the_logits_of_every_family(live, out):
    import torch
    import torch.distributed as dist

    references = {family: live.hf_model(config) for family, config in TINY.items()}
    for family, reference in references.items():
        reference.save_pretrained(out / family)

    @live.on_ranks(2, tp=2, ep=2, etp=1)
    def _():
        for family, reference in references.items():
            config, models = TINY[family], live.mcore.build_model(TINY[family])
            load_hf(spoil(models), config, out / family)
            live.assert_logits(reference, live.mcore.logits(models, live.TOKENS))
            # In memory, transformers 5 keeps all of a layer's experts in two tensors.
            loaded, state = live.snapshot(models), reference.state_dict()
            loader = get_weight_loader(config["model_type"])
            loader({} if dist.get_rank() else state, spoil(models), config, torch.float32)
            live.assert_equal(live.snapshot(models), loaded)


def test_padding_is_zero_and_the_tied_copy_is_filled(live, out):
    import torch
    from megatron.core import parallel_state

    reference = live.hf_model(live.TIED)
    reference.save_pretrained(out)
    padded = torch.nn.functional.pad(reference.lm_head.weight, (0, 0, 0, 128 - 50)).bfloat16()

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        for config in (live.TIED, live.TIED | {"tie_word_embeddings": False}):
            (model,) = live.mcore.build_model(config, vocab=128, dtype=torch.bfloat16)
            wrapped = live.mcore.wrap([model], "float16+ddp", use_distributed_optimizer=True)
            own = model.embedding.word_embeddings if model.pre_process else model.output_layer
            wanted = padded.chunk(2)[parallel_state.get_tensor_model_parallel_rank()]
            spoil([model])
            load_hf(wrapped, config, out)
            assert torch.equal(own.weight, wanted)
        (model,) = spoil(live.mcore.build_model(live.TIED, vocab=128))
        get_weight_loader("qwen2")(reference.state_dict(), model, live.TIED, None, False, True)
        live.assert_logits(reference, live.mcore.logits([model], live.TOKENS))


def test_the_next_step_keeps_a_load_that_was_not_given_the_optimizer(live, out):
    import torch

    config = TINY["qwen3_moe"] | {"num_hidden_layers": 1}
    live.hf_model(config).bfloat16().save_pretrained(out)

    @live.on_ranks(2, ep=2)
    def _():
        for distributed in (False, True):
            for load in both_loaders(live, config, out):
                bare = live.random_model(config, dtype=torch.bfloat16)
                wrapped, optimizer, _ = live.mcore.make_optimizer(bare, 0.0, distributed)
                load(wrapped if distributed else bare)
                live.mcore.train_step(wrapped, optimizer, live.TOKENS)
                live.assert_equal(dict(iter_hf_weights(wrapped, config)), live.read_folder(out))
        # Only the wrapper knows which part of a parameter this rank steps.
        with live.warns_on_rank_zero("would undo this load"):
            load_hf(bare, config, out)


def test_a_new_value_head_stays_as_initialised_and_rank_zero_says_so(live, out):
    import torch

    config = TINY["qwen2"]
    reference = live.hf_model(config)
    reference.save_pretrained(out)

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        for load in both_loaders(live, config, out, is_value_model=True):
            models = live.random_model(config, value_head=True)
            wanted = dict(iter_hf_weights(models, config)) | reference.state_dict()
            del wanted["lm_head.weight"]
            with live.warns_on_rank_zero("left as initialised"):
                load(models)
            live.assert_equal(dict(iter_hf_weights(models, config)), wanted)

        (model,) = spoil(live.mcore.build_model(config))
        if model.post_process:
            model.reward_head = torch.nn.Linear(config["hidden_size"], 1, bias=False)
        with live.warns_on_rank_zero("left as initialised"):
            load_hf(model, config, out)
        live.assert_logits(reference, live.mcore.logits([model], live.TOKENS))


def test_multi_token_prediction_layers_and_their_embedding_come_back(live, out):
    config = TINY["deepseek_v3"] | {"num_nextn_predict_layers": 1}

    @live.on_ranks(4, tp=2, pp=2)
    def _():
        models = live.random_model(config, mtp_num_layers=1)
        wanted = live.snapshot(models)
        save_hf(models, config, out)
        assert "model.layers.4.eh_proj.weight" in live.read_folder(out)
        for load in both_loaders(live, config, out):
            load(spoil(models))
            live.assert_equal(live.snapshot(models), wanted)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("verl-legacy-llama-tp2-pp2-vpp2", {"tp": 2, "pp": 2, "vpp": 2}),
        ("verl-legacy-qwen2-tied-tp2", {"tp": 2}),
    ],
)
def test_verls_old_modules_get_what_verls_loader_gave_them(live, case, layout):
    from support.verl_modules import load_verl_case

    @live.on_ranks(4, **layout)
    def _():
        models = load_verl_case(case)
        wanted = live.snapshot(models)
        for load in both_loaders(live, live.mcore.case_config(case), CORPUS / case / "expected"):
            load(spoil(models))
            live.assert_equal(live.snapshot(models), wanted)


def test_transformer_engine_names_load_from_a_megatron_checkpoint(live):
    @live.on_ranks(4, tp=2, ep=2, etp=2)
    def _():
        models = live.use_transformer_engine_names(live.load_case(MOE[2]))
        config = live.mcore.case_config(MOE[2])
        load_hf(spoil(models), config, CORPUS / MOE[2] / "ckpt")
        live.assert_equal(dict(iter_hf_weights(models, config)), live.expected(MOE[2]))


def test_each_rank_reads_little_more_than_its_share(live, out):
    from safetensors.torch import save_file

    config = live.TIED | {"vocab_size": 2000}
    reference = live.hf_model(config)
    reference.save_pretrained(out)
    # With the tied head stored too, as some exporters do.
    state = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    save_file(state, out / "model.safetensors")

    @live.on_ranks(4, tp=2, pp=2)
    def ratios():
        (model,) = live.mcore.build_model(config)
        with mock.patch.object(os, "preadv", wraps=os.preadv) as preadv:
            load_hf(model, config, out)
        read = sum(len(view) for call in preadv.call_args_list for view in call.args[1])
        live.assert_logits(reference, live.mcore.logits([model], live.TOKENS))
        return read / sum(parameter.nbytes for parameter in model.parameters())

    assert all(1 <= ratio < 1.15 for ratio in ratios[1:]), ratios


def test_a_source_that_does_not_fit_changes_no_parameter(live, out):
    import torch
    import torch.distributed as dist
    from safetensors.torch import save_file

    config, weight = TINY["llama"], "model.layers.3.mlp.up_proj.weight"
    state = live.hf_model(config).state_dict()
    quantised = {weight: state[weight].to(torch.float8_e4m3fn)}
    faults = {
        "lacking": ({n: t for n, t in state.items() if n != weight}, "up_proj"),
        "narrow": (state | {weight: state[weight][:40]}, "up_proj"),
        "extra": (state | {"model.surprise": torch.ones(3)}, "surprise"),
        "scaled": (state | quantised | {f"{weight}_scale_inv": torch.ones(1, 1)}, "up_proj"),
        "fp8": (state | quantised, "up_proj"),
        "int8": (state | {weight: state[weight].to(torch.int8)}, "up_proj"),
    }
    for name, tensors in [("good", state), *((n, t) for n, (t, _) in faults.items())]:
        live.hf_model(config).config.save_pretrained(out / name)
        save_file(tensors, out / name / "model.safetensors")
    live.hf_model(config).save_pretrained(out / "heads")
    edit_json(
        out / "heads" / "config.json", num_attention_heads=8, num_key_value_heads=2, head_dim=12
    )

    @live.on_ranks(2, pp=2)
    def _():
        models = live.random_model(config)
        before = live.snapshot(models)
        for name, (_, word) in faults.items():
            for load in both_loaders(live, config, out / name):
                with live.refused(word):
                    load(models)
        with live.refused("num_attention_heads"):
            load_hf(models, config, out / "heads")
        with live.refused("nowhere"):
            load_hf(models, config, out / ("nowhere" if dist.get_rank() else "good"))
        with live.refused("empty on rank 0"):
            get_weight_loader("llama")({}, models, config, torch.float32)
        live.assert_equal(live.snapshot(models), before)

        tied = config | {"tie_word_embeddings": True}
        for load in both_loaders(live, tied, out / "good"):
            with live.refused("head of its own"):
                load(live.mcore.build_model(tied))
