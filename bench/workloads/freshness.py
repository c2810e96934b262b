"""Under a steady load from pgbench, the time from each transaction until the lake shows it.

Each transaction writes its time into the column `stamp`. There is one client, so stamps rise with the order of commits,
and a Delta commit's statistics tell which transactions it has.
"""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np

from bench.arena import Arena
from bench.figures import Metric, Sample, Samples
from bench.system import System
from bench.walbrook_system import Walbrook
from infra.processes import Child
from producer.postgres import one_row

_RATE = 200
_WARM_UP_SECONDS, _RUN_SECONDS = 60, 30
_NOW = "(extract(epoch from now()) * 1e6)::bigint"
_PGBENCH_SESSIONS = "select count(*) from pg_stat_activity where application_name = 'pgbench'"
_BRANCHES = 10
_BANK = ("pgbench_accounts", "pgbench_tellers", "pgbench_branches", "pgbench_history")
_TRANSFER = rf"""
\set aid random(1, 100000 * :branches)
\set bid random(1, :branches)
\set tid random(1, 10 * :branches)
\set delta random(-5000, 5000)
begin;
update pgbench_accounts set abalance = abalance + :delta, stamp = {_NOW} where aid = :aid;
select abalance from pgbench_accounts where aid = :aid;
update pgbench_tellers set tbalance = tbalance + :delta, stamp = {_NOW} where tid = :tid;
update pgbench_branches set bbalance = bbalance + :delta, stamp = {_NOW} where bid = :bid;
insert into pgbench_history values (:tid, :bid, :aid, :delta, now(), null, {_NOW});
end;
"""
_ROWS_PER_TABLE = 1000
_VISIT = rf"""
\set table random(1, :busy)
\set id random(1, {_ROWS_PER_TABLE})
begin;
insert into t:table (note, stamp) values (md5(:id::text), {_NOW});
update t:table set visits = visits + 1 where id = :id;
end;
"""


def _make_bank(arena: Arena) -> list[str]:
    """Gives the options with which pgbench makes transfers."""
    branches = arena.sized(_BRANCHES, 1)
    arena.run_client("pgbench", "--initialize", f"--scale={branches}")
    for table in _BANK:
        arena.source.execute(f"alter table {table} add stamp bigint")
    arena.source.execute("alter table pgbench_history replica identity full")
    arena.source.execute("insert into pgbench_history (stamp) values (0)")
    return [*_pgbench_options(arena, _TRANSFER), f"--define=branches={branches}"]


def _pgbench_options(arena: Arena, script: str) -> list[str]:
    (path := arena.services.home / "load.sql").write_text(script)
    return ["--no-vacuum", f"--file={path}"]


def bank(arena: Arena) -> Samples:
    yield from _delays(arena, "pgbench's tables", _make_bank(arena), {"pgbench_history": _BANK})


def many_tables(arena: Arena, tables: int, busy: int) -> Samples:
    for number in range(1, tables + 1):
        arena.source.execute(
            f"""create table t{number} (id bigserial primary key, note text, visits int default 0, stamp bigint);
                insert into t{number} (note) select md5(n::text) from generate_series(1, {_ROWS_PER_TABLE}) n"""
        )
    options = [*_pgbench_options(arena, _VISIT), f"--define=busy={busy}"]
    yield from _delays(
        arena, f"{tables} tables, {busy} busy", options, {f"t{n + 1}": [f"t{n + 1}"] for n in range(busy)}
    )


def _delays(arena: Arena, title: str, options: list[str], written: Mapping[str, Sequence[str]]) -> Samples:
    """`written` gives, for each table that keeps its transactions' stamps, all the tables that they write."""
    share = max(arena.scale, 0.3)
    tables = [name for (name,) in arena.source.execute("select relname from pg_stat_user_tables")]
    for system in arena.systems(runs=1):
        rows = {table: one_row(arena.source, f"select count(*) from {table}")[0] for table in tables}
        began = time.time()
        system.start()
        seconds = max(system.await_rows(table, count) for table, count in rows.items()) - began
        yield Metric(f"First copy of {title}", "s"), system.title, seconds

        command = arena.client_command("pgbench", *options, f"--rate={_RATE}", "--time=86400")
        with closing(Child("pgbench", command, system.home / "pgbench.log")):
            edges = time.time() + share * (_WARM_UP_SECONDS + _RUN_SECONDS * np.arange(arena.runs + 1))
            time.sleep(edges[-1] - time.time())
            _await_present(system, written)
        system.until(lambda: not one_row(arena.source, _PGBENCH_SESSIONS)[0])
        _await_present(system, written)
        system.require_equal()
        for start, end in pairwise(edges):
            delays = [delay for each in written.items() for delay in _between(system, *each, start, end)]
            for rank in (50, 99):
                metric = Metric(f"Delay over {title}, p{rank}", "s", 2)
                yield metric, system.title, float(np.percentile(delays, rank))
        system.close()


def _await_present(system: System, written: Mapping[str, Sequence[str]]) -> None:
    newest = {kept: one_row(system.source, f"select max(stamp) from {kept}")[0] for kept in written}
    for kept, tables in written.items():
        for table in tables:
            system.await_value(table, "stamp", newest[kept])


def _between(system: System, kept: str, tables: Sequence[str], start: float, end: float) -> list[float]:
    logs = [system.log_of(table) for table in tables]
    stamps = system.source.execute(f"select stamp from {kept} where stamp / 1e6 between %s and %s", [start, end])
    return [max(log.time_of("stamp", stamp) or np.inf for log in logs) - stamp / 1e6 for (stamp,) in stamps]


def source_throughput(arena: Arena) -> Samples:
    """Spark would run on another machine, so only the capture stage does."""
    options = [*_make_bank(arena), "--client=4", f"--time={round(20 * max(arena.scale, 0.3))}"]
    metric = Metric("pgbench at full speed beside the capture stage", "transactions/s")

    def throughput() -> float:
        arena.source.execute("vacuum")
        return float(re.findall(r"tps = ([\d.]+)", arena.run_client("pgbench", *options))[0])

    for system in arena.systems():
        yield metric, "alone", throughput()
        system.start_capture()
        system.until(system.has_copied)
        yield metric, system.title, throughput()
        system.close()


def capture_cost(arena: Arena) -> Samples:
    """What each kind of capture costs the source's writers: with only the capture stage, and with that stopped."""
    options = [*_make_bank(arena), "--client=4", f"--time={round(15 * max(arena.scale, 0.3))}"]
    arena.source.execute("alter table pgbench_history add id bigserial primary key, replica identity default")

    def throughput(title: str) -> Sample:
        arena.source.execute("vacuum")
        rate = float(re.findall(r"tps = ([\d.]+)", arena.run_client("pgbench", *options))[0])
        return Metric(f"pgbench at full speed, {title}", "transactions/s"), Walbrook.title, rate

    for _ in range(arena.runs):
        yield throughput("alone")
        for capture in ("logical", "trigger"):
            with closing(Walbrook(arena.services, arena.source, capture)) as system:
                system.start_capture()
                system.until(system.has_copied)
                yield throughput(f"beside {capture} capture")
                system.stop()
                yield throughput(f"with {capture} capture stopped")
