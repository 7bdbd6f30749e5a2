"""LoRA, from any trainer: `find` the adapters, and then have them `merged` or `exported`."""

from unshard.converters.lora.finding import find
from unshard.converters.lora.frozen import check_base
from unshard.converters.lora.merge import Update, merged
from unshard.converters.lora.peft_export import exported
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.tokens import merge_tokens

__all__ = [
    "LoraSettings",
    "Update",
    "check_base",
    "exported",
    "find",
    "merge_tokens",
    "merged",
]
