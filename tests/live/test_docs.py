"""The examples of docs/training.md and docs/weight-sync.md run, in order, on real models.

tests/consumers runs the recipes for vLLM against vLLM, and tests/peers those for verl in verl.
"""

import re
from pathlib import Path
from unittest import mock

import pytest

from support.families import TINY, hf_config

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
CONFIG = TINY["qwen2"] | {"num_hidden_layers": 2}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_exporting_and_loading(tmp_path, monkeypatch):
    import torch
    from peft import PeftModel

    from support import live
    from support.lora_modules import add_lora

    monkeypatch.chdir(tmp_path)
    config = hf_config(CONFIG)

    @live.on_ranks(2, tp=2)
    def _():
        models = add_lora(live.random_model(CONFIG, dtype=torch.bfloat16))
        models, optimizer, _ = live.mcore.make_optimizer(models)
        names = {"models": models, "config": config, "optimizer": optimizer}
        for example in examples("training.md"):
            exec(example, names)

        first, merged = torch.distributed.get_rank() == 0, live.read_folder(Path("out/step-100"))
        live.assert_equal(names["weights"], merged if first else {})
        base = dict(names["iter_hf_weights"](models, config, lora="base"))
        live.assert_equal(names["state"], base if first else {})

    adapted = PeftModel.from_pretrained(live.from_pretrained(Path("out/base")), "out/adapter")
    merged = live.from_pretrained(Path("out/step-100")).state_dict()
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged, atol=0, rtol=2**-7)


def test_syncing(tmp_path, monkeypatch):
    from support import hf_models, live

    monkeypatch.chdir(tmp_path)
    model, llm, changes, seeds = hf_models.tiny("qwen2").bfloat16(), mock.Mock(), [], iter([1, 2])
    served = {}
    llm.collective_rpc = lambda _, kwargs: served.update(kwargs.get("weights_iterator", ()))
    names = {
        "models": model,
        "config": model.config,
        "llm": llm,
        "train_one_step": lambda: hf_models.scramble(model, lambda *_: True, next(seeds)),
        "send": lambda *change: changes.append(change),
    }
    for example in examples("weight-sync.md"):
        if not re.search("^from (vllm|verl)", example, re.MULTILINE):
            exec(example, names)

    live.assert_equal(served, live.read_folder(Path("out/policy")))
    patch = live.read_patch("out/patches/patch-000000000001.safetensors")
    live.assert_equal(live.patched(live.patched(served, changes), patch), model.state_dict())
