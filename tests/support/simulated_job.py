"""What the ranks of a large job would say of their models, for the real planner and schedule."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from unshard.converters.findings import Findings
from unshard.converters.live.local import Entry, describe
from unshard.converters.live.megatron_ranks import survey
from unshard.converters.live.plan import make_plan
from unshard.converters.live.schedule import EVERYONE
from unshard.converters.request import Request
from unshard.converters.tensors.computed import Computed
from unshard.converters.tensors.lazy import row_major
from unshard.registry import get_spec

QWEN3_235B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": False,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Layout:
    """Ranks in Megatron's default order, with ETP=1 and TransformerEngine's modules."""

    world: int
    tp: int
    pp: int
    ep: int

    def __str__(self):
        return f"TP{self.tp} PP{self.pp} EP{self.ep}"

    def ranks(self, config):
        """Each rank's place and description."""
        sizes = {"tp": self.tp, "pp": self.pp, "ep": self.ep, "etp": 1}

        @cache
        def of_stage(stage):
            entries = [
                Entry(name, number, shape, row_major(shape), _dtype(name))
                for number, (name, shape) in enumerate(self._shapes(config, stage))
            ]
            return describe(entries, sizes=sizes, stages=1, packages=["megatron.core"])

        each = self.world // self.pp
        places = ((r % self.tp, r // each, r % self.ep, 0) for r in range(self.world))
        return [(place, of_stage(place[1])) for place in places]

    def plan(self, config, **options):
        """The first rank's plan. `options` are fields of `Request`."""
        request = Request(spec=get_spec(config["model_type"]), config=config, **options)
        return make_plan(survey(self.ranks(config), {}), request, Findings(), rank=0)

    def _shapes(self, config, stage):
        hidden, depth = config["hidden_size"], config["num_hidden_layers"]
        vocabulary = config["vocab_size"] // self.tp, hidden
        if stage == 0:
            yield "embedding.word_embeddings.weight", vocabulary
        layers = range(stage * depth // self.pp, (stage + 1) * depth // self.pp)
        for own, layer in enumerate(layers):
            shapes = self._attention(config) | self._mlp(config, layer)
            yield from ((f"decoder.layers.{own}.{name}", shape) for name, shape in shapes.items())
        if stage == self.pp - 1:
            yield "decoder.final_layernorm.weight", (hidden,)
            yield "output_layer.weight", vocabulary

    def _attention(self, config):
        hidden, heads = config["hidden_size"], config["num_attention_heads"] // self.tp
        if "kv_lora_rank" not in config:
            width, shared = config["head_dim"], config["num_key_value_heads"] // self.tp
            return {
                "self_attention.linear_qkv.layer_norm_weight": (hidden,),
                "self_attention.linear_qkv.weight": ((heads + 2 * shared) * width, hidden),
                "self_attention.q_layernorm.weight": (width,),
                "self_attention.k_layernorm.weight": (width,),
                "self_attention.linear_proj.weight": (hidden, heads * width),
            }
        q, kv = config["q_lora_rank"], config["kv_lora_rank"]
        plain, rotary, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
        return {
            "input_layernorm.weight": (hidden,),
            "self_attention.linear_q_down_proj.weight": (q, hidden),
            "self_attention.linear_q_up_proj.layer_norm_weight": (q,),
            "self_attention.linear_q_up_proj.weight": (heads * (plain + rotary), q),
            "self_attention.linear_kv_down_proj.weight": (kv + rotary, hidden),
            "self_attention.linear_kv_up_proj.layer_norm_weight": (kv,),
            "self_attention.linear_kv_up_proj.weight": (heads * (plain + value), kv),
            "self_attention.linear_proj.weight": (hidden, heads * value),
        }

    def _mlp(self, config, layer):
        hidden, inner = config["hidden_size"], config["moe_intermediate_size"]

        def pair(module, width, number=""):
            return {
                f"{module}.linear_fc1.weight{number}": (2 * width, hidden),
                f"{module}.linear_fc2.weight{number}": (hidden, width),
            }

        if layer < config.get("first_k_dense_replace", 0):
            norm = {"mlp.linear_fc1.layer_norm_weight": (hidden,)}
            return norm | pair("mlp", config["intermediate_size"] // self.tp)
        experts = config.get("n_routed_experts") or config["num_experts"]
        shapes = {"pre_mlp_layernorm.weight": (hidden,), "mlp.router.weight": (experts, hidden)}
        for number in range(experts // self.ep):
            shapes |= pair("mlp.experts", inner, number)
        if shared := config.get("n_shared_experts"):
            shapes["mlp.router.expert_bias"] = (experts,)
            shapes |= pair("mlp.shared_experts", shared * inner // self.tp)
        return shapes


def _dtype(name):
    return "float32" if name.endswith("expert_bias") else "bfloat16"


def sent_by_rank(bucket):
    """A broadcast counts once: rings and trees pass it on, and its sender does not."""
    sent = Counter()
    for message in bucket.messages.values():
        sent[message.sender] += message.nbytes
    return sent


def pairs(buckets):
    """The ranks that a schedule connects point to point."""
    ways = {(m.sender, m.receiver) for bucket in buckets for m in bucket.messages.values()}
    return {way for way in ways if way[1] != EVERYONE}


def critical_share(buckets):
    """The share of all computed blocks that must be computed one after another.

    The ranks meet at every bucket, so a window takes as long as its busiest rank needs. `buckets`
    are those of a rank that receives everything, and that therefore sees every message.
    """
    windows = []
    for bucket in buckets:
        if bucket.begins_window:
            windows.append(Counter())
        moves = [(m.sender, move.piece) for m in bucket.messages.values() for move, _ in m.moves]
        windows[-1].update(who for who, piece in moves if isinstance(piece.store, Computed))
        # What needs no message is computed by every rank, so nothing overlaps with it.
        own = sum(isinstance(move.piece.store, Computed) for move in bucket.own)
        windows[-1]["all"] += own + sum(len(item.joint) for item in bucket.items)
    blocks = sum(window.total() for window in windows)
    serial = sum(window.pop("all") + max(window.values(), default=0) for window in windows)
    return serial / blocks if blocks else 0.0
