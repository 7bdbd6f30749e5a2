"""Time and peak memory as an SVG. To redraw saved results: `chart.py RESULTS.json FILE.svg`."""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.patches import Patch

_OURS, _COPY, _PEER = "#1f6feb", "#afb8c1", "#d4822a"
_RIVALS = {"cp", "verl", "torch"}
_PANELS = [("seconds", "Seconds, median", "{:.1f}"), ("peak_mb", "Peak memory, MB", "{:,.0f}")]
# Text stays text and ids are fixed, so that the file is small and its diffs are too.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "unshard", "font.size": 9}


def _races(results):
    """(title, figures) for each warm run in which unshard has a rival."""
    for scenario in results["scenarios"]:
        figures = scenario["figures"].get("warm", {})
        if "unshard" in figures and figures.keys() & _RIVALS:
            yield scenario["title"], figures


def _colour(name):
    return {"unshard": _OURS, "cp": _COPY}.get(name, _PEER)


def _draw_panel(axes, races, key, heading, number):
    for row, (_, figures) in enumerate(races):
        height = 0.76 / len(figures)
        for slot, (name, own) in enumerate(figures.items()):
            middle = row - 0.38 + (slot + 0.5) * height
            bars = axes.barh(middle, own[key], height * 0.92, color=_colour(name))
            axes.bar_label(bars, [number.format(own[key])], padding=3, fontsize=8)
    axes.set_title(heading, loc="left", fontsize=9, fontweight="bold")
    axes.margins(x=0.14, y=0.02)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results, path):
    races = list(_races(results))
    if not races:
        raise SystemExit("No chart: no scenario has figures for both unshard and a rival.")
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8, 0.9 + 0.42 * len(races)), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for axes, panel in zip(panels, _PANELS):
            _draw_panel(axes, races, *panel)
        panels[0].set_yticks(range(len(races)), [title for title, _ in races])
        panels[0].invert_yaxis()
        keys = {"unshard": _OURS, "cp -r": _COPY, "the peer": _PEER}
        figure.legend(
            handles=[Patch(color=colour, label=label) for label, colour in keys.items()],
            title=f"Warm page cache, {results['machine']['cores']} cores. Shorter is better.",
            loc="outside lower center",
            ncols=len(keys),
            frameon=False,
        )
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
