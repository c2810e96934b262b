"""Runs each workload several times, and prints the median and range of each figure."""

import argparse
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TypeAlias

from bench.rig import Rig, services
from bench.workload import add_odd_values, insert_rows, write_changes
from infra.postgres_server import find_programs
from producer.postgres import one_row
from schemas.lsn import parse_lsn
from walbrook.commands.wait import wait_for_lake

Figures: TypeAlias = Iterator[tuple[str, float]]


def _backlog(rig: Rig, changes: int, per_transaction: int) -> str:
    write_changes(rig.source, changes, per_transaction)
    return str(one_row(rig.source, "select pg_logical_emit_message(true, 'bench', '')::text")[0])


def _seconds_into_lake(rig: Rig) -> float:
    began = time.monotonic()
    with rig.running("run"):
        wait_for_lake(rig.client, None)
        seconds = time.monotonic() - began
        assert rig.client.pipeline().tables[0].rows == one_row(rig.source, "select count(*) from orders")[0]
    return seconds


def capture(rig: Rig, size: int, per_transaction: int = 1000) -> Figures:
    with rig.running("produce"):
        rig.time_of(lambda status: status.tables[0].copies == 1)
    rig.source.execute("select pg_create_logical_replication_slot('rival', 'pgoutput')")
    end = _backlog(rig, size, per_transaction)

    options = ["-o", "proto_version=1", "-o", f"publication_names={rig.name}", "--fsync-interval=0", "--no-loop"]
    receiver = [str(find_programs() / "pg_recvlogical"), "-d", rig.dsn, "-S", "rival", "--start", "-f", os.devnull]
    began = time.monotonic()
    subprocess.run([*receiver, *options, "--endpos", end], check=True)
    yield "pg_recvlogical, changes/s", size / (time.monotonic() - began)

    launched = time.monotonic()
    with rig.running("produce"):
        # From the moment at which the server was asked for the stream, by its own clock.
        age = "select extract(epoch from now() - query_start) from pg_stat_activity where query ~ '^START_REPL'"
        began = time.monotonic() - float(one_row(rig.source, age)[0])
        ended = rig.time_of(lambda status: parse_lsn(status.cut_lsn or "0/0") >= parse_lsn(end))
        assert rig.client.pipeline().tables[0].queued_events == size
    yield "into Kafka, changes/s", size / (ended - began)
    yield "the same with start-up, changes/s", size / (ended - launched)
    rig.source.execute("select pg_drop_replication_slot('rival')")


def single_rows(rig: Rig, size: int) -> Figures:
    return capture(rig, size // 10, per_transaction=1)


def odd_values(rig: Rig, size: int) -> Figures:
    add_odd_values(rig.source)
    return capture(rig, size)


def first_copy(rig: Rig, size: int) -> Figures:
    insert_rows(rig.source, size)
    rig.source.execute("vacuum analyze orders")
    yield "into Delta with start-up, rows/s", size / _seconds_into_lake(rig)


def catch_up(rig: Rig, size: int) -> Figures:
    yield "start until an empty table is in the lake, ms", 1000 * _seconds_into_lake(rig)
    _backlog(rig, size, 1000)
    yield "into Delta with start-up, changes/s", size / _seconds_into_lake(rig)


def delay(rig: Rig, size: int) -> Figures:
    insert_rows(rig.source, size)
    with rig.running("run"):
        delays = []
        for first in range(40):
            rig.source.execute(
                "update orders set total = total + 1 where id %% 1000 = %s and id > %s", [first, size * 0.9]
            )
            began = time.monotonic()
            wait_for_lake(rig.client, None)
            delays.append(1000 * (time.monotonic() - began))
    yield "commit until `wait` returns, ms", statistics.median(delays[20:])


WORKLOADS: dict[str, Callable[[Rig, int], Figures]] = {
    workload.__name__: workload for workload in (capture, single_rows, odd_values, first_copy, catch_up, delay)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--size", type=int, default=3_000_000, help="Changes or rows, a multiple of 10,000.")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.only or WORKLOADS:
        figures = defaultdict(list)
        with services() as (admin_dsn, kafka):
            for _ in range(arguments.runs):
                with ExitStack() as stack:
                    for label, value in WORKLOADS[name](Rig(stack, admin_dsn, kafka), arguments.size):
                        figures[label].append(value)
        for label, values in figures.items():
            print(
                f"{name}: {label}: {statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})",
                flush=True,
            )


main()
