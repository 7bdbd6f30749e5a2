"""The settings of a run's adapters, such as their scale. No shard file records them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.names.adapters import ASKED_RSLORA
from unshard.converters.options import ExpertOrder
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import LazyTensor, Store

Records = Sequence[tuple[StoragePath, Mapping[str, Any]]]
"""The files that describe a run's adapters, the nearest first, with PEFT's names for the fields."""

_METHODS = "LORA", "TRAINABLE_TOKENS"
_UNSUPPORTED = (
    *("layer_replication", "lora_bias", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
)
# These steer only initialisation or training. Any other `*_config` is a variant of LoRA.
_HARMLESS = "eva", "megatron", "loftq", "corda", "astra", "lora_ga", "runtime", "velora"
_REWRITES_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"


@dataclass(frozen=True)
class LoraSettings:
    """What the run's files and the user's options say about the adapters."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    """The settings, under the names that PEFT's `adapter_config.json` has for them."""
    alphas: Mapping[Store, float] = field(default_factory=dict)
    """For a running model, which knows each adapter's alpha: the alpha by the store of A."""
    base_name: str | None = None
    """The model that an exported adapter names as its base."""
    expert_order: ExpertOrder | None = None
    """The order of the factors on stacked experts, if the user gave it."""

    @classmethod
    def of(
        cls,
        records: Records,
        alpha: float | None,
        base_name: str | None,
        expert_order: ExpertOrder | None = None,
    ) -> "LoraSettings":
        """Combine a run's records. An `alpha` that the user gave wins over theirs."""
        if alpha is not None and not _as_alpha(alpha):
            raise UnshardError(f"--lora-alpha is {alpha}. Give the run's alpha, which is above 0.")
        stated = _stated_alphas(records)
        if alpha is None and len(set(stated.values())) > 1:
            both = " and ".join(f"{value:g} in {path}" for path, value in stated.items())
            raise UnshardError(f"the LoRA alpha is {both}. Give the right one with --lora-alpha.")
        fields = {name: value for _, found in reversed(records) for name, value in found.items()}
        fields["lora_alpha"] = alpha or next(iter(stated.values()), None)
        return cls(fields, {}, base_name, expert_order)

    @property
    def peft_version(self) -> tuple[int, ...]:
        """The release of PEFT that saved the adapter. Releases before 0.18 record none."""
        numbers = re.findall(r"\d{1,6}", str(self.fields.get("peft_version") or ""))
        return tuple(map(int, numbers[:3]))

    @property
    def changed_base(self) -> bool:
        """Whether the adapters' initialisation rewrote the weights under them, as PiSSA's does."""
        return str(self.fields.get("init_lora_weights")).lower().startswith(_REWRITES_BASE)

    def names(self, name: str) -> list[str]:
        """Return a field that lists modules, parameters or layers. One value is a list of one."""
        value = self.fields.get(name)
        if value is None or value == "":
            return []
        return list(map(str, value)) if isinstance(value, list) else [str(value)]

    def lists(self, name: str, module: str) -> bool:
        """Tell whether an entry of the list `name` is the end of a module's name."""
        return any(f".{module}".endswith(f".{entry}") for entry in self.names(name))

    def refuse_other_methods(self) -> None:
        """Refuse PEFT's methods other than LoRA, such as IA3."""
        if str(self.fields.get("peft_type") or "LORA").upper() not in _METHODS:
            raise _unsupported(f"peft_type {self.fields['peft_type']}")

    def refuse_variants(self, original_base: bool) -> None:
        """Refuse the variants of LoRA that are not a plain update of the weights.

        `original_base` says that the adapter will meet the base as it was before the run.
        """
        found = [
            name
            for name, value in self.fields.items()
            if value
            and (name in _UNSUPPORTED or name.endswith("_config"))
            and name.removesuffix("_config") not in _HARMLESS
        ]
        if original_base and self.changed_base:
            start = str(self.fields["init_lora_weights"]).lower()
            found.append(f"init_lora_weights={start}, which changed the base weights")
        if found:
            raise _unsupported(", ".join(found))
        if self.fields.get(ASKED_RSLORA) and not self._settles_rslora():
            raise UnshardError(
                "the run asked for rsLoRA, and its files do not show whether its Megatron layers "
                "used it. They did with mcore-bridge 1.8 or later, and with any PEFT before 0.19. "
                "An older mcore-bridge ignores the flag under PEFT 0.19 or later. Look up the "
                "run's versions, and put an adapter_config.json beside the shards that has "
                '"use_rslora", true or false, and no "peft_version".'
            )

    def _settles_rslora(self) -> bool:
        """Tell whether a file says what the layers did. ms-swift's own only repeats the flag."""
        stated = self.fields.get("use_rslora")
        return stated is False or (stated is True and self.peft_version < (0, 19))

    def for_module(self, name: str, patterns: str, module: str) -> Any:
        """Return the field `name`, or its override for this module in the field `patterns`."""
        try:
            for pattern, value in (self.fields.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
        except (AttributeError, re.error) as error:
            raise UnshardError(
                f"the adapter's {patterns} is invalid ({error}). Correct adapter_config.json."
            ) from None
        return self.fields.get(name)

    def alpha(self, module: str, factor: LazyTensor) -> float:
        """Return the alpha of a module's adapter, whose A is `factor`."""
        if self.alphas:
            alpha = self.alphas.get(factor.pieces[0].store)
        else:
            # PEFT matches the patterns against a parameter's name if it adapted the parameter.
            by_parameter = self.lists("target_parameters", f"{module}.weight")
            key = f"{module}.weight" if by_parameter else module
            alpha = self.for_module("lora_alpha", "alpha_pattern", key)
        if not (number := _as_alpha(alpha)):
            raise UnshardError(
                "the LoRA alpha is unknown: the checkpoint's files do not record it, or say 0. "
                "Give the run's value with --lora-alpha."
            )
        return number

    def scale(self, alpha: float, rank: int) -> float:
        """Return the number that the product of the factors is multiplied by."""
        return alpha / (float(rank**0.5) if self.fields.get("use_rslora") else rank)


def alpha_disagreement(records: Records, alpha: float | None) -> str | None:
    """Return a clause that says how the user's alpha contradicts the run's, if it does."""
    stated = _stated_alphas(records)
    if alpha is None or not stated or alpha in stated.values():
        return None
    path, value = next(iter(stated.items()))
    return f"--lora-alpha is {alpha:g}, but {path.name} says {value:g}"


def _stated_alphas(records: Records) -> dict[StoragePath, float]:
    alphas = {path: _as_alpha(fields.get("lora_alpha")) for path, fields in records}
    return {path: alpha for path, alpha in alphas.items() if alpha}


def _as_alpha(value: object) -> float | None:
    """Return a value as an alpha, if it is a positive number, with or without quotes."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return number if 0 < (number := float(value)) < 1e30 else None
    return None


def _unsupported(what: str) -> UnshardError:
    return UnshardError(
        f"the adapter uses {what}; unshard does not apply that. "
        "Merge it with PEFT's merge_and_unload."
    )
