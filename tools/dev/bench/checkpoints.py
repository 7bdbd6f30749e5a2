"""The benchmark's inputs: made on demand, kept for the next run, evicted when disk is short."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from models import CONFIGS, Weights, parameter_count
from safetensors.torch import load_file

CORPUS = Path(__file__).parents[3] / "tests" / "corpus"
_SPARE_DISK = 4 * 10**9
_GENERATORS = ("models.py", "write_fsdp.py", "write_megatron.py")
# The least that verl's merger accepts: it fails on a checkpoint without a tokenizer.
_TOKENIZER = {
    "vocab.json": json.dumps({"<|endoftext|>": 0, "a": 1}),
    "merges.txt": "#version: 0.2\n",
    "tokenizer_config.json": json.dumps({"tokenizer_class": "Qwen2Tokenizer"}),
}


@dataclass
class Input:
    """A checkpoint on disk, and the tensors that it should convert to."""

    path: Path
    truth: object
    note: str = ""


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


@dataclass(frozen=True)
class Generated:
    """The model `CONFIGS[scale][model]`, as `write(weights, folder)` saves it."""

    name: str
    model: str
    write: Callable
    dtype: torch.dtype = torch.bfloat16
    lora: bool = False

    def prepare(self, work, scale):
        cache = work / "checkpoints"
        cache.mkdir(parents=True, exist_ok=True)
        config, note = self._config_that_fits(cache, CONFIGS[scale][self.model])
        folder = cache / f"{scale}-{self.name}-{self._fingerprint(config)}"
        _make_room(cache, folder, self._disk_needed(config) - size_of(folder))
        weights = Weights(config, self.dtype, self.lora)
        if not folder.exists():
            staging = cache / "unfinished"
            shutil.rmtree(staging, ignore_errors=True)
            self._write(weights, staging / "actor")
            staging.rename(folder)
        return Input(folder / "actor", weights, note)

    def _disk_needed(self, config):
        """The input and one output. FSDP saves a tied head too, which the spare disk covers."""
        return 2 * parameter_count(config) * self.dtype.itemsize

    def _config_that_fits(self, cache, config):
        room = shutil.disk_usage(cache).free + size_of(cache) - _SPARE_DISK
        wanted = config["num_hidden_layers"]
        for layers in range(wanted, 0, -1):
            smaller = config | {"num_hidden_layers": layers}
            if self._disk_needed(smaller) <= room:
                note = f"scaled down to {layers} of {wanted} layers to fit the disk"
                return smaller, note if layers < wanted else ""
        raise SystemExit(f"{cache} has no room for {self.name}: choose another --work")

    def _fingerprint(self, config):
        sources = [Path(__file__).with_name(name).read_text() for name in _GENERATORS]
        recipe = repr((config, self.dtype, self.lora, sources, _TOKENIZER))
        return hashlib.sha256(recipe.encode()).hexdigest()[:8]

    def _write(self, weights, folder):
        config = weights.config | {"torch_dtype": str(self.dtype).removeprefix("torch.")}
        (folder / "huggingface").mkdir(parents=True)
        for name, text in (_TOKENIZER | {"config.json": json.dumps(config, indent=2)}).items():
            (folder / "huggingface" / name).write_text(text)
        self.write(weights, folder)


def _make_room(cache, keep, needed):
    for folder in sorted(cache.iterdir(), key=lambda path: path.stat().st_mtime):
        if folder != keep and shutil.disk_usage(cache).free < needed + _SPARE_DISK:
            shutil.rmtree(folder)


class _Expected(dict):
    """A corpus case's answer, with the part of `Weights` that the checks use."""

    adapted = frozenset()
    names = property(list)
    merged = dict.__getitem__


@dataclass(frozen=True)
class CorpusCase:
    name: str

    def prepare(self, _work, _scale):
        expected = load_file(CORPUS / self.name / "expected" / "model.safetensors")
        return Input(CORPUS / self.name / "ckpt", _Expected(expected))
