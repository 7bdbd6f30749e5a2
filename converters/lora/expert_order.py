"""Work out how the factors on stacked experts are laid out. Their names do not show it.

Two things vary between trainers:

- B's columns take the experts in turns (PEFT), or are grouped by expert (older Unsloth).
- A multiplies each expert's input, or the product is transposed and A has the output's size.

PEFT before 0.19 puts A on a stack's middle axis. From 0.19.1 it puts A on the last axis, unless
transformers marks the stack as transposed. PEFT 0.19.0 reads that mark the other way round.
"""

from collections.abc import Mapping
from typing import Any

from unshard.converters.hf_model import HfModel
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.stacks import Stack, is_marked_transposed, is_turned_on_loading

TODAY = 0, 19, 1
"""The first release of PEFT that lays the factors out as the newest one does."""
_GROUPED = {"grouped_by_expert": True, "rank_major": False}


def transposed_by(version: tuple[int, ...], model: HfModel, stack: Stack) -> bool:
    """Tell whether a release of PEFT, under transformers 5, transposes the product on a stack."""
    marked = is_marked_transposed(model)
    a_on_last_axis = not marked if version >= TODAY else marked and version >= (0, 19)
    output_is_last = stack.transposed and not is_turned_on_loading(model, stack)
    return a_on_last_axis == output_is_last


def recorded_transposed(settings: LoraSettings, model: HfModel, stack: Stack) -> bool | None:
    """Tell whether the run transposed the product on a stack, if its config shows that."""
    version = settings.peft_version
    if not version and "peft_type" in settings.fields and stack.transposed:
        # Only PEFT 0.17 has `target_parameters` and records no version, and it needs
        # transformers 4, where only the experts that are stored as `[in, out]` are stacked.
        return None if is_turned_on_loading(model, stack) else False
    between_releases = "dev" in str(settings.fields.get("peft_version")) and version <= TODAY
    # The adapter does not record the release of transformers, which decides in these cases.
    by_transformers = is_turned_on_loading(model, stack) or (
        is_marked_transposed(model) and version >= (0, 19)
    )
    if not version or between_releases or by_transformers or _is_unsloths(settings):
        return None
    return transposed_by(version, model, stack)


def recorded_grouped(settings: LoraSettings, stack: Stack) -> bool | None:
    """Tell whether B's columns are grouped by expert. Older Unsloth does not record that."""
    parameter = stack.name.rpartition(".")[2]
    for record in settings.fields, _inside(settings.fields, "auto_mapping"):
        own = _inside(record, "unsloth_fused_expert_lora", "parameters", parameter)
        if layout := own.get("lora_B_layout") or record.get("lora_B_layout"):
            return _GROUPED.get(str(layout))
    return None if _is_unsloths(settings) else False


def _is_unsloths(settings: LoraSettings) -> bool:
    return bool(_inside(settings.fields, "auto_mapping").get("unsloth_fixed"))


def _inside(record: Mapping[str, Any], *path: str) -> Mapping[str, Any]:
    """Return the object at a path of keys, or an empty one."""
    for key in path:
        record = record[key] if isinstance(record.get(key), dict) else {}
    return record
