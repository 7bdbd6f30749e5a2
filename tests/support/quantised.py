"""Models that the real libraries quantised: each set has source/, quantised/ and plain/."""

import json
import shutil
from pathlib import Path

from support.corpus import folder_of, packed

SETS = packed("quantised-*")


def copy_of(name, to, form="quantised"):
    return Path(shutil.copytree(folder_of(name) / form, to / form))


def raw(folder):
    """Each tensor's dtype, shape and bytes. safetensors reads no 8-bit floats into numpy."""
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, end = (start + offset for offset in entry["data_offsets"])
                tensors[name] = entry["dtype"], entry["shape"], data[first:end]
    return tensors


def rewrite(folder, change):
    """`change` edits what `raw` returns."""
    tensors, header, end = raw(folder), {"__metadata__": {"format": "pt"}}, 0
    change(tensors)
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    parts = len(text).to_bytes(8, "little"), text, *(data for *_, data in tensors.values())
    (folder / "model.safetensors").write_bytes(b"".join(parts))
    return folder


def random_model(config, folder):
    """Write a bfloat16 model of a registered family, with rows of different sizes."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    from unshard.registry.lookup import spec_for

    random, tensors = np.random.default_rng(0), {}
    for name, shape in {link.hf: link.hf_shape for link in spec_for(config).links(config)}.items():
        values = random.normal(0, 0.05, shape) * random.uniform(0.5, 1.5, (*shape[:-1], 1))
        tensors[name] = values.astype(ml_dtypes.bfloat16)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
