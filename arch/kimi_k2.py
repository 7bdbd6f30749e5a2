"""Kimi-K2: DeepSeek-V3's classes under another `model_type`."""

from unshard.arch.deepseek_v3 import DEEPSEEK_V3

KIMI_K2 = DEEPSEEK_V3.derive("kimi_k2")
