"""What runs in vLLM's environment. Each call has a process to itself."""

import json
import sys
from unittest.mock import MagicMock

import torch
import transformers.processing_utils  # noqa: F401  (sees that there is no torchvision)
import vllm.model_executor.models.llama
import vllm.model_executor.models.registry
import vllm.v1.worker.cpu_worker
from vllm import LLM, SamplingParams
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import DefaultModelLoader

from consumers import plain_kernels

# vLLM inspects a model's class in a new interpreter, to keep CUDA out of this one.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()
# Qwen3.5 and Qwen-VL import torchvision even for text, and it does not suit this build of torch.
for _name in "", ".transforms", ".transforms.v2", ".transforms.v2.functional":
    sys.modules[f"torchvision{_name}"] = MagicMock()

_SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    # The CPU's rotary kernel misreads the strided queries of latent attention.
    "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 16,
    "max_num_seqs": 1,
    "max_logprobs": -1,
    "skip_tokenizer_init": True,
}


def _engine(folder, **options):
    return LLM(str(folder), **_SMALL | options)


def _logprobs(engine, ids, adapter=None, **inputs):
    """`[batch, sequence, vocabulary]`, by asking for the token after each prefix."""
    prompts = [
        {"prompt_token_ids": row[: end + 1], **inputs}
        for row in ids.tolist()
        for end in range(len(row))
    ]
    everything = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    outputs = engine.generate(prompts, everything, lora_request=adapter, use_tqdm=False)
    places = [output.outputs[0].logprobs[0] for output in outputs]
    values = [[place[token].logprob for token in sorted(place)] for place in places]
    return torch.tensor(values).unflatten(0, ids.shape)


def logprobs(folder, ids, **options):
    return _logprobs(_engine(folder, **options), ids)


def with_plugins(site, folder, ids, **options):
    """With the packages in `site` installed. Also returns the modules of unshard that were used."""
    sys.path.append(str(site))
    vllm.plugins.plugins_loaded = False
    found = logprobs(folder, ids, **options)
    return found, sorted(name for name in sys.modules if name.partition(".")[0] == "unshard")


def plain_logprobs(folder, ids, **options):
    plain_kernels.install()
    return logprobs(folder, ids, **options)


def adapted_logprobs(base, adapter, ids):
    return _logprobs(_engine(base, enable_lora=True), ids, LoRARequest("one", 1, str(adapter)))


def updated_logprobs(folder, ids, method, kwargs, stream=None):
    """Serve, make one call on the workers, and serve again. Return both answers."""
    plain_kernels.install_experts()  # The CPU build's own reload is wrong for packed experts.
    if json.loads((folder / "config.json").read_text())["tie_word_embeddings"]:
        plain_kernels.install_head()
    engine = _engine(folder)
    before = _logprobs(engine, ids)
    engine.collective_rpc(method, kwargs=kwargs | ({"weights_iterator": stream} if stream else {}))
    engine.reset_prefix_cache()
    return before, _logprobs(engine, ids)


def image_logprobs(folder, ids, image):
    """Of the token after a prompt with one image, which the folder's processor prepares."""
    prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": image}}
    everything = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    (output,) = _engine(folder, skip_tokenizer_init=False).generate(
        prompt, everything, use_tqdm=False
    )
    place = output.outputs[0].logprobs[0]
    return torch.tensor([place[token].logprob for token in sorted(place)])


def scores(folder, ids, task):
    raw = PoolerConfig(task=task, use_activation=False)
    engine = _engine(folder, pooler_config=raw, skip_tokenizer_init=False)
    prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
    outputs = engine.encode(prompts, pooling_task=task, use_tqdm=False)
    return torch.stack([output.outputs.data for output in outputs])


class _Loaded(Exception):
    """Stops the engine, and carries the model."""


def quantised_parameters(folder, **options):
    """As loaded, with none left empty. It stops before the kernels, which need AMX."""
    load = DefaultModelLoader.load_weights

    def load_and_stop(loader, model, config):
        load(loader, model, config)
        raise _Loaded(model)

    DefaultModelLoader.load_weights = load_and_stop
    torch.cpu._is_amx_tile_supported = lambda: True
    vllm._custom_ops._supports_cpu_fp8_w8a16 = True
    cpu_moe.CPUExpertsInt4._supports_quant_scheme = lambda *_: True
    strict = {"enable_weights_track": True}
    try:
        _engine(folder, dtype="bfloat16", model_loader_extra_config=strict, **options)
    except _Loaded as loaded:
        return {name: tensor.data for name, tensor in loaded.args[0].named_parameters()}
