"""How megatron-core's tensor-parallel shards join."""

import re
from collections.abc import Iterator, Sequence

from unshard.converters.catalogue import Hints, Replica
from unshard.converters.tensors import LazyTensor, concat

ADAPTER = re.compile(
    r"(?P<module>.+)\.adapter\.(?:adapter_(?P<part>q|k|v|gate|up)\.)?"
    r"(?P<factor>linear_in\.weight|linear_out\.weight|weight_magnitude)",
    re.DOTALL,
)
_COLUMN_PARALLEL = (
    *("word_embeddings", "output_layer", "linear_qkv", "linear_fc1", "eh_proj"),
    *("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
)
_ROW_PARALLEL = "linear_proj", "linear_fc2"


def join_shards(
    name: str,
    shards: Sequence[LazyTensor],
    hints: Hints,
    embedding: LazyTensor | None,
    replicas: list[Replica],
) -> Iterator[tuple[str, LazyTensor]]:
    """The whole tensor. Shards that only repeat the first go to `replicas`."""
    adapter = ADAPTER.fullmatch(name)
    if len(shards) == 1:
        yield name, shards[0]
    elif adapter:
        inputs = adapter["factor"] == "linear_in.weight"
        gated = hints.is_gated(f"{adapter['module']}.weight") and not adapter["part"] and not inputs
        axis = int(inputs and adapter["module"].endswith(_ROW_PARALLEL))
        yield name, join_gated(shards) if gated else concat(shards, axis)
    elif hints.is_gated(name):
        yield name, join_gated(shards)
    elif name.startswith("output_layer.") and is_value_head(shards[0], embedding):
        yield name, replicated(name, shards, replicas, inferred=True)
    elif (axis_or_none := _axis(name, shards, hints)) is not None:
        yield name, concat(shards, axis_or_none)
    else:
        usual = "norm" in name or ".router." in name or name.endswith((".bias", "gate_weight"))
        yield name, replicated(name, shards, replicas, inferred=not usual)


def _axis(name: str, shards: Sequence[LazyTensor], hints: Hints) -> int | None:
    module, _, parameter = name.rpartition(".")
    if module.endswith(_COLUMN_PARALLEL) or parameter == "softmax_offset":
        return 0
    if module.endswith(_ROW_PARALLEL):
        return 1 if parameter == "weight" else None
    # The layer specs differ on latent attention's down projections, and plugins add modules.
    for axis, (local, whole) in enumerate(zip(shards[0].shape, hints.shape(name))):
        if local * len(shards) == whole:
            return axis
    return None


def is_value_head(shard: LazyTensor, embedding: LazyTensor | None) -> bool:
    """A language head is cut like the embedding; a value head is smaller, and on every rank."""
    return shard.shape[:1] < (embedding.shape[:1] if embedding else (2,))


def join_gated(shards: Sequence[LazyTensor]) -> LazyTensor:
    """Each rank holds its gate rows, then its up rows."""
    gates, ups = [], []
    for shard in shards:
        size = concat([shard]).shape[0]
        gates.append(shard.take(0, range(size // 2)))
        ups.append(shard.take(0, range(size // 2, size)))
    return concat(gates + ups)


def replicated(
    name: str, copies: Sequence[LazyTensor], replicas: list[Replica], inferred: bool = False
) -> LazyTensor:
    replicas += (Replica(name, copies[0], copy, inferred) for copy in copies[1:])
    return copies[0]
