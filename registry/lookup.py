"""Finding the spec for a name or for a config."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from unshard.arch import Spec, UnknownArchitectureError, UnshardError
from unshard.arch.families import built_in
from unshard.arch.language.spec import CLASS_ENDINGS
from unshard.arch.language.variants import with_language
from unshard.converters.configs.hf_config import class_of
from unshard.converters.findings import about
from unshard.registry.plugins import BUILT_IN, Provided, registry


def get_spec(arch: str | Spec) -> Spec:
    """Return the spec of an architecture, or raise `UnknownArchitectureError`.

    Args:
        arch: A name from `unshard archs`, a `model_type` or a Hugging Face class name, in any
            letter case. A `Spec` is returned as it is.

    Example:
        phi3 = get_spec("mistral").derive("phi3", classes="Phi3")
    """
    spec = arch if isinstance(arch, Spec) else find_spec(arch)
    if spec is None:
        known = {
            _key(name): found.spec.name for found in all_specs() for name in names_of(found.spec)
        }
        near = dict.fromkeys(
            known[key] for key in get_close_matches(_key(str(arch))[:100], known, 6)
        )
        raise UnknownArchitectureError(
            f"no architecture is called {arch!r}. "
            + (f"Did you mean {' or '.join(list(near)[:3])}? " if near else "")
            + "`unshard archs` lists them all, and a plugin or a --spec file adds another."
        )
    return spec


def all_specs() -> list[Provided]:
    """Return the built-in specs, and then the plugins'."""
    return [*(Provided(spec, BUILT_IN) for spec in built_in()), *registry().specs]


def find_spec(name: object) -> Spec | None:
    """Return the spec that answers to a name, if there is one."""
    claims = claims_on(name) if isinstance(name, str) else []
    if len(claims) > 1:
        who = " and ".join(f"{claim.provider} ({claim.spec.name})" for claim in claims)
        raise UnshardError(
            f"{who} both claim the architecture name {name!r}. Uninstall one, or set "
            "overrides=True on the one spec that should win."
        )
    return claims[0].spec if claims else None


def claims_on(name: str) -> list[Provided]:
    """Return the specs that answer to a name. There are several only if plugins conflict.

    A plugin outranks a built-in family, which a later release may have added.
    """
    key = _key(name)
    if claims := [found for found in registry().specs if key in map(_key, names_of(found.spec))]:
        return [claim for claim in claims if claim.spec.overrides] or claims
    own = next((spec for spec in built_in(key) if key in map(_key, names_of(spec))), None)
    return [Provided(own, BUILT_IN)] if own else []


def names_of(spec: Spec) -> list[str]:
    """Return every name that a spec answers to."""
    if spec.shares_classes:
        return [spec.name]
    classes = *map(spec.hf_class, CLASS_ENDINGS), f"{spec.classes}Model"
    return list(dict.fromkeys((spec.name, spec.hf_model_type, *classes)))


def find_spec_for(config: Mapping[str, Any]) -> Spec | None:
    """Return a config's spec, if both its family and its language model's are registered."""
    spec = _named_by(config)
    inner = spec and _language_type(spec, config)
    return spec_for(config, spec) if spec and (not inner or find_spec(inner)) else None


def spec_for(config: Mapping[str, Any], arch: str | Spec | None = None) -> Spec:
    """Return the spec of `arch` or else of the config, with the config's language model in it."""
    name = arch or _named_by(config) or config.get("model_type") or class_of(config)
    if not name:
        raise UnshardError("the config names no model_type or architectures. Give --arch.")
    spec = get_spec(name if isinstance(name, Spec) else str(name))
    if inner := _language_type(spec, config):
        with about(f"the language model of this {spec.name}"):
            return with_language(spec, get_spec(inner).language)
    return spec


def _named_by(config: Mapping[str, Any]) -> Spec | None:
    return find_spec(config.get("model_type")) or find_spec(class_of(config))


def _language_type(spec: Spec, config: Mapping[str, Any]) -> str | None:
    """Return the `model_type` of the language model, if it is not the spec's usual one."""
    if not (spec.text and spec.text.varies) or (inner := spec.text.config_in(config)) is config:
        return None
    stated = inner.get("model_type")
    return str(stated) if stated and stated != spec.language.hf_model_type else None


def _key(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()
