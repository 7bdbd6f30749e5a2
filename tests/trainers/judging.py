"""Requires unshard's output to be the model that a trainer had in memory."""

import json

import pytest
import transformers

from trainers import probes
from unshard.registry import convert, verify


def judge(run, out):
    """Converts the trainer's output folder with no option at all, as its user would first try."""
    truth = json.loads((run / "truth.json").read_text())
    report = convert(run / "output", out)
    assert verify(out, source=run / "output").ok
    kind = getattr(transformers, report.architecture)
    model, keys = kind.from_pretrained(out, output_loading_info=True)
    assert not any(keys.values()), keys
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert probes.chat_ids(tokenizer) == truth.get("chat", truth["ids"])
    assert probes.logits(model, truth["ids"]) == pytest.approx(truth["logits"], abs=1e-4)
    if "stops" in truth:
        assert probes.stops(model, tokenizer) == truth["stops"]
    else:
        assert not model.can_generate()
