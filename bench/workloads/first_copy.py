"""Rows that exist before the system first starts."""

import os
import subprocess
import time

from bench.arena import Arena
from bench.figures import Metric, Samples
from bench.lake import fingerprints
from bench.spark_script import write_plainly
from bench.tables import ORDERS
from bench.walbrook_system import WALBROOK, Walbrook

_IDLE_SECONDS = 10


def first_copy(arena: Arena, rows: int = 10_000_000) -> Samples:
    rows = arena.sized(rows)
    rate = Metric(f"First copy of {rows:,} rows", "rows/s", 5)
    ORDERS.create(arena.source, rows)
    known = fingerprints(arena.source)
    for system in arena.systems():
        began = time.time()
        system.start(bulk=True)
        yield rate, system.title, rows / (system.await_rows("orders", rows) - began)
        yield Metric("Its capture stage's peak memory", "MB", 2), system.title, system.capture_memory() / 1e6
        if isinstance(system, Walbrook):
            yield Metric("`verify` of it", "rows/s"), system.title, rows / _seconds_of(system, "verify")
            system.stop()
            began = time.time()
            arena.run_client("psql", f"--output={os.devnull}", "--command=copy orders to stdout")
            yield rate, "plain `COPY`", rows / (time.time() - began)
            seconds = write_plainly(system.home, system.lake / "public/orders", system.home / "plain")
            yield rate, "plain Spark write", rows / seconds
        system.stop()
        system.require_equal(known)
        system.close()


def start_and_idle(arena: Arena) -> Samples:
    ORDERS.create(arena.source, 1)
    for system in arena.systems():
        began = time.time()
        system.start()
        yield Metric("From launch to the first row", "s"), system.title, system.await_rows("orders", 1) - began
        time.sleep(_IDLE_SECONDS)
        before = system.cpu_seconds()
        time.sleep(_IDLE_SECONDS)
        yield Metric("Idle", "% of a core"), system.title, 100 * (system.cpu_seconds() - before) / _IDLE_SECONDS
        if isinstance(system, Walbrook):
            yield Metric("`status`", "s"), system.title, _seconds_of(system, "status")
        system.require_equal()
        system.close()


def _seconds_of(system: Walbrook, command: str) -> float:
    began = time.monotonic()
    subprocess.run([*WALBROOK, command, f"--url={system.address}"], check=True, capture_output=True)
    return time.monotonic() - began
