"""Runs Walbrook and Debezium with Spark MERGE in turn, and prints medians with their range and ratio."""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import tables
from bench.arena import Arena, new_arena
from bench.baseline.system import Baseline
from bench.chart import draw
from bench.figures import Samples, as_table, number, summarise
from bench.walbrook_system import Walbrook
from bench.workloads.backlog import catch_up, stage_by_stage
from bench.workloads.batches import apply_alone
from bench.workloads.first_copy import first_copy, start_and_idle
from bench.workloads.freshness import bank, capture_cost, many_tables, source_throughput
from bench.workloads.settings import table_settings

_SYSTEMS = {kind.title.lower(): kind for kind in (Walbrook, Baseline)}
_WORKLOADS: dict[str, Callable[[Arena], Samples]] = {
    "capture": stage_by_stage,
    "first_copy": first_copy,
    "catch_up": catch_up,
    "recent_keys": partial(apply_alone, recent=True),
    "random_keys": partial(apply_alone, recent=False),
    "freshness": bank,
    "50_tables": partial(many_tables, tables=50, busy=50),
    "500_tables": partial(many_tables, tables=500, busy=10),
    "single_rows": partial(stage_by_stage, what="single-row transactions", count=200_000, per_transaction=1),
    "wide_rows": partial(stage_by_stage, what="changes of 200 columns", table=tables.WIDE_ORDERS, count=100_000),
    "large_values": partial(
        stage_by_stage, what="changes with 100 kB values", table=tables.LARGE_ORDERS, count=3000, per_transaction=10
    ),
    # The baseline's job gets these two wrong.
    "keyless": partial(
        stage_by_stage, what="changes with no key", table=tables.KEYLESS_ORDERS, count=300_000, baseline_applies=False
    ),
    "unchanged_values": partial(
        stage_by_stage,
        what="changes beside unchanged 8 kB values",
        table=tables.TOASTED_ORDERS,
        count=50_000,
        baseline_applies=False,
    ),
    "table_settings": table_settings,
    "start_and_idle": start_and_idle,
    "source_throughput": source_throughput,
    "capture_cost": capture_cost,
}
_QUICK = ("capture", "first_copy", "freshness")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"Of {', '.join(_WORKLOADS)}. Default: all.")
    parser.add_argument(
        "--quick", action="store_true", help=f"One run of {', '.join(_QUICK)}, at a tenth of their size."
    )
    parser.add_argument("--runs", type=int, help="Default: 3.")
    parser.add_argument("--scale", type=float, help="Multiplies rows and changes. Default: 1.")
    parser.add_argument("--system", choices=_SYSTEMS, help="Run only this one.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with every run.")
    parser.add_argument("--chart", type=Path, help="Also draw the ratios into this SVG file.")
    parser.add_argument("--keep", type=Path, help="Add results to this JSON file, and skip the workloads that it has.")
    asked = parser.parse_args()
    if unknown := set(asked.workloads) - _WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(_WORKLOADS)}")
    kinds = [_SYSTEMS[asked.system]] if asked.system else list(_SYSTEMS.values())
    runs, scale = (1, 0.1) if asked.quick else (3, 1)
    runs, scale = runs if asked.runs is None else asked.runs, scale if asked.scale is None else asked.scale

    if runs < 1 or scale <= 0:
        parser.error("--runs and --scale must be above 0")
    if asked.chart and scale < 1:
        parser.error("--chart shows the targets, which are for the full size")
    for path in filter(None, (asked.keep, asked.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    try:
        results = json.loads(asked.keep.read_text()) if asked.keep and asked.keep.exists() else []
    except ValueError:
        parser.error(f"{asked.keep} holds no results: give --keep a new file")
    taken_with = {"runs": runs, "scale": scale, "system": asked.system}
    if any(result["taken_with"] != taken_with for result in results):
        parser.error(f"{asked.keep} was measured with other --runs, --scale or --system: give --keep a new file")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that gigabytes of scratch data are removed
    for name in asked.workloads or (_QUICK if asked.quick else _WORKLOADS):
        if any(result["workload"] == name for result in results):
            print(f"{name}: kept in {asked.keep}", file=sys.stderr)
            continue
        samples = []
        with new_arena(kinds, runs, scale) as arena:
            for metric, system, value in _WORKLOADS[name](arena):
                print(f"{name}: {metric.title}: {system}: {number(value)} {metric.unit}", file=sys.stderr)
                samples.append((metric, system, value))
        print(f"{name}: every run passed its check against the source", file=sys.stderr)
        # The targets are for the full size. In a small run, start and warm-up outweigh the rest.
        facts = {"workload": name, "taken_with": taken_with} | ({"target": None} if scale < 1 else {})
        results += [result | facts for result in summarise(samples)]
        results.sort(key=lambda result: list(_WORKLOADS).index(result["workload"]))
        if asked.keep:
            asked.keep.write_text(json.dumps(results, indent=2))
    print(json.dumps(results, indent=2) if asked.json else as_table(results))
    if scale < 1:
        print(
            "At this size, start and warm-up weigh more, so the ratios differ from those at full size.", file=sys.stderr
        )
    if asked.chart:
        draw(results, asked.chart)


main()
