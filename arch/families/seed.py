"""ByteDance's Seed-OSS: Llama, with the output projection's bias set apart."""

from unshard.arch.families.llama import LLAMA

SEED_OSS = LLAMA.derive(
    "seed_oss",
    classes="SeedOss",
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
        "attention_out_bias": False,
    },
    values={"o_bias": "attention_out_bias"},
    from_run={"attention_bias": "add_qkv_bias", "attention_out_bias": "add_bias_linear"},
)

FAMILIES = (SEED_OSS,)
