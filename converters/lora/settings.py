"""How a run scaled its adapters. No shard file records it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.names.adapters import ASKED_RSLORA
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import LazyTensor, Store

_UNSUPPORTED = (
    *("layer_replication", "trainable_token_indices", "lora_bias"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora"),
)
# These only steer initialisation or training. Any other `*_config` is a variant of LoRA.
_HARMLESS = "eva", "megatron", "loftq", "corda", "astra", "lora_ga", "runtime", "velora"
_REWRITES_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"


@dataclass(frozen=True)
class LoraSettings:
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Under the names of PEFT's `adapter_config.json`."""
    alphas: Mapping[Store, float] = field(default_factory=dict)
    """A live model knows each adapter's alpha."""
    base_name: str | None = None
    """What an exported adapter says that it adapts."""

    @classmethod
    def of(
        cls,
        records: Sequence[tuple[StoragePath, Mapping[str, Any]]],
        alpha: float | None,
        base_name: str | None,
    ) -> "LoraSettings":
        if alpha is not None and not _usable(alpha):
            raise UnshardError(f"--lora-alpha is {alpha}. Give the run's alpha, which is above 0.")
        stated = _stated_alphas(records)
        if alpha is None and len(set(stated.values())) > 1:
            both = " and ".join(f"{value} in {path}" for path, value in stated.items())
            raise UnshardError(f"the LoRA alpha is {both}. Give the right one with --lora-alpha.")
        fields = {name: value for _, found in reversed(records) for name, value in found.items()}
        return cls(
            fields | {"lora_alpha": alpha or next(iter(stated.values()), None)}, {}, base_name
        )

    def refuse_other_methods(self) -> None:
        if str(self.fields.get("peft_type") or "LORA").upper() != "LORA":
            raise _unsupported(f"peft_type {self.fields['peft_type']}")

    def refuse_variants(self, original_base: bool) -> None:
        """`original_base`: the adapter will meet the base as it was before the run."""
        found = [
            name
            for name, value in self.fields.items()
            if value
            and (name in _UNSUPPORTED or name.endswith("_config"))
            and name.removesuffix("_config") not in _HARMLESS
        ]
        start = str(self.fields.get("init_lora_weights")).lower()
        if original_base and start.startswith(_REWRITES_BASE):
            found.append(f"init_lora_weights={start}, which changed the base weights")
        if found:
            raise _unsupported(", ".join(found))
        if self.fields.get(ASKED_RSLORA) and not self._settles_rslora():
            raise UnshardError(
                "the run asked for rsLoRA, but ms-swift's Megatron layers ignore that under PEFT "
                "0.19 and later. Say which it trained with: put an adapter_config.json beside the "
                'shards that has "use_rslora", true or false, and no "peft_version".'
            )

    def _settles_rslora(self) -> bool:
        """The file that ms-swift writes only repeats the flag."""
        stated = self.fields.get("use_rslora")
        version = re.findall(r"\d+", str(self.fields.get("peft_version", 0)))
        return stated is False or (stated is True and list(map(int, version)) < [0, 19])

    def alpha(self, module: str, factor: LazyTensor) -> float:
        alpha = self.fields.get("lora_alpha")
        if self.alphas:
            alpha = self.alphas.get(factor.pieces[0].store)
        patterns = self.fields.get("alpha_pattern") or {}
        try:
            for pattern, value in patterns.items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    alpha = value
                    break
        except (AttributeError, re.error) as error:
            raise UnshardError(f"the adapter's alpha_pattern is invalid ({error}).") from None
        if not isinstance(alpha, int | float) or not _usable(alpha):
            raise UnshardError(
                "the LoRA alpha is unknown: the checkpoint's files do not record it, or say 0. "
                "Give the run's value with --lora-alpha."
            )
        return alpha

    def scale(self, alpha: float, rank: int) -> float:
        return alpha / (float(rank**0.5) if self.fields.get("use_rslora") else rank)


def alpha_disagreement(
    records: Sequence[tuple[StoragePath, Mapping[str, Any]]], alpha: float | None
) -> str | None:
    stated = _stated_alphas(records)
    if alpha is None or not stated or alpha in stated.values():
        return None
    path, value = next(iter(stated.items()))
    return f"--lora-alpha is {alpha:g}, but {path.name} says {value:g}"


def _stated_alphas(
    records: Sequence[tuple[StoragePath, Mapping[str, Any]]],
) -> dict[StoragePath, float]:
    alphas = {path: fields.get("lora_alpha") for path, fields in records}
    return {p: a for p, a in alphas.items() if isinstance(a, int | float) and _usable(a)}


def _unsupported(what: str) -> UnshardError:
    return UnshardError(
        f"the adapter uses {what}; unshard does not apply that. "
        "Merge it with PEFT's merge_and_unload."
    )


def _usable(alpha: float) -> bool:
    return not isinstance(alpha, bool) and 0 < alpha < 1e30
