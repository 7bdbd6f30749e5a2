"""Translate RoPE's fields: transformers 5 has `rope_parameters`, and 4 has several fields."""

from collections.abc import Mapping
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.names.transformers import OLD_ROPE_NAMES, ROPE_ALIASES

_SHARED = "rope_theta", "partial_rotary_factor"
_PLAIN = {"rope_type": "default"}


def scaling_of(rope: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return RoPE scaling with its kind under `rope_type`, however the config spells the kind."""
    rope = rope or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    rest = {name: value for name, value in rope.items() if name not in ("type", *_SHARED)}
    return rest | {"rope_type": ROPE_ALIASES.get(str(kind), kind)}


def old_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that transformers 4 needs to run the model that 5 would run."""
    new = config.get("rope_parameters") or {}
    if not any(isinstance(value, dict) for value in new.values()):
        stated = {name: new[name] for name in _SHARED if new.get(name) is not None}
    else:
        # Each type of layer has RoPE settings of its own.
        names = OLD_ROPE_NAMES.get(str(config.get("model_type")), {})
        by_type = {
            name: new[kind] for kind, name in names.items() if isinstance(new.get(kind), dict)
        }
        stated = {name: own["rope_theta"] for name, own in by_type.items() if "rope_theta" in own}
        new = by_type.get("rope_theta", {})
    scaling = scaling_of(new)
    # A tower's `axial` is only transformers 5's word for what its class always did.
    is_stated = scaling != _PLAIN or config.get("rope_scaling")
    if new and is_stated and scaling["rope_type"] != "axial":
        stated["rope_scaling"] = {name: value for name, value in new.items() if name not in _SHARED}
    for name, value in stated.items():
        old = config.get(name)
        differs = scaling_of(old) != scaling_of(value) if name == "rope_scaling" else old != value
        if old is not None and differs:
            raise UnshardError(
                f"the config's {name} is {old}, but its rope_parameters say {value}, so "
                "transformers 4 and 5 would run different models. Remove the wrong one."
            )
    return {name: value for name, value in stated.items() if config.get(name) is None}


def new_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `rope_parameters` for a config that has only the old fields, and one RoPE."""
    if not config.get("rope_theta") or config.get("rope_parameters"):
        return {}
    shared = {name: config[name] for name in _SHARED if config.get(name) is not None}
    return {"rope_parameters": scaling_of(config.get("rope_scaling")) | shared}
