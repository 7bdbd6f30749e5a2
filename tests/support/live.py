"""Judging what running Megatron models export and load. Import it before forking the ranks."""

import gc
import json
import warnings
from collections import Counter
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from support import megatron as mcore
from support.corpus import CORPUS
from support.families import TINY, hf_config, hf_model
from support.ranks import run_ranks
from unshard.registry import UnshardError, get_weight_saver, iter_hf_weights, save_hf

TOKENS = torch.tensor([[3, 41, 7, 19, 28, 49, 11, 5], [9, 1, 33, 2, 47, 20, 20, 14]])
TIED = TINY["qwen2"] | {"tie_word_embeddings": True}
# Loaded once here, and not in every rank.
hf_model(TIED)
for _module in ("load", "save", "sparse_disk"):
    import_module(f"unshard.converters.live.{_module}")
get_weight_saver("qwen2")


def on_ranks(world, **layout):
    """A decorator that runs its function on `world` ranks at once, and gives their results.

    A warning from the product is a failure unless the function expects it.
    """

    def run(fn):
        def rank():
            gc.freeze()  # A collection would copy every page that the rank inherited.
            mcore.init_parallel(**layout)
            warnings.filterwarnings("error", message="The (model|source|config)")
            warnings.filterwarnings("ignore", message="The config promised 1 MTP")
            return fn()

        return run_ranks(world, rank)

    return run


def random_model(config, seed=0, **settings):
    return mcore.randomize(mcore.build_model(config, **settings), seed)


def read_folder(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def expected(case):
    return read_folder(CORPUS / case / "expected")


def dtype_of(case):
    return expected(case)["model.norm.weight"].dtype


def load_case(case, **settings):
    return mcore.load_case(case, dtype=dtype_of(case), **settings)


def assert_equal(got, wanted):
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name], tensor), name


def _bits(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_same_bits(got, wanted):
    """The tensors are equal on whatever device, even where they are NaN or of a narrow type."""
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(_bits(got[name]), _bits(tensor)), name


def patched(tensors, changes):
    """Return copies of the tensors with the changes made, which must be well formed."""
    result, seen = {name: tensor.cpu().clone() for name, tensor in tensors.items()}, set()
    for name, shape, indices, values in changes:
        target, indices = result[name], indices.cpu().long()
        assert name not in seen and (tuple(shape), values.dtype) == (target.shape, target.dtype)
        assert len(indices) and (indices[1:] > indices[:-1]).all() and indices[0] >= 0
        seen.add(name)
        _bits(target).view(target.numel(), -1)[indices] = _bits(values).view(len(indices), -1)
    return result


def read_patch(path):
    """Yield the changes in a `sparse_disk/1` file. tests/consumers has vLLM's own reader."""
    with safe_open(path, "pt") as file:
        assert file.metadata()["format"] == "sparse_disk/1"
        starts = Counter()
        for patch in json.loads(file.metadata()["patches"]):
            group = patch["group"]
            own = slice(starts[group], starts[group] + patch["count"])
            starts[group] = own.stop
            indices, values = (file.get_tensor(f"{group}.{k}")[own] for k in ("indices", "values"))
            yield patch["name"], patch["shape"], indices, values


def assert_exports(models, config, wanted, folder, **options):
    """The saver, the stream and `save_hf` all give `wanted`."""
    saved = get_weight_saver(config["model_type"])(models, config, None)
    assert_equal(saved, wanted if dist.get_rank() == 0 else {})
    assert_equal(dict(iter_hf_weights(models, config, **options)), wanted)
    save_hf(models, config, folder, max_shard_size="20KB", overwrite=True, **options)
    assert_equal(read_folder(folder), wanted)


def from_pretrained(folder):
    """The model of a folder, which must hold exactly the tensors that its class wants."""
    config = transformers.PretrainedConfig.get_config_dict(folder)[0]
    model, found = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder,
        config=hf_config(config),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(found.values()), found
    return model.eval()


@torch.no_grad()
def assert_logits(model, wanted):
    torch.testing.assert_close(model(TOKENS).logits, wanted, atol=2e-4, rtol=1e-4)


def snapshot(models):
    """A copy of this rank's tensors."""
    return {
        f"{stage}.{name}": tensor.clone()
        for stage, chunk in enumerate(mcore.unwrap(models))
        for name, tensor in chunk.state_dict().items()
        if isinstance(tensor, torch.Tensor)
    }


@contextmanager
def refused(*words):
    """The block is refused on this rank, and the ranks are still in step afterwards."""
    with pytest.raises(UnshardError) as caught:
        yield
    for word in words:
        assert word in str(caught.value), caught.value
    assert_in_step()


def assert_in_step():
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, dist.get_rank())
    assert ranks == list(range(len(ranks)))


@contextmanager
def warns_on_rank_zero(match):
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match=match):
            yield
    else:
        yield


def use_transformer_engine_names(models):
    """Moves norms into the linears after them, and experts into two grouped linears."""
    for chunk in models:
        for layer in chunk.decoder.layers:
            attention, mlp = layer.self_attention, layer.mlp
            _fuse_norm(layer, "input_layernorm", getattr(attention, "linear_qkv", None))
            _fuse_norm(layer, "pre_mlp_layernorm", getattr(mlp, "linear_fc1", None))
            if hasattr(attention, "linear_kv_up_proj"):
                _fuse_norm(attention, "q_layernorm", attention.linear_q_up_proj)
                _fuse_norm(attention, "kv_layernorm", attention.linear_kv_up_proj)
            if hasattr(mlp, "experts"):
                mlp.experts = _grouped(mlp.experts.local_experts)
    return models


def _fuse_norm(parent, name, linear):
    if linear is not None:
        linear.layer_norm_weight = getattr(parent, name).weight
        setattr(parent, name, torch.nn.Identity())
        if linear.bias is None:
            linear.bias = torch.nn.Parameter(torch.empty(0))


def _grouped(experts):
    grouped = torch.nn.ModuleDict({f"linear_fc{n}": torch.nn.Module() for n in (1, 2)})
    for number, expert in enumerate(experts):
        for name, parameter in expert.named_parameters():
            linear, kind = name.split(".")
            grouped[linear].register_parameter(f"{kind}{number}", parameter)
    return grouped
