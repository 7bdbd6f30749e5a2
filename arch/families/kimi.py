"""Kimi-K2: DeepSeek-V3's classes under another `model_type`."""

from unshard.arch.families.deepseek import DEEPSEEK_V3

KIMI_K2 = DEEPSEEK_V3.derive("kimi_k2")

FAMILIES = (KIMI_K2,)
