"""LoRA, whoever trained it: `find` the adapters, then have them `merged` or `exported`."""

from unshard.converters.lora.finding import find
from unshard.converters.lora.merge import Update, merged
from unshard.converters.lora.peft_export import exported
from unshard.converters.lora.settings import LoraSettings

__all__ = ["LoraSettings", "Update", "exported", "find", "merged"]
