"""A run's own settings beside an HF config: checking one against the other, or deriving it."""

from collections.abc import Iterator, Mapping
from math import isclose
from typing import Any, NamedTuple

from unshard.arch import Scope, Spec, UnshardError
from unshard.converters.catalogue import Catalogue
from unshard.converters.plan.config import Config, scaling_of
from unshard.converters.problems import Problems
from unshard.converters.sources.names import EMBEDDING
from unshard.converters.sources.settings import SWITCHES_OFF

_MOST_PADDING = 8192  # Megatron pads to a multiple of 128 x TP.
_ACTIVATIONS = "silu", "gelu", "relu"
_LAYOUT = (
    *("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *("num_moe_experts", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
)
_ROUTING = (
    *("moe_router_pre_softmax", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk"),
)


class Disagreement(NamedTuple):
    setting: str
    text: str

    @property
    def structural(self) -> bool:
        """It changes which rows go where, not only what the model computes."""
        return self.setting in _LAYOUT

    @property
    def customary(self) -> bool:
        """Trainers commonly route a little unlike the config, and still export with that config."""
        return self.setting in _ROUTING


def disagreements(spec: Spec, config: Config, run: Mapping[str, Any]) -> Iterator[Disagreement]:
    scope = spec.scope(config)
    for field, setting in spec.settings.items():
        if run.get(setting) is not None and not _agree(setting, run[setting], scope[field]):
            values = f"{field} is {scope[field]!r}, but the run's {setting} is {run[setting]!r}"
            yield Disagreement(setting, f"the config's {values}")
    for setting, expr in spec.expects.items():
        if run.get(setting) is not None and not _agree(setting, run[setting], scope.value(expr)):
            values = f"is {run[setting]!r}, but this {spec.name} model has {scope.value(expr)!r}"
            yield Disagreement(setting, f"the run's {setting} {values}")
    trained, kept = run.get("vocab_size"), config.get("vocab_size")
    if type(trained) is int and type(kept) is int and trained > kept:
        text = f"the config's vocab_size is {kept}, but the run's is {trained}"
        yield Disagreement("vocab_size", text)


def cut_tokens(catalogue: Catalogue, config: Config) -> str | None:
    """Says so if trimming the vocabulary would remove more than padding."""
    embedding, kept = catalogue.tensors.get(EMBEDDING), config.get("vocab_size")
    rows = embedding.shape[0] if embedding and embedding.shape else 0
    if type(kept) is int and rows - kept >= _MOST_PADDING:
        return f"the config's vocab_size is {kept}, but the embedding has {rows} rows"
    return None


def _agree(setting: str, run: Any, config: Any) -> bool:
    if setting == "rope_scaling":
        stated = scaling_of(config)
        shared = (name for name in run if stated.get(name) is not None)
        return all(_agree(name, run[name], stated[name]) for name in shared)
    if setting == "window_size" and type(run) is type(config) is int:
        # Bridges differ on whether the window counts the current token.
        return abs(run - config) <= 1
    if isinstance(run, int | float) and isinstance(config, int | float):
        return run == config or (float in (type(run), type(config)) and _close(run, config))
    return bool(run == ("silu" if config == "swish" else config)) or not (run or config)


def _close(a: float, b: float) -> bool:
    return max(abs(a), abs(b)) < 1e300 and isclose(a, b, rel_tol=1e-6)


def derive_config(spec: Spec, run: Mapping[str, Any]) -> Config:
    """The config of a run that saved none. Nothing that affects the logits is guessed."""
    way_out = "Pass the model's config with --hf-config."
    if not run:
        raise UnshardError(f"the checkpoint has no config.json, nor its run's arguments. {way_out}")
    if not spec.derivable:
        raise UnshardError(
            f"a {spec.name} config does not follow from a run's arguments. {way_out}"
        )
    scope, problems = Scope({**SWITCHES_OFF, **run}, {}, "the run's arguments"), Problems()
    config: Config = {"model_type": spec.hf_model_type, "bos_token_id": None, "eos_token_id": None}
    for field, setting in spec.settings.items():
        if run.get(setting) is None:
            problems.append(f"the run does not record {setting}, so {field} is unknown. {way_out}")
        config[field] = run.get(setting)
    for field, expr in spec.from_run.items():
        try:
            config[field] = scope.value(expr)
        except UnshardError as error:
            problems.append(f"{field} is unknown: {error} {way_out}")
    scaling = scaling_of(config.get("rope_scaling"))
    if scaling["rope_type"] == "yarn" and "original_max_position_embeddings" not in scaling:
        problems.append(f"the run does not record original_max_position_embeddings. {way_out}")
    if config.get("hidden_act") not in (None, *_ACTIVATIONS):
        problems.append(f"the run's activation, {config['hidden_act']}, is not one that HF has.")
    problems.refuse()
    if scaling["rope_type"] == "default":
        config.pop("rope_scaling", None)
    if type(config.get("rope_theta")) is int and config["rope_theta"] < 1 << 64:
        config["rope_theta"] = float(config["rope_theta"])
    # Where the run has no vocab_size, the planner takes the embedding's.
    config["vocab_size"] = run.get("vocab_size") or run.get("padded_vocab_size") or 1
    for found in disagreements(spec, config, {**SWITCHES_OFF, **run}):
        problems.append(f"{found.text}, and its config cannot say otherwise. Check --arch.")
    problems.refuse()
    return config
