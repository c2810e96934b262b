"""Changes that were written while the system was stopped."""

import os
import time
from contextlib import nullcontext

from bench.arena import Arena
from bench.figures import Metric, Samples
from bench.lake import fingerprints
from bench.system import System
from bench.tables import LARGE_ORDERS, ORDERS, TOASTED_ORDERS, Orders
from bench.walbrook_system import Walbrook
from producer.postgres import one_row

_CHANGES = 3_000_000


def _primed(arena: Arena, table: Orders) -> list[System]:
    table.create(arena.source, 1)
    systems = arena.systems()
    for system in systems:
        system.has_large_rows = table in (LARGE_ORDERS, TOASTED_ORDERS)
        system.prime()
    return systems


def stage_by_stage(
    arena: Arena,
    what: str = "mixed changes",
    table: Orders = ORDERS,
    count: int = _CHANGES,
    per_transaction: int = 1000,
    *,
    baseline_applies: bool = True,
) -> Samples:
    """First into Kafka, and only then on into Delta. Neither stage's start counts."""
    count, is_headline = arena.sized(count, 10 * per_transaction), count == _CHANGES
    title, systems = f"{count:,} {what}", _primed(arena, table)
    rate = Metric(f"Capture of {title}", "changes/s", 4 if is_headline else 2)
    copied = [system.captured() for system in systems]
    arena.source.execute("create publication plain for all tables")
    arena.source.execute("select pg_create_logical_replication_slot('plain', 'pgoutput')")
    last_id = table.write_backlog(arena.source, count, per_transaction)
    known = fingerprints(arena.source)
    for _ in range(arena.runs):
        yield rate, "`pg_recvlogical`", count / _seconds_to_receive(arena)

    for system, before in zip(systems, copied, strict=True):
        # `catch_up` takes the headline's backlog on into Delta.
        applies = not is_headline and (baseline_applies or isinstance(system, Walbrook))
        if applies:
            system.start_apply()
            system.await_rows("orders", 1)
        with system.apply_paused() if applies else nullcontext():
            system.start_capture()
            _await_captured(system, before + count + 1)
            captured_at = time.time()
        capturing = captured_at - system.streaming_since()
        yield rate, system.title, count / capturing
        yield Metric("Its peak memory", "MB", 2), system.title, system.capture_memory() / 1e6
        yield Metric("Its size in Kafka", "bytes a change", 2), system.title, system.kafka_bytes() / count
        if applies:
            applying = system.await_value("orders", "id", last_id) - captured_at
            yield Metric("With its apply stage", "changes/s", 2), system.title, count / (capturing + applying)
            system.require_equal(known)
        system.close()


def _await_captured(system: System, count: int) -> None:
    found = system.until(lambda: (now := system.captured()) >= count and now)
    assert found == count, f"{system.title} sent {found} events, not {count}"


def _seconds_to_receive(arena: Arena) -> float:
    end = one_row(arena.source, "select pg_logical_emit_message(true, 'end', '')::text")[0]
    arena.source.execute("select pg_copy_logical_replication_slot('plain', 'received')")
    options = ["--option=proto_version=1", "--option=publication_names=plain", "--fsync-interval=0", "--no-loop"]
    began = time.monotonic()
    arena.run_client("pg_recvlogical", "--slot=received", "--start", f"--file={os.devnull}", f"-E{end}", *options)
    seconds = time.monotonic() - began
    arena.run_client("pg_recvlogical", "--slot=received", "--drop-slot")
    return seconds


def catch_up(arena: Arena) -> Samples:
    count, systems = arena.sized(_CHANGES), _primed(arena, ORDERS)
    last_id = ORDERS.write_backlog(arena.source, count, 1000)
    known = fingerprints(arena.source)
    for system in systems:
        began = time.time()
        system.start(bulk=True)
        seconds = system.await_value("orders", "id", last_id) - began
        yield Metric(f"Catch-up on {count:,} mixed changes", "changes/s", 3), system.title, count / seconds
        system.require_equal(known)
        system.close()
