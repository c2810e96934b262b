"""What is measured, and how runs add up to a result."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bench.baseline.system import Baseline
from bench.walbrook_system import Walbrook


@dataclass(frozen=True)
class Metric:
    title: str
    unit: str
    target: float | None = None  # how many times better than the baseline

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")


type Sample = tuple[Metric, str, float]  # with the title of the system or tool
type Samples = Iterator[Sample]


def summarise(samples: Iterable[Sample]) -> list[dict[str, Any]]:
    grouped: dict[Metric, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for metric, system, value in samples:
        grouped[metric][system].append(value)
    return [_result(metric, runs) for metric, runs in grouped.items()]


def _result(metric: Metric, runs: dict[str, list[float]]) -> dict[str, Any]:
    medians, ratio = {system: statistics.median(values) for system, values in runs.items()}, None
    if medians.get(Walbrook.title) and medians.get(Baseline.title):
        ratio = (medians[Walbrook.title] / medians[Baseline.title]) ** (1 if metric.is_rate else -1)
    systems = {system: {"median": medians[system], "runs": values} for system, values in runs.items()}
    return vars(metric) | {"systems": systems, "ratio": ratio}


def as_table(results: Iterable[dict[str, Any]]) -> str:
    """In Markdown, with each figure as its median and range."""
    rows = [["Measure", Walbrook.title, Baseline.title, "Times better", "Target"], ["---"] * 5]
    for result in results:
        cells = {system: _spread(each["median"], each["runs"]) for system, each in result["systems"].items()}
        pair = [cells.pop(kind.title, "") for kind in (Walbrook, Baseline)]
        others = "".join(f"; {tool}: {cell}" for tool, cell in cells.items())
        ratio, target = result["ratio"], result["target"]
        verdict = f"{target:g}×{', missed' * (ratio < target)}" if ratio and target else ""
        rows.append([f"{result['title']}, {result['unit']}{others}", *pair, f"{ratio:.1f}×" if ratio else "", verdict])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _spread(median: float, runs: list[float]) -> str:
    return number(median) + f" ({number(min(runs))} to {number(max(runs))})" * (len(runs) > 1)


def number(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,.12g}"
