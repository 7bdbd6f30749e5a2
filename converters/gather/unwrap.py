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
from unshard.converters.tensors.lazy import LazyTensor, Tensors

_IN_LAYER = re.compile(r"\.\d+\.")


@dataclass
class Unwrapped:
    """A source's tensors under the bare model's names."""

    body: Tensors = field(default_factory=dict)
    factors: dict[str, Tensors] = field(default_factory=dict)
    """The LoRA tensors of each adapted module."""
    saved: set[str] = field(default_factory=set)
    """The tensors of `body` that PEFT trained whole, as `modules_to_save`."""
    tokens: Tensors = field(default_factory=dict)
    """The rows of the trainable tokens of each embedding or head, by the module's name."""
    frozen: Tensors = field(default_factory=dict)
    """The weights that PEFT wrapped or copied. The run left them as the base has them."""
    quant_states: dict[str, Tensors] = field(default_factory=dict)
    """What bitsandbytes records about each quantised module whose weight the save left out."""

    @property
    def adapter_only(self) -> bool:
        """Whether there are adapters, and not the weights that they adapt."""
        if not (self.factors or self.tokens):
            return False
        held = {name.rpartition(".")[0] for name in self.body if not name.endswith(".bias")}
        # PEFT saves an adapted embedding or head with its adapter, so only the layers tell.
        adapted = {adapters.BASE_LAYER.sub("", m) for m in self.factors if _IN_LAYER.search(m)}
        return not held.issuperset(adapted) if adapted else not any(map(_IN_LAYER.search, held))


def unwrap(catalogue: Catalogue) -> Unwrapped:
    """Return the catalogue's tensors under the bare model's names, with the LoRA factors apart."""
    found, adapter_names, wrapped = Unwrapped(), set(), set()
    megatron = catalogue.naming == "megatron"
    for stored, tensor in catalogue.tensors.items():
        name = adapters.without_wrappers(stored)
        if factor := factor_of(name, megatron):
            adapter_names.add(factor.adapter)
            key = f"{factor.part}.{factor.side}" if factor.part else factor.side
            found.factors.setdefault(factor.module, {})[key] = tensor
            continue
        plain = adapters.in_bare_model(name)
        if adapters.UNTRAINED_COPY in name:
            found.frozen[plain.replace(adapters.UNTRAINED_COPY, ".")] = tensor
            continue
        if ".trainable_tokens_" in plain and (rows := adapters.TOKEN_ROWS.fullmatch(plain)):
            if rows["kind"] == "delta":
                _add_token_rows(found, rows["module"], tensor)
            continue
        _check_is_a_weight(name, stored)
        if ".modules_to_save." in name:
            found.saved.add(plain)
        elif ".base_layer." in name and name.endswith(".weight"):
            found.frozen[plain] = tensor
        if ".base_layer." in name and ".token_adapter." not in name:
            wrapped.add(plain)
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
    if found.factors and not megatron:
        _set_quant_states_aside(found)
        _check_not_empty(catalogue.tensors)
    modules = {name.rpartition(".")[0] for name in wrapped if name in found.body}
    if bare := sorted(modules - found.factors.keys() - found.tokens.keys()):
        raise UnshardError(
            f"PEFT wraps {listing(bare, 2)}, but the checkpoint has no LoRA factors there: the "
            "adapter is of another kind, or was left out of the save. Merge it with PEFT."
        )
    return found


def _add_token_rows(found: Unwrapped, module: str, rows: LazyTensor) -> None:
    if found.tokens.setdefault(module, rows) is not rows:
        raise UnshardError(
            f"the checkpoint holds the trainable tokens of several adapters for {module}. "
            "Save one adapter with PEFT's save_pretrained."
        )


def _set_quant_states_aside(found: Unwrapped) -> None:
    """Move what a QLoRA save holds of its frozen layers, and cannot be decoded, out of the body.

    A save of only the trained parameters still has the layers' scales, and a save of only the
    parameters has the codes without their scales. The base supplies those layers.
    """
    # The codes are one column, of bytes or, under FSDP, of any dtype.
    packed = {
        weight.dtype
        for module, factors in found.factors.items()
        if (weight := found.body.get(f"{module}.weight")) and "A" in factors
        if weight.shape[1:] == (1,) != factors["A"].shape[1:]
    }
    for name, tensor in list(found.body.items()):
        if state := adapters.QUANT_STATE.fullmatch(name):
            module, part = state["module"], state["part"]
        elif name.endswith(".weight") and tensor.dtype in packed and tensor.shape[1:] == (1,):
            module, part = name.removesuffix(".weight"), "codes"
        else:
            continue
        found.quant_states.setdefault(module, {})[part] = found.body.pop(name)
        found.frozen.pop(f"{module}.weight", None)


def _check_not_empty(tensors: Tensors) -> None:
    if empty := [adapters.without_wrappers(n) for n, t in tensors.items() if t.shape == (0,)]:
        raise UnshardError(
            f"the adapter holds {listing(empty, 3)} as empty tensors. ZeRO-3 saves them so when it "
            "does not gather them, and the trained values are not in this file. Convert the run's "
            "DeepSpeed folder (global_step...) instead."
        )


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
            "lora_bias or prompt tuning. Merge it with PEFT."
        )
