"""What transformers' classes call their tensors in memory, and what the Hub calls them.

`transformers.json` is derived from transformers itself by `tools/dev/derive_transformers.py`.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from unshard.arch.names.rewrites import Rewrite, Rewrites

SUB_CONFIGS = "thinker_config", "text_config", "llm_config", "language_config"
"""Where the config of a multimodal model keeps that of its language model."""
TOWER_CONFIGS = "vision_config", "audio_config"
DEPTHS = "num_layers", "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "depth"
"""Fields that count a model's layers; the first that a config has is meant."""
MTP_COUNTS = (
    *("num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_num_layers"),
    *("num_mtp_modules", "num_mtp_layers"),
)
MTP_NAME = re.compile(r"(?<![^._])(mtp|nextn)(?![^._])|eh_proj")
"""The names that show an MTP layer in a model with no spec."""
EXPERT_COUNTS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_routed_experts",
)
ROUTER_BIASES = "e_score_correction_bias", "expert_bias"
"""These tensors show the number of experts where the config has no field for it."""
ATTENTION_SCALES = "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"
"""The scales of a quantised attention or cache, which lie beside no quantised weight."""
TOKEN_TABLES = (".tid2eid",)
"""Matrices of integers that are no quantised codes: a hash router's experts for each token."""
STATISTICS = (
    *("running_mean", "running_var", "num_batches_tracked", "tokens_per_expert"),
    *ROUTER_BIASES,
)
"""Buffers that each rank updates for itself."""
EMBEDDINGS = (
    *("embed_tokens", "wte", "word_embeddings", "embed_in", "embeddings", "tok_embeddings"),
)
HEADS = "lm_head", "embed_out"
"""The usual embeddings and heads, for a class that transformers does not have."""
USUAL_HEAD = f"{HEADS[0]}.weight"
SCORE, OLDER_SCORE = "score", "classifier"
"""A classifier's head. The second is of older classes, whose body is not one of `_BODIES`."""
POOLER = "pooler"
"""The layer that an encoder's body has alone or in a sequence classifier, and not otherwise."""
_BODIES = "model.", "language_model."
LAYERS, EXPERTS = "layers", "experts"
EXPERT_LINEAR = re.compile(rf"\.{EXPERTS}\.\d+\.(\w+)$")
CONTAINERS = "model", "language_model", "vision_model", "transformer"
"""transformers adds, drops and moves these steps between a name on disk and in memory."""
MISNAMED = {"nemotron_h": {"backbone.embedding.weight": "backbone.embeddings.weight"}}
"""Names that some releases of transformers 5 saved wrongly, with the Hub's, by `model_type`."""

ROPE_ALIASES = {"mrope": "default", "deepseek_yarn": "yarn"}
_GEMMA3 = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_MODERNBERT = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
OLD_ROPE_NAMES: dict[str, dict[str, str]] = {
    "gemma3_text": _GEMMA3,
    "gemma3n_text": _GEMMA3,
    "olmo3": {"full_attention": "rope_theta"},
    "modernbert": _MODERNBERT,
    "modernbert-decoder": _MODERNBERT,
}
"""Where transformers 4 reads the RoPE base of each type of layer, by `model_type`."""


class Facts(NamedTuple):
    """The embedding and head of a class that generates text, under their names in memory."""

    embedding: str | None
    head: str | None
    tied: bool
    copies: Mapping[str, str]
    """Other tensors that a tied model does not save, each with the one that it shares."""


def token_head(stored: str, body: Collection[str]) -> str:
    """Return the module that a token classifier has as its head. `stored` is the checkpoint's."""
    if stored in (SCORE, OLDER_SCORE):
        return stored
    return OLDER_SCORE if body and not any(name.startswith(_BODIES) for name in body) else SCORE


def unbuilt_layers(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the prefixes of the MTP layers that a folder may hold and no class builds."""
    first, count = config.get("num_hidden_layers") or 0, config.get(MTP_COUNTS[0]) or 0
    return tuple(f"model.{LAYERS}.{first + layer}." for layer in range(count))


@cache
def _data() -> dict[str, Any]:
    text = files(__package__).joinpath("transformers.json").read_text(encoding="utf-8")
    return dict(json.loads(text))


def version() -> str:
    """Return the release of transformers that the names were derived from."""
    return str(_data()["version"])


def has_class(name: str) -> bool:
    """Return whether transformers has a model class of this name."""
    return name in _data()["classes"] or name in _data()["other_classes"]


def generating_class(name: str, model_type: object) -> str | None:
    """Return the class itself if it generates, or the class that shares a classifier's body."""
    classes = _data()["classes"]
    if name in classes:
        return name
    if name and not name.endswith("Classification"):
        return None
    return next((own for own, entry in classes.items() if entry["model_type"] == model_type), None)


def _entry(name: str, model_type: object) -> Any:
    return _data()["classes"].get(generating_class(name, model_type))


def facts(name: str, model_type: object) -> Facts | None:
    """Return what is known about a generating class, or about the body of a classifier."""
    entry = _entry(name, model_type)
    return entry and Facts(
        entry["embedding"], entry["head"], entry["tied"], entry.get("copies", {})
    )


def rewrites(name: str, config: Mapping[str, Any]) -> Rewrites | None:
    """Return a class's rewrites, or `None` if the class is unknown or needs an unsupported step."""
    tables, model_type = _data()["rewrites"], config.get("model_type")
    if entry := _entry(name, model_type):
        if entry["uses"] is None:
            return None
        uses = [(within, _key(key, path, config)) for within, key, path in entry["uses"]]
    elif has_class(name) and not any(_is_model(value) for value in config.values()):
        uses = [([""], name if name in tables else str(model_type))]
    else:
        return None
    return from_tables(tables, uses)


def from_tables(
    tables: Mapping[str, Any], uses: Sequence[tuple[list[str], str]]
) -> Rewrites | None:
    """Join the rewrites of a model's parts. `uses` has each part's prefixes and table's key."""
    found = [(within, tables[key]) for within, key in uses if key in tables]
    if any(table is None for _, table in found):
        return None

    def joined(kind: str, tables: Any) -> list[Rewrite]:
        return [Rewrite(*row)._replace(within=at) for at, table in tables for row in table[kind]]

    saving = found[::-1]
    return Rewrites(joined("reshapes", saving), joined("renames", saving), joined("loads", found))


def _key(key: str, path: list[str] | None, config: Mapping[str, Any]) -> str:
    """Return the key of a part's table. The part's own config may name another model type."""
    for step in path or ():
        config = config[step] if isinstance(config.get(step), dict) else {}
    return (
        key if not path or not isinstance(config.get("model_type"), str) else config["model_type"]
    )


def _is_model(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value
