"""Writes the manual's table of families from the registry and the corpus."""

import json
import re
from collections import Counter
from pathlib import Path

from unshard.registry.plugins import BUILT_IN, registry

ROOT = Path(__file__).parent.parent.parent
PAGE = ROOT / "docs" / "formats.md"
_MTP = "transformers builds no MTP layers, so those are checked by name and by round trip."
REMARKS = {
    "llama": "`attention_bias` and `mlp_bias` are tested together, as Megatron has one switch.",
    "deepseek_v3": _MTP,
    "kimi_k2": "Tested as transformers' DeepSeek-V3, not with its own remote code.",
    "glm4_moe": f"transformers has no classifier classes for it; the tests make them. {_MTP}",
    "gpt_oss": "Unquantised weights only. Megatron builds it only at ETP=1.",
}


def table():
    configs = (ROOT / "tests" / "corpus").glob("*/expected/config.json")
    cases = Counter(json.loads(path.read_text())["model_type"] for path in configs)
    rows = [
        ("Name", "Class", "Corpus cases", "Config from `--arch` alone", "Remarks"),
        ("---",) * 5,
    ]
    for spec, provider in registry().specs:
        if provider == BUILT_IN:
            names = f"`{spec.name}`", f"`{spec.hf_class()}`"
            derivable = "yes" if spec.derivable else "no"
            rows.append((*names, str(cases[spec.name]), derivable, REMARKS.get(spec.name, "")))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    return re.sub(r"(?s)(<!-- families.*?-->\n).*(<!-- end)", rf"\1{table()}\2", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
