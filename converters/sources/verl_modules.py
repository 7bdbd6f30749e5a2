"""verl's own, older modules: HF's names, with Q/K/V and gate/up fused on each rank."""

from collections.abc import Iterator, Sequence

from unshard.arch import UnshardError
from unshard.converters.catalogue import Hints, Replica
from unshard.converters.sources.tp import is_value_head, join_gated, replicated
from unshard.converters.tensors import LazyTensor, concat


def join_shards(
    name: str,
    shards: Sequence[LazyTensor],
    hints: Hints,
    embedding: LazyTensor | None,
    replicas: list[Replica],
) -> Iterator[tuple[str, LazyTensor]]:
    """The HF tensors in one parameter's shards."""
    module, _, parameter = name.rpartition(".")
    if module.endswith(".qkv_proj"):
        yield from _qkv(name, shards, hints, replicas)
    elif module.endswith(".gate_up_proj"):
        both = join_gated(shards)
        half = both.shape[0] // 2
        yield name.replace("gate_up_proj", "gate_proj"), both.take(0, range(half))
        yield name.replace("gate_up_proj", "up_proj"), both.take(0, range(half, both.shape[0]))
    elif module.endswith(("o_proj", "down_proj")) and parameter == "weight":
        yield name, concat(shards, 1)
    elif module == "lm_head" and is_value_head(shards[0], embedding):
        yield name, replicated(name, shards, replicas, inferred=True)
    elif module in ("model.embed_tokens", "lm_head"):
        yield name, concat(shards)
    else:
        yield name, replicated(name, shards, replicas)


def _qkv(
    name: str, shards: Sequence[LazyTensor], hints: Hints, replicas: list[Replica]
) -> Iterator[tuple[str, LazyTensor]]:
    """A rank holds all its Q, then its K, then its V. With too few KV heads, ranks repeat them."""
    tp, d = len(shards), hints.scope.size("head_dim")
    heads, groups = hints.scope.size("num_attention_heads"), hints.scope.size("num_key_value_heads")
    q, kv, repeats = heads * d // tp, max(groups // tp, 1) * d, max(tp // groups, 1)
    if any(shard.shape[:1] != (q + 2 * kv,) for shard in shards):
        raise UnshardError(
            f"a rank's shard is {list(shards[0].shape)}, but {heads} heads and {groups} KV heads "
            f"of size {d} over {tp} ranks make {q + 2 * kv} rows. Check the config, and that no "
            "rank folder is missing."
        )
    yield name.replace("qkv_proj", "q_proj"), concat([shard.take(0, range(q)) for shard in shards])
    for module, start in ("k_proj", q), ("v_proj", q + kv):
        whole = name.replace("qkv_proj", module)
        parts = [shard.take(0, range(start, start + kv)) for shard in shards]
        runs = (parts[first : first + repeats] for first in range(0, tp, repeats))
        yield whole, concat([replicated(whole, run, replicas, inferred=True) for run in runs])
