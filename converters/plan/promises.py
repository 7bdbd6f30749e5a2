"""What a config promises beyond the plain model: MTP layers and quantisation."""

import re
from collections.abc import Sequence

from unshard.arch import Spec
from unshard.converters.plan.config import Config
from unshard.converters.plan.contents import Contents

_MTP = re.compile(r"\.(\d+)\.eh_proj\.weight$")


def correct_promises(config: Config, spec: Spec | None, sources: Sequence[Contents]) -> list[str]:
    """Brings the config in line with the tensors that are there, and says how."""
    notes = []
    tensors = {name: tensor for source in sources for name, tensor in source.body.items()}
    promised = config.get("num_nextn_predict_layers") or 0
    if spec and spec.mtp:
        held = max(sum(bool(_MTP.search(name)) for name in source.body) for source in sources)
    else:
        held = promised if any(re.search(r"mtp|nextn|eh_proj", name) for name in tensors) else 0
    if held != promised:
        config["num_nextn_predict_layers"] = held
        notes.append(
            f"The config promised {promised} MTP layers and the checkpoint holds {held}: "
            f"num_nextn_predict_layers is now {held}."
        )
    packed = any(len(t.shape) > 1 and not t.dtype.castable for t in tensors.values())
    if config.get("quantization_config") and not packed:
        del config["quantization_config"]
        notes.append(
            "The config promised quantised weights and their scales (FP8 or other), which the "
            "checkpoint does not hold: quantization_config is removed."
        )
    return notes


def mtp_copies(config: Config, spec: Spec) -> dict[str, str]:
    """The tensors that HF repeats inside MTP layers, with the role of each one's original."""
    first = spec.scope(config).size("num_hidden_layers")
    return {
        f"{spec.layer_prefix}.{first + layer}.{name}": role
        for layer in range(spec.mtp_layers(config))
        for name, role in spec.mtp_copies.items()
    }
