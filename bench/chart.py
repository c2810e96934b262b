"""Draws how many times better than the baseline each result is, beside its target."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

_MET, _MISSED = "#2b7bba", "#e08a2e"


def draw(results: Iterable[dict[str, Any]], path: Path) -> None:
    shown = [result for result in results if result["ratio"] and result["target"]]
    places = range(len(shown))
    ratios, targets = ([result[name] for result in shown] for name in ("ratio", "target"))
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "walbrook", "font.family": "sans-serif"}):
        figure, axes = plt.subplots(figsize=(10, 1 + 0.24 * len(shown)), layout="constrained")
        colours = [_MET if ratio >= target else _MISSED for ratio, target in zip(ratios, targets, strict=True)]
        axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
        for colour, label in ((_MET, "Met"), (_MISSED, "Missed")):
            axes.scatter([], [], marker="s", color=colour, label=label)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.scatter(targets, places, s=150, marker="|", color="black", label="Target")
        for place, ratio, target in zip(places, ratios, targets, strict=True):
            axes.annotate(f"{ratio:.1f}×", (max(ratio, target), place), (6, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="grey", linestyle=":", label="Baseline")
        axes.set_yticks(places, [result["title"] for result in shown])
        axes.set_xlabel("Times better than Debezium with Spark MERGE")
        axes.margins(x=0.1, y=0.02)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper right", ncols=4, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
