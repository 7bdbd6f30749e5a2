"""Comparisons inside a job, where pytest does not explain a failed assertion."""

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from unshard.registry import get_weight_loader, get_weight_saver, iter_hf_weights, load_hf, save_hf


def read_folder(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def assert_equal(got, wanted, tolerance=0):
    assert not got.keys() ^ wanted.keys(), sorted(got.keys() ^ wanted.keys())
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def held(models):
    """This rank's weights themselves, by stage and name."""
    return {
        f"{stage}.{name}": tensor
        for stage, chunk in enumerate(models)
        for name, tensor in chunk.state_dict().items()
        if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.numel()
    }


def assert_exports(models, config, wanted, out, arch):
    """The stream, verl's saver and `save_hf` all give `wanted`."""
    assert_equal(dict(iter_hf_weights(models, config)), wanted)
    saved = get_weight_saver(arch)(models, config, torch.bfloat16)
    assert_equal(saved, {} if dist.get_rank() else wanted)
    save_hf(models, config, out)
    assert_equal(read_folder(out), wanted)


def assert_loads(models, config, folder, arch):
    """Both loaders put back what the model holds now."""
    wanted = {name: tensor.clone() for name, tensor in held(models).items()}
    state = None if dist.get_rank() else read_folder(folder)
    for load in (
        lambda: load_hf(models, config, folder),
        lambda: get_weight_loader(arch)(state, models, config, torch.bfloat16),
    ):
        for tensor in held(models).values():
            tensor.fill_(torch.nan)
        load()
        assert_equal(held(models), wanted)
