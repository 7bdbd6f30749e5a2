"""A script's own `torch.save` of a state dict, and the `.ckpt` of real Lightning."""

import shutil
import sys

import pytest

from support.corpus import assert_same, expected, folder_of, load_tensors
from support.upstream import unpacked

pytestmark = pytest.mark.slow
LLAMA = "fsdp-v1-llama"
CONFIG = "--hf-config", folder_of(LLAMA) / "expected"


def state(prefix="", shift=0):
    import torch

    return {prefix + name: torch.from_numpy(t) + shift for name, t in expected(LLAMA).items()}


def save(saved, path):
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, path)
    return path


def with_optimizer(key, prefix=""):
    import torch

    moments = {0: {"step": torch.tensor(2.0), "exp_avg": torch.rand(4, 4)}}
    return {
        key: state(prefix),
        "optimizer_state_dict": {"state": moments, "param_groups": [{"lr": 0.1}]},
        "rng": torch.get_rng_state(),
        "losses": torch.rand(9),
        "epoch": 3,
    }


SAVES = {
    "model.pt": state,
    "ddp.pth": lambda: state("module."),
    "compiled.pt": lambda: state("_orig_mod.module."),
    "checkpoint_3.pt": lambda: with_optimizer("model_state_dict"),
    "best.bin": lambda: with_optimizer("model", "net._orig_mod."),
    "pytorch_model.bin": lambda: with_optimizer("state_dict", "model."),
}


@pytest.mark.parametrize("name", SAVES)
def test_a_state_dict_converts_as_a_file_or_as_its_folder(cli, tmp_path, name):
    path = save(SAVES[name](), tmp_path / "run" / name)
    shutil.copy(folder_of(LLAMA) / "expected/config.json", path.parent)
    for number, given in enumerate([path, path.parent]):
        cli("convert", given, tmp_path / str(number))
        assert_same(load_tensors(tmp_path / str(number)), expected(LLAMA))
        cli("verify", tmp_path / str(number), "--source", given)


def test_of_several_files_the_user_names_one_and_prune_deletes_only_that(
    cli, refused, tmp_path, out, monkeypatch
):
    first, second = (save(state(shift=1 - n), tmp_path / "run" / f"epoch_{n}.pt") for n in (0, 1))
    refused(first.parent, *CONFIG, words=["several", str(first), str(second)])
    monkeypatch.chdir(first.parent)
    cli("convert", second.name, "hf", *CONFIG)
    assert_same(load_tensors("hf"), expected(LLAMA))
    cli("prune", second.name, "--converted", "hf", "--yes")
    assert sorted(path.name for path in first.parent.iterdir()) == ["epoch_0.pt", "hf"]


def test_an_average_is_read_only_if_its_file_is_named(cli, refused, tmp_path, out):
    path = save(state(), tmp_path / "run" / "ema.pt")
    refused(path.parent, *CONFIG, words="holds no checkpoint")
    cli("convert", path, out, *CONFIG)
    assert_same(load_tensors(out), expected(LLAMA))


@pytest.mark.parametrize(
    "saved",
    [
        lambda: {"model": state(), "ema": state(shift=1)},
        lambda: {"state_dict": state("ema.", shift=1) | state("model.")},
        lambda: state() | state("ema.", shift=1),
    ],
    ids=["beside", "in one module", "in the model"],
)
def test_a_second_model_needs_the_flag(cli, refused, tmp_path, out, saved):
    path = save(saved(), tmp_path / "run" / "last.ckpt")
    refused(path, *CONFIG, words=["also holds ema,", "--allow-lossy"])
    cli("convert", path, out, *CONFIG, "--allow-lossy")
    assert_same(load_tensors(out), expected(LLAMA))


def test_what_is_not_one_state_dict_is_refused_with_the_reason(refused, tmp_path):
    import torch

    two = state("actor.") | state("critic.", shift=1)
    refused(save(two, tmp_path / "a/model.pt"), *CONFIG, words=["2 models", "'actor.'"])
    refused(save(torch.nn.Linear(2, 2), tmp_path / "b/model.pt"), *CONFIG, words="state_dict()")
    refused(save({"epoch": 1}, tmp_path / "c/model.pt"), *CONFIG, words="no model's state dict")


@pytest.mark.filterwarnings("ignore")
def test_lightnings_checkpoint_is_the_model_in_the_trainers_memory(cli, tmp_path, out, monkeypatch):
    import torch

    from support import hf_models

    packages = "pytorch-lightning==2.6.6", "lightning-utilities", "torchmetrics"
    monkeypatch.setattr(sys, "path", [*sys.path, str(unpacked(*packages))])
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.save_hyperparameters(logger=False)  # This pickles the model a second time.
            self.model = model
            self.register_buffer("tokens_seen", torch.tensor(0))

        def training_step(self, ids):
            return self.model(ids, labels=ids).loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    model = hf_models.tiny("qwen3_moe")
    model.config.save_pretrained(tmp_path / "config")
    ids = torch.randint(30, (2, 8))
    trainer = lightning.Trainer(
        default_root_dir=tmp_path / "run", max_steps=2, logger=False, enable_progress_bar=False
    )
    trainer.fit(Module(model.train()), torch.utils.data.DataLoader(ids))
    cli("convert", tmp_path / "run", out, "--hf-config", tmp_path / "config")
    hf_models.assert_logits(hf_models.load(out), hf_models.logits(model.eval(), ids), ids)
