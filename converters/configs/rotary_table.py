"""Compare a config's RoPE scaling with the table of frequencies that a Megatron model holds.

`GPTModel` takes its scaling as keywords and keeps no record of most, so only the table shows it.
"""

from collections.abc import Mapping, Sequence
from math import isclose, pi
from typing import Any

from unshard.arch.megatron.settings import BY_WAVELENGTH, by_wavelength
from unshard.converters.configs.rope import scaling_of

FREQUENCIES = "rotary_frequencies"
"""The setting that holds the table: the angle by which each pair turns from token to token."""
Scaling = Mapping[str, Any]


def contradiction(run: Mapping[str, Any], stated: Scaling | None) -> str | None:
    """Describe the run's table if it contradicts the stated scaling. Weak evidence gives `None`."""
    table, base, scaling = run.get(FREQUENCIES), run.get("rotary_base"), scaling_of(stated)
    if not (isinstance(table, list) and table and all(map(_is_positive, [base, *table]))):
        return None
    plain = [run["rotary_base"] ** (-pair / len(table)) for pair in range(len(table))]
    wanted = _scaled(plain, scaling)
    if _agree(table, wanted):
        return None
    if _agree(table, plain):
        # Any other scaling only extends the context, which a job on short texts may leave out.
        return "not scaled" if wanted and scaling["rope_type"] == BY_WAVELENGTH else None
    factor = plain[-1] / table[-1]
    for own in {"rope_type": "linear", "factor": factor}, by_wavelength(factor, 1, 4, 8192):
        if _agree(table, _scaled(plain, own)):
            return f"scaled as {own['rope_type']} with a factor of {factor:.3g}"
    return "scaled otherwise" if wanted else None


def _scaled(plain: Sequence[float], scaling: Scaling) -> Sequence[float] | None:
    """Return the frequencies under a scaling, if it is one that `GPTModel`'s keywords can give."""
    kind, factor = scaling["rope_type"], scaling.get("factor", 0)
    if kind == "default":
        return plain
    if kind == "linear" and _is_positive(factor):
        return [frequency / factor for frequency in plain]
    names = "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    low, high, length = (scaling.get(name, 0) for name in names)
    usable = all(map(_is_positive, (factor, low, high, length))) and low < high
    if kind != BY_WAVELENGTH or not usable:
        return None
    scaled = []
    for frequency in plain:
        # A pair that turns often within the original context keeps its frequency.
        turns = length * frequency / (2 * pi)
        kept = min(max((turns - low) / (high - low), 0), 1)
        scaled.append(frequency * (kept + (1 - kept) / factor))
    return scaled


def _agree(table: Sequence[float], wanted: Sequence[float] | None) -> bool:
    """Compare two tables, the first of which may have been cast to bf16 or fp16."""
    pairs = zip(table, wanted or ())
    return bool(wanted) and all(isclose(a, b, rel_tol=0.01, abs_tol=2**-24) for a, b in pairs)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30
