"""vLLM serves a checkpoint's shards with `--load-format unshard`."""

import shutil
import subprocess
from pathlib import Path

import pytest

from consumers import environments, trained
from consumers.test_vllm import assert_logits
from consumers.trained import wide
from support import hf_models
from support.live import TOKENS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """unshard as pip installs it, with its entry point and the packages that vLLM lacks."""
    copy, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    for name in "arch", "converters", "registry", "tools":
        shutil.copytree(ROOT / name, copy / name)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    pip = environments.installed(environments.VLLM), "-m", "pip", "install", "--quiet", "--no-deps"
    subprocess.run([*pip, "--target", site, copy, "pluggy", "zlib-ng", "ml_dtypes"], check=True)
    return site


@pytest.fixture
def served(vllm, site):
    def call(source, **options):
        extra = {"load_format": "unshard", "model_loader_extra_config": options}
        return vllm.call("with_plugins", site, source, TOKENS, **extra)[0]

    return call


def test_a_dense_megatron_run_with_no_config(served, tmp_path):
    logits = trained.megatron(wide("qwen2"), tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert_logits(served(tmp_path, arch="qwen2"), logits)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_fsdp_run_with_experts(served, tmp_path):
    logits = trained.fully_sharded(trained.transformers_model(wide("qwen3_moe")), tmp_path)
    assert_logits(served(tmp_path), logits)


def test_a_lora_run(served, tmp_path):
    model = trained.transformers_model(wide("qwen3"))
    model.save_pretrained(tmp_path / "base")
    adapted = hf_models.adapted(model)
    adapted.save_pretrained(tmp_path / "run")
    logprobs = served(tmp_path / "run", base=str(tmp_path / "base"))
    assert_logits(logprobs, hf_models.logits(adapted, TOKENS))


def test_another_format_imports_only_the_plugin(vllm, site, tmp_path):
    model = trained.transformers_model(wide("qwen3"))
    model.save_pretrained(tmp_path)
    logprobs, imported = vllm.call("with_plugins", site, tmp_path, TOKENS)
    assert_logits(logprobs, hf_models.logits(model, TOKENS))
    assert imported == ["unshard", "unshard.tools", "unshard.tools.vllm_plugin"]
