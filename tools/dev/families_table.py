"""Writes docs/families.md from the registry and the tests' checkpoints.

PYTHONPATH=tests python tools/dev/families_table.py
"""

import functools
import re
from collections import defaultdict
from pathlib import Path

from support.corpus import CASES, folder_of, packed, read_json
from support.families import BY_LOGITS, TINY
from unshard.arch.language.variants import PRODUCERS, variants
from unshard.registry.lookup import all_specs, spec_for
from unshard.registry.plugins import BUILT_IN

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
_WRITERS = {
    "slime": "slime",
    "mcore-bridge": "swift",
    "ms-swift": "swift",
    "mbridge": "mbridge",
    "megatron-bridge": "bridge",
}
REMARKS = {
    "bailing_moe_v2": "own code",
    "deepseek": "own code",
    "deepseek_v4": (
        "ms-swift on megatron-core 0.21 does not save `hc_head_*`, so those come from `--base`, "
        "as they were before training"
    ),
    "deepseek_v32": "slime's indexer follows its source, and was not run",
    "ernie4_5_vl_moe": "not with `use_mg_vit`; the flat config follows Bridge's source",
    "glm5_next": (
        "Bridge's MTP layer has hyper-connections that HF's lacks, which are left out; for ms- "
        "swift, `hc_*_fn` and the pooling bias are rounded to the model's dtype, as its own "
        "export does"
    ),
    "granite": (
        "only with `residual_multiplier` 1; the embedding's and logits' factors were not run"
    ),
    "granitemoe": "as `granite`",
    "kimi_k3": "own code; `--base` supplies the towers",
    "mimo_v2": "own code; `--base` supplies the audio modules",
    "mistral4": "only for runs within `original_max_position_embeddings`",
    "nemotron_h_omni": "not ms-swift's form; no audio tower was run",
    "nemotron_omni": "own code; no audio tower was run",
    "nemotron_super_omni": "own code; no audio tower was run",
    "nemotron_vl": "own code; Bridge 0.8 has dropped the dense model",
    "qwen3_asr": "own code",
    "qwen4_exp": "`--base` supplies the n-gram table if ms-swift kept it on the host",
    "qwen4_moe": "as `qwen4_exp`",
    "step3p5": "own code; see [below](#the-gates-of-step)",
    "step3p7": "see [below](#the-gates-of-step); `--base` supplies the MTP layers",
    "glm4": "slime's and mbridge's norms follow slime's source, and were not run",
    "glm_moe_dsa": "slime's indexer follows its source, and was not run",
    "gpt_oss": "Megatron builds it only at ETP=1",
    "internvl": "any registered language model",
    "internvl_chat": "own code; any registered language model; not mbridge's tower",
    "kimi_k2": "own code",
    "kimi_k25": "own code",
    "kimi_vl": "own code",
    "mimo": "own code",
    "mistral3": "any registered language model",
    "nemotron_nas": "own code; no block may be `replace_with_linear`",
    "qwen2_5_omni": "the thinker; `--base` adds the voice",
    "qwen3_omni_moe": "the thinker; `--base` adds the voice",
}


def producer_of(case):
    """The one that its `written_by` names first."""
    text = read_json(folder_of(case) / "case.json")["written_by"].lower()
    found = re.search("|".join(_WRITERS), text)
    return _WRITERS[found[0]] if found else "megatron-lm"


@functools.cache
def evidence():
    """Family -> what confirms it. A multimodal case also confirms its language model."""
    found = defaultdict(set)
    megatron = [case for case in CASES if case.startswith("megatron-")]
    for case in (*megatron, *packed("run-*", "text-*", "vision-*", "peer-*")):
        spec = spec_for(read_json(folder_of(case) / "expected" / "config.json"))
        writer = "megatron-core" if case in megatron else producer_of(case)
        for name in (spec.name, spec.language.name):
            found[name].add(writer)
        if spec.mtp_layers(read_json(folder_of(case) / "expected" / "config.json")):
            found[spec.name].add("MTP")
    for config in (*TINY.values(), *(family.config for family in BY_LOGITS.values())):
        found[config["model_type"]].add("logits")
    return found


def _row(spec):
    proofs, forms = evidence()[spec.name], variants(spec)
    read = [name for name in PRODUCERS if any(name in form.producers for form in forms)]
    return (
        f"`{spec.name}`",
        f"`{spec.hf_class()}`",
        "any" if len(read) == len(PRODUCERS) and len(forms) == 1 else _forms(forms),
        ", ".join(sorted(proofs, key=lambda proof: (proof in ("logits", "MTP"), proof.lower()))),
        "yes" if spec.derivable else "no",
        REMARKS.get(spec.name, ""),
    )


def _forms(forms):
    return "; ".join(dict.fromkeys(", ".join(form.producers) for form in forms))


def table(multimodal):
    specs = (spec for spec, provider in all_specs() if provider == BUILT_IN)
    rows = [
        ("Name", "Class", "Producers read", "Proven against", "`--arch` alone", "Remarks"),
        ("---",) * 6,
        *sorted(_row(spec) for spec in specs if bool(spec.text) == multimodal),
    ]
    rows = [(*row[:4], row[5]) for row in rows] if multimodal else rows
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    def filled(found):
        return found[1] + table(found[2] == "multimodal") + found[3]

    return re.sub(r"(?s)(<!-- (text|multimodal) .*?-->\n).*?(<!-- end)", filled, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
