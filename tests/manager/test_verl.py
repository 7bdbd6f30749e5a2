"""Converting what `CheckpointManager` saves, and using it in verl's place."""

import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.families import TINY
from unshard.arch import UnshardError

pytestmark = pytest.mark.slow

QWEN2 = TINY["qwen2"]
TIED = QWEN2 | {"tie_word_embeddings": True}
EVERYTHING = ["model", "optimizer", "extra", "hf_model"]
CORPUS = Path(__file__).parents[1] / "corpus"


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported here, so that the ranks inherit them and the quick run does without."""
    global torch, mcore, run_ranks, load_file, CheckpointManager, IDS
    import torch
    from safetensors.torch import load_file

    from support import megatron as mcore
    from support.ranks import run_ranks
    from unshard.tools import CheckpointManager

    IDS = torch.arange(32).view(4, 8) * 7 % 50


def start(config, seed, dtype=None, lr=1e-2):
    bare = mcore.randomize(mcore.build_model(config, dtype=dtype or torch.float32), seed)
    return mcore.make_optimizer(bare, lr=lr)


def warned(call, *args, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **keywords)
    return "\n".join(str(warning.message) for warning in caught)


def tensors(folder):
    found = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    return {name: (value.dtype, value.tolist()) for name, value in found.items()}


class Tokenizer:
    def save_pretrained(self, folder):
        (Path(folder) / "tokenizer.json").write_text('{"version": "1.0"}')


def test_each_role_converts_without_flags_to_its_hf_model(tmp_path):
    from unshard.registry import convert

    classes = {
        "actor": "Qwen2ForCausalLM",
        "critic": "Qwen2ForTokenClassification",
        "reward": "Qwen2ForSequenceClassification",
    }

    def run():
        mcore.init_parallel(tp=2, pp=2)
        for role in classes:
            shape = {"value_head": role != "actor", "value_bias": role == "critic"}
            models = mcore.randomize(mcore.build_model(TIED, **shape))
            for name, contents in ("both", EVERYTHING), ("shards", None), ("hf", ["hf_model"]):
                keywords = {"role": role, "hf_config": TIED, "checkpoint_contents": contents}
                manager = CheckpointManager(model=models, tokenizer=Tokenizer(), **keywords)
                manager.save_checkpoint(tmp_path / name / role)
            fresh = mcore.randomize(mcore.build_model(TIED, **shape), seed=1)
            CheckpointManager(model=fresh, **keywords).load_checkpoint(tmp_path / "hf" / role)
            assert mcore.logits(fresh, IDS).equal(mcore.logits(models, IDS))
        with pytest.raises(UnshardError, match="this model has a value head, and it has none"):
            manager.load_checkpoint(tmp_path / "both" / "actor")

    run_ranks(4, run)
    for role, hf_class in classes.items():
        exported = tmp_path / "both" / role / "huggingface"
        config = json.loads((exported / "config.json").read_text())
        assert config["architectures"] == [hf_class]
        assert ("score.weight" in tensors(exported)) == (role != "actor")
        assert (exported / "tokenizer.json").exists()
        for name in "both", "shards":
            out = tmp_path / "out" / name / role
            convert(tmp_path / name / role, out)
            assert tensors(out) == tensors(exported) != {}
            assert json.loads((out / "config.json").read_text()) == config
            assert (out / "tokenizer.json").exists()


def test_verls_checkpoints_give_their_weights_to_model_and_optimizer():
    def run():
        mcore.init_parallel(pp=2)
        told = []
        for case in "megatron-ranks-qwen2-tied-tp2-pp2-vpp2", "megatron-dist-qwen3-verl09":
            config, (ids, logits) = mcore.case_config(case), mcore.case_probe(case)
            models, optimizer, _ = start(config, 1, torch.bfloat16, lr=0.0)
            manager = CheckpointManager(model=models, hf_config=config, optimizer=optimizer)
            told.append(warned(manager.load_checkpoint, CORPUS / case / "ckpt"))
            loaded = mcore.logits(models, ids)
            assert (loaded - logits).abs().max() < 0.1 * logits.abs().max()
            # A step copies the optimizer's float32 weights over the model's.
            mcore.train_step(models, optimizer, ids)
            assert mcore.logits(models, ids).equal(loaded)
        return told

    for text in run_ranks(2, run)[0]:
        assert "optimizer state, the scheduler and RNG state are not read" in text


def test_optimizer_state_in_another_trainers_format_is_not_passed_over(tmp_path):
    from support.corpus import folder_of

    case = folder_of("run-lm-qwen3moe-ep2")

    def run():
        mcore.init_parallel()
        config = json.loads((case / "expected" / "config.json").read_text())
        models, optimizer, _ = start(config, 1)
        keywords = {"model": models, "hf_config": config, "optimizer": optimizer}
        with pytest.raises(UnshardError, match=r"cannot be resumed.*load_contents"):
            CheckpointManager(**keywords).load_checkpoint(case / "ckpt")
        fresh = {"load_contents": ["model"]}
        CheckpointManager(**keywords, checkpoint_contents=fresh).load_checkpoint(case / "ckpt")

    run_ranks(1, run)


def test_the_adapter_files_of_verl_0_7_go_into_the_adapters(tmp_path):
    from support.lora_modules import add_lora
    from unshard.registry import load_hf

    case = "megatron-lora-ranks-tp2-pp2"

    def run():
        config, (ids, logits) = mcore.case_config(case), mcore.case_probe(case)
        mcore.init_parallel(tp=2, pp=2)
        models = mcore.build_model(config)
        load_hf(models, config, CORPUS / case / "base")
        manager = CheckpointManager(model=add_lora(models, alpha=6), hf_config=config)
        manager.load_checkpoint(CORPUS / case / "ckpt")
        torch.testing.assert_close(mcore.logits(models, ids), logits, atol=1e-4, rtol=0)

        mcore.init_parallel(tp=2)
        manager = CheckpointManager(model=add_lora(mcore.build_model(config)), hf_config=config)
        with pytest.raises(UnshardError, match="Resume at the layout that saved it"):
            manager.load_checkpoint(CORPUS / case / "ckpt")

    run_ranks(4, run)


@pytest.mark.parametrize("contents", [["model"], EVERYTHING])
def test_a_config_that_contradicts_the_model_is_refused_when_the_manager_is_made(
    tmp_path, contents
):
    def run():
        mcore.init_parallel()
        models, _, _ = start(QWEN2, 0)
        keywords = {"model": models, "checkpoint_contents": contents}
        wrong = QWEN2 | {"rms_norm_eps": 0.01}
        with pytest.raises(UnshardError, match=r"rms_norm_eps.*allow_mismatch"):
            CheckpointManager(**keywords, hf_config=wrong)
        with pytest.raises(UnshardError, match=r"vocab_size|word_embeddings"):
            CheckpointManager(**keywords, hf_config=QWEN2 | {"vocab_size": 999})
        allowed = CheckpointManager(**keywords, hf_config=wrong, allow_mismatch=True)
        allowed.save_checkpoint(tmp_path / "save")
        allowed.load_checkpoint(tmp_path / "save")
        # verl frees the parameters before it makes the manager.
        for parameter in models[0].parameters():
            parameter.untyped_storage().resize_(0)
        CheckpointManager(**keywords, hf_config=QWEN2)

    run_ranks(1, run)


def test_the_keywords_of_verls_releases(tmp_path):
    def run():
        mcore.init_parallel()
        models, optimizer, scheduler = start(QWEN2, 0)
        shared = {
            "config": None,
            "model_config": QWEN2,
            "role": "actor",
            "model": models,
            "arch": "Qwen2ForCausalLM",
            "hf_config": QWEN2,
            "param_dtype": torch.float32,
            "share_embeddings_and_output_weights": False,
            "use_distributed_optimizer": True,
            "optimizer": optimizer,
        }
        old = CheckpointManager(**shared, tokenizer=Tokenizer(), checkpoint_contents=["model"])
        old.save_checkpoint(local_path=str(tmp_path / "old"), hdfs_path=None)
        assert old.load_checkpoint(None) is None
        settings = SimpleNamespace(save_contents=["model", "optimizer"], load_contents=None)
        new = CheckpointManager(
            **shared,
            checkpoint_config=settings,
            transformer_config=None,
            processing_class=Tokenizer(),
            optimizer_scheduler=scheduler,
            use_checkpoint_opt_param_scheduler=False,
            bridge=None,
        )
        new.save_checkpoint(str(tmp_path / "new"))
        mcore.train_step(models, optimizer, IDS, scheduler)
        new.load_checkpoint(str(tmp_path / "new"))
        assert scheduler.num_steps == 1
        with pytest.raises(UnshardError, match=r"cannot be resumed.*without `optimizer`"):
            new.load_checkpoint(tmp_path / "old")
        with pytest.raises(UnshardError, match=r"no keyword `optimiser`.*mean `optimizer`"):
            CheckpointManager(**shared, optimiser=None)
        with pytest.raises(UnshardError, match=r"no keyword `load_content`.*`load_contents`"):
            CheckpointManager(**shared, checkpoint_config={"load_content": ["model"]})
        CheckpointManager(**shared, checkpoint_config={"mbridge_config": {}})
        with pytest.raises(UnshardError, match="cannot hold optimiser"):
            CheckpointManager(**shared, checkpoint_contents=["optimiser"])
        assert old.checkpoint_config.async_save is new.checkpoint_config.async_save is False
        with pytest.raises(UnshardError, match="cannot save a Megatron-FSDP model"):
            CheckpointManager(**shared, use_megatron_fsdp=True)
        with pytest.raises(UnshardError, match="Turn async_save off"):
            CheckpointManager(**shared, checkpoint_config={"async_save": True})

    run_ranks(1, run)
    for name, parts in ("old", set()), ("new", {"optimizer"}):
        folders = {path.name for path in (tmp_path / name).iterdir() if path.is_dir()}
        assert folders == {"dist_ckpt", "huggingface", *parts}
        assert (tmp_path / name / "huggingface" / "tokenizer.json").exists()
