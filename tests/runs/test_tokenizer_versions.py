"""A tokenizer that transformers 5 saved gives the run's ids in transformers 4 and 5."""

import json
import os
import subprocess
import sys

import pytest

from support.folders import model_folder
from support.upstream import unpacked
from unshard.registry import convert

pytestmark = pytest.mark.slow
TRANSFORMERS_4 = "transformers==4.57.6", "tokenizers==0.22.2", "huggingface_hub==0.36.0"
PROBE = """
import json, sys, transformers

def probe(tokenizer):
    encoded = dict(tokenizer("ab a<turn> b<image>a"))
    special = sorted(tokenizer.all_special_ids)
    return [encoded, special, tokenizer.image_token, tokenizer.padding_side]

if __name__ == "__main__":
    load = transformers.AutoTokenizer.from_pretrained
    print(json.dumps({folder: probe(load(folder)) for folder in sys.argv[1:]}))
"""
PIECES = "<unk>", "<s>", "</s>", "<pad>", "<mask>", "▁", "Ġ", "a", "b", "ab", "▁a", "Ġa"
MERGES = [("a", "b"), ("▁", "a"), ("Ġ", "a")]
KINDS = [
    ("TokenizersBackend", {}),
    ("Qwen2Tokenizer", {}),
    ("Qwen3_5Tokenizer", {}),
    ("GPT2Tokenizer", {"add_prefix_space": True}),
    ("GemmaTokenizer", {"add_bos_token": True, "add_eos_token": True}),
    ("GPTNeoXTokenizer", {"add_bos_token": True}),
    ("LlamaTokenizer", {"add_bos_token": False}),
    ("LlamaTokenizer", {"add_bos_token": True, "legacy": True}),
    ("LlamaTokenizer", {"add_bos_token": True, "add_prefix_space": True}),
]


def tokenizer_of(kind, options):
    import tokenizers
    import transformers

    vocab = {piece: number for number, piece in enumerate(PIECES)}
    words = {"vocab": vocab, "merges": MERGES}
    if kind == "TokenizersBackend":
        words = {"tokenizer_object": tokenizers.Tokenizer(tokenizers.models.BPE(**words))}
    special = {"bos_token": "<s>", "eos_token": "</s>", "image_token": "<image>"}
    return getattr(transformers, kind)(
        **words, **special, extra_special_tokens=["<turn>"], **options
    )


def test_the_ids_are_equal_in_both(tmp_path):
    import transformers

    exec(PROBE, script := {"__name__": "probe"})
    wanted = {}
    for number, (kind, options) in enumerate(KINDS):
        tokenizer, out = tokenizer_of(kind, options), str(tmp_path / f"{number}-{kind}")
        tokenizer.save_pretrained(save := model_folder(tmp_path / f"save-{number}"))
        wanted[out] = script["probe"](tokenizer)
        convert(save, out)
        assert script["probe"](transformers.AutoTokenizer.from_pretrained(out)) == wanted[out]
    settings = {
        "PYTHONPATH": str(unpacked(*TRANSFORMERS_4)),
        "USE_TORCH": "0",
        "HF_HUB_OFFLINE": "1",
    }
    command = sys.executable, "-c", PROBE, *wanted
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert json.loads(done.stdout) == wanted
