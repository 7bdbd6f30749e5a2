"""The saver, the stream and `save_hf` give the corpus's tensors at layouts that did not save it."""

import json

import pytest

from support.corpus import CORPUS, read_json, snapshot
from support.families import TINY
from unshard.registry import get_weight_saver, iter_hf_weights, save_hf

pytestmark = pytest.mark.slow

LLAMA = "megatron-dist-llama-padded-run"
TIED = "megatron-dist-qwen2-tied-tp2-pp2"
CRITIC = "megatron-dist-qwen2-critic"
DENSE = [LLAMA, TIED, CRITIC, "megatron-dist-qwen3-verl09", "megatron-dist-mistral-old-mcore"]
MOE = [f"megatron-dist-{name}" for name in ("deepseekv3-ep2", "qwen2moe-ep2", "qwen3moe-ep2-tp2")]
LAYOUTS = {
    "tp2-pp2-vpp2": (4, {"tp": 2, "pp": 2, "vpp": 2}, [LLAMA]),
    "tp2-dp2": (4, {"tp": 2}, DENSE),
    "cp2-pp2": (4, {"cp": 2, "pp": 2}, [TIED]),
    "pipeline-first": (4, {"tp": 2, "pp": 2, "order": "pp-tp-cp-ep-dp"}, [TIED, CRITIC]),
    "data-first": (4, {"tp": 2, "order": "dp-cp-ep-tp-pp"}, [TIED]),
    "uneven-pp3": (3, {"pp": 3}, [LLAMA]),
    "one-rank": (1, {}, [TIED, CRITIC, MOE[0]]),
    "ep2-pp2": (4, {"ep": 2, "pp": 2}, MOE[:1]),
    "ep2-tp2-etp1": (4, {"ep": 2, "tp": 2, "etp": 1}, MOE),
    "ep2-tp2-etp2": (4, {"ep": 2, "tp": 2, "etp": 2}, MOE),
    "ep2-tp1-etp2": (4, {"ep": 2, "etp": 2}, MOE[1:2]),
}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_three_exports_equal_the_corpus(live, layout, out):
    world, sizes, cases = LAYOUTS[layout]

    @live.on_ranks(world, **sizes)
    def _():
        for case in cases:
            config = live.mcore.case_config(case)
            live.assert_exports(live.load_case(case), config, live.expected(case), out / case)


def test_transformer_engine_names_export_alike(live, out):
    @live.on_ranks(4, tp=2, ep=2, etp=2)
    def _():
        for case in MOE[:2]:
            models = live.use_transformer_engine_names(live.load_case(case))
            assert any("layer_norm_weight" in name for name in models[0].state_dict())
            config = live.mcore.case_config(case)
            live.assert_exports(models, config, live.expected(case), out / case)


@pytest.mark.parametrize("etp", [1, 2])
def test_legacy_grouped_experts_export_alike(live, etp, out):
    @live.on_ranks(4, tp=2, ep=2, etp=etp)
    def _():
        models = live.load_case(MOE[2], grouped=True)
        assert any(name.endswith("experts.weight1") for name in models[0].state_dict())
        live.assert_exports(models, live.mcore.case_config(MOE[2]), live.expected(MOE[2]), out)


def test_more_tp_ranks_than_kv_heads_and_a_padded_vocabulary(live, out):
    @live.on_ranks(4, tp=4)
    def logits():
        models = live.random_model(live.TIED, vocab=128)
        save_hf(models, live.TIED, out)
        live.mcore.init_parallel()
        return live.mcore.logits(live.random_model(live.TIED, vocab=128), live.TOKENS)

    assert live.TIED["num_key_value_heads"] == 2
    live.assert_logits(live.from_pretrained(out), logits[0])


def test_every_wrapper_is_seen_through(live, out):
    import torch

    @live.on_ranks(4, pp=2, vpp=2)
    def _():
        config = live.mcore.case_config(LLAMA)
        wanted = {name: tensor.bfloat16() for name, tensor in live.expected(LLAMA).items()}
        for kind in ("float16", "ddp", "torch_ddp", "float16+ddp", "float16+torch_ddp"):
            models = live.mcore.wrap(live.mcore.load_case(LLAMA, dtype=torch.bfloat16), kind)
            live.assert_equal(dict(iter_hf_weights(models, config)), wanted)
        for given in (models[::-1], torch.nn.ModuleList(models)):
            live.assert_equal(dict(iter_hf_weights(given, config)), wanted)
        with live.refused("stages hold 2 layers"):
            iter_hf_weights(models[0], config)


@pytest.mark.parametrize(
    ("case", "world", "layout"),
    [
        ("verl-legacy-llama-tp2-pp2-vpp2", 4, {"tp": 2, "pp": 2, "vpp": 2}),
        ("verl-legacy-qwen2-tied-tp2", 4, {"tp": 2}),
    ],
)
def test_verls_old_modules_export_as_actor_and_as_critic(live, case, world, layout, out):
    import torch
    import torch.distributed as dist

    from support.verl_modules import load_verl_case, value_row

    @live.on_ranks(world, **layout)
    def _():
        config, wanted = live.mcore.case_config(case), live.expected(case)
        models = live.mcore.wrap(load_verl_case(case), "float16+ddp")
        live.assert_exports(models, config, wanted, out)

        critic = load_verl_case(case, value_head=True)
        saver = get_weight_saver(config["architectures"][0])
        saved = saver(critic, critic[0].config, torch.bfloat16, is_value_model=True)
        wanted.pop("lm_head.weight", None)
        wanted["score.weight"] = value_row(config["hidden_size"])
        wanted["score.bias"] = torch.zeros(1, dtype=torch.bfloat16)
        live.assert_equal(saved, wanted if dist.get_rank() == 0 else {})


@pytest.mark.parametrize("half", [0, 1])
def test_transformers_reproduces_the_logits_of_every_family(live, half, out):
    families = list(TINY)[half::2]

    @live.on_ranks(4, tp=2, pp=2, ep=2, etp=1)
    def logits():
        found = {}
        for family in families:
            models = live.random_model(TINY[family])
            save_hf(models, TINY[family], out / family)
            found[family] = live.mcore.logits(models, live.TOKENS)
        return found

    for family in families:
        live.assert_logits(live.from_pretrained(out / family), logits[0][family])


def test_value_and_reward_heads_score_as_in_megatron(live, out):
    import torch

    config = TINY["qwen3_moe"]
    row = torch.linspace(-1, 1, config["hidden_size"])[None]

    @live.on_ranks(4, tp=2, pp=2, ep=2, etp=1)
    def values():
        (model,) = live.random_model(config, value_head=True, value_bias=False)
        save_hf(model, config, out / "token")
        save_hf(model, config, out / "sequence", head="sequence")
        save_hf(model, config, out / "named", arch="Qwen3MoeForSequenceClassification")
        if model.post_process:
            model.reward_head = torch.nn.Linear(len(row[0]), 1, bias=False)
            model.reward_head.weight.data = row
        with live.warns_on_rank_zero("value head is left out"):
            assert torch.equal(dict(iter_hf_weights(model, config))["score.weight"], row)
        return live.mcore.logits([model], live.TOKENS)

    live.assert_logits(live.from_pretrained(out / "token"), values[0])
    live.assert_logits(live.from_pretrained(out / "sequence"), values[0][:, -1])
    assert snapshot(out / "named") == snapshot(out / "sequence")


def test_the_model_decides_whether_the_head_is_tied(live, out):
    untied = live.TIED | {"tie_word_embeddings": False}

    @live.on_ranks(2, pp=2)
    def logits():
        shared, apart = live.random_model(live.TIED), live.random_model(untied)
        save_hf(shared, untied, out / "shared")
        with live.warns_on_rank_zero("tie_word_embeddings is now false"):
            save_hf(apart, live.TIED, out / "apart")
        saver = get_weight_saver("qwen2")
        assert "lm_head.weight" not in saver(shared, untied, None, tie_word_embeddings=True)
        return [live.mcore.logits(models, live.TOKENS) for models in (shared, apart)]

    for name, wanted in zip(("shared", "apart"), logits[0]):
        live.assert_logits(live.from_pretrained(out / name), wanted)


def test_save_hf_writes_converts_folder_with_one_writer_for_each_file(live, cli, out):
    from unittest import mock

    from unshard.converters.live import save

    origin = CORPUS / TIED / "ckpt" / "huggingface"
    cli("convert", origin.parent, out / "offline", "--max-shard-size", "8KB", "--dtype", "float16")

    @live.on_ranks(4, tp=2)
    def written():
        models, files = live.load_case(TIED), []
        for name, alone in ("spread", False), ("alone", True):
            with mock.patch.object(save, "begun", wraps=save.begun) as begun:
                options = {"max_shard_size": "8KB", "dtype": "float16", "rank0_only": alone}
                report = save_hf(models, origin, out / name, **options)
            assert sorted(report.files) == sorted(snapshot(out / name))
            files.append([call.args[1].name for call in begun.call_args_list])
        return files

    wanted = snapshot(out / "offline")
    del wanted["unshard.json"]
    for name in ("spread", "alone"):
        found = snapshot(out / name)
        assert read_json(out / name / "unshard.json")["source_format"] == "live"
        del found["unshard.json"]
        assert found == wanted
    shards = sorted(name for name in wanted if name.endswith(".safetensors"))
    spread, alone = zip(*written)
    assert all(spread) and sorted(name for files in spread for name in files) == shards
    assert alone == (shards, [], [], [])


def test_save_hf_copies_no_private_file_or_path_from_the_configs_folder(live, tmp_path, out):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(live.TIED | {"data": "/home/alice/data"}))
    (folder / "tokenizer_config.json").write_text('{"name_or_path": "/home/alice/model"}')
    (folder / "train.py").write_text("user = 'alice'")

    @live.on_ranks(1)
    def _():
        save_hf(live.random_model(live.TIED), folder, out)

    assert (out / "tokenizer_config.json").exists()
    assert not [name for name, data in snapshot(out).items() if b"alice" in data]


def test_save_hf_writes_the_tokenizer_that_it_is_given(live, out):
    import transformers
    from tokenizers import Tokenizer, models

    from support.families import hf_config

    words = Tokenizer(models.WordLevel({"no": 0, "yes": 1}, unk_token="no"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="hello")

    @live.on_ranks(2, tp=2)
    def _():
        save_hf(live.random_model(live.TIED), hf_config(live.TIED), out, tokenizer=tokenizer)

    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert (loaded.encode("yes"), loaded.chat_template) == ([1], "hello")
    assert live.from_pretrained(out).config.tie_word_embeddings
