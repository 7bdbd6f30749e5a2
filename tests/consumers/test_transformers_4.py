"""Every corpus case whose class transformers 4 has gives the trainer's logits there."""

import pytest
import torch
from safetensors.torch import load_file

from support.corpus import CASES, case_args, folder_of, packed, read_json

_EVERY_CASE = *CASES, *packed("run-*", "text-*", "vision-*", "names-*", "trainer-*")
# A case has no logits if transformers has no class for it at all.
ALL = [case for case in _EVERY_CASE if (folder_of(case) / "probe.safetensors").exists()]
_UNLIKE_MEGATRON = pytest.mark.xfail(
    reason="its router gives the groups that it drops a score of 0, which beats a negative bias",
    strict=True,
)
_MARKS = {"run-bridge-import-deepseekv3": _UNLIKE_MEGATRON}


@pytest.mark.parametrize("case", [pytest.param(c, marks=_MARKS.get(c, ())) for c in ALL])
def test_reproduces_the_trainers_logits(transformers_4, cli, out, case):
    about = read_json(folder_of(case) / "case.json")
    inputs = load_file(folder_of(case) / "probe.safetensors")
    wanted = inputs.pop("logits")
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case), "--max-shard-size", "20KB")
    if not (answer := transformers_4.call("logits", out, inputs)):
        pytest.skip(f"transformers 4 has no {about['hf_class']}")
    logits, keys = answer
    # transformers builds no multi-token-prediction layers.
    unbuilt = about.get("unexpected_keys") or ()
    keys["unexpected_keys"] = [k for k in keys["unexpected_keys"] if not k.startswith(unbuilt)]
    assert not any(keys.values()), keys
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
