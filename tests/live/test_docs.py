"""The examples in docs/training.md run, in order, on a real model."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from support.families import TINY, hf_config

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch):
    import torch
    from peft import PeftModel

    from support import live
    from support.lora_modules import add_lora

    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    config = hf_config(TINY["qwen2"])

    @live.on_ranks(2, tp=2)
    def _():
        models = add_lora(live.random_model(TINY["qwen2"], dtype=torch.bfloat16))
        models, optimizer, _ = live.mcore.make_optimizer(models)
        verl, received = mock.Mock(), {}
        sys.modules["verl.utils.megatron_utils"] = verl
        engine = SimpleNamespace(load_weights=received.update)
        names = {"models": models, "config": config, "engine": engine, "optimizer": optimizer}
        for example in examples:
            exec(example, names)

        first = torch.distributed.get_rank() == 0
        live.assert_equal(received, live.read_folder(Path("out/step-100")))
        live.assert_equal(names["weights"], received if first else {})
        base = dict(names["iter_hf_weights"](models, config, lora="base"))
        live.assert_equal(names["state"], base if first else {})
        own = SimpleNamespace(module=models, model_config=SimpleNamespace(hf_config=config))
        pairs, peft_config = names["get_per_tensor_param"](own, base_sync_done=True)
        assert (dict(pairs).keys(), peft_config) == (received.keys(), None)
        verl.load_megatron_model_to_gpu.assert_called_once()

    adapted = PeftModel.from_pretrained(live.from_pretrained(Path("out/base")), "out/adapter")
    merged = live.from_pretrained(Path("out/step-100")).state_dict()
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged, atol=0, rtol=2**-7)
