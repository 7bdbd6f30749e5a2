"""Remove what wrappers such as DDP, FSDP and PEFT add to a model's names.

stored name                                                   goes to
module.model.norm.weight                                      body["model.norm.weight"]
base_model.model.model.layers.0.mlp.up_proj.base_layer.weight body["...mlp.up_proj.weight"]
base_model.model.model.layers.0.mlp.up_proj.lora_A.weight     factors["...mlp.up_proj"]["A"]
"""

import re
from dataclasses import dataclass, field

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names import adapters, torchtitan
from unshard.arch.names.adapters import factor_of
from unshard.converters.sources.catalogue import Catalogue, Replica
from unshard.converters.tensors.lazy import Tensors

_IN_LAYER = re.compile(r"\.\d+\.")


@dataclass
class Unwrapped:
    """A source's tensors under the bare model's names."""

    body: Tensors = field(default_factory=dict)
    factors: dict[str, Tensors] = field(default_factory=dict)
    """The LoRA tensors of each adapted module."""
    saved: set[str] = field(default_factory=set)
    """The tensors of `body` that PEFT trained whole, as `modules_to_save`."""

    @property
    def adapter_only(self) -> bool:
        """Whether there are adapters, and not the weights that they adapt."""
        if not self.factors:
            return False
        held = {name.rpartition(".")[0] for name in self.body if not name.endswith(".bias")}
        # PEFT saves an adapted embedding or head with its adapter, so only the layers tell.
        adapted = {adapters.BASE_LAYER.sub("", m) for m in self.factors if _IN_LAYER.search(m)}
        return not held.issuperset(adapted) if adapted else not any(map(_IN_LAYER.search, held))


def unwrap(catalogue: Catalogue) -> Unwrapped:
    """Return the catalogue's tensors under the bare model's names, with the LoRA factors apart."""
    found, adapter_names, wrapped = Unwrapped(), set(), set()
    for stored, tensor in catalogue.tensors.items():
        name = adapters.OUTER_WRAPPERS.sub("", adapters.WRAPPERS.sub("", stored))
        if adapters.UNTRAINED_COPY in name:
            continue
        if factor := factor_of(name, megatron=catalogue.naming == "megatron"):
            adapter_names.add(factor.adapter)
            key = f"{factor.part}.{factor.side}" if factor.part else factor.side
            found.factors.setdefault(factor.module, {})[key] = tensor
            continue
        _check_is_a_weight(name, stored)
        plain = adapters.BASE_LAYER.sub("", adapters.TRAINED_COPY.sub("", name))
        if ".base_layer." in name:
            wrapped.add(plain.rpartition(".")[0])
        if ".modules_to_save." in name:
            found.saved.add(plain)
        kept = found.body.setdefault(plain, tensor)
        if kept is not tensor and kept != tensor:
            if plain not in found.saved:
                raise UnshardError(f"two tensors would both be {plain}. Save only one of them.")
            # After a resize, PEFT saves a trained embedding under both of its names.
            catalogue.replicas.append(Replica(plain, kept, tensor, inferred=True))
    if len(adapter_names) > 1:
        raise UnshardError(
            f"the checkpoint holds several adapters ({listing(sorted(map(str, adapter_names)))}), "
            "and does not say which are active. Save one of them with PEFT's save_pretrained."
        )
    if bare := sorted(wrapped - found.factors.keys()):
        raise UnshardError(
            f"PEFT wraps {listing(bare, 2)}, but the checkpoint has no LoRA factors there: the "
            "adapter is of another kind, or was left out of the save. Merge it with PEFT."
        )
    return found


def _check_is_a_weight(name: str, stored: str) -> None:
    """Refuse a tensor that is neither a LoRA factor nor one of the model's own weights."""
    if name.rpartition(".")[2].startswith("_flat_param"):
        raise UnshardError(
            f"{stored} is one of FSDP's flat parameters, which record no names or shapes. "
            "Save with StateDictType.SHARDED_STATE_DICT."
        )
    if torchtitan.LORA.search(name):
        raise UnshardError(
            f"{stored} is a LoRA factor under torchtitan's names, which unshard does not "
            "apply. Add alpha / rank * lora_b @ lora_a to each weight, and save without them."
        )
    if adapters.OTHER_ADAPTER.search(name):
        raise UnshardError(
            f"{stored} belongs to a kind of adapter that unshard does not apply, such as "
            "lora_bias or trainable tokens. Merge it with PEFT."
        )
