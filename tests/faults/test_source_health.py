"""Whatever happens to the pipeline, the source's disk, locks and shutdown stay its own."""

import os
import signal
import time
from contextlib import closing

import pytest

from schemas.errors import UnreachableError
from tests.support.database import Database
from tests.support.pipeline import WALBROOK, eventually

HELD = "select pg_current_wal_lsn() - restart_lsn from pg_replication_slots where slot_name = %s"
MEGABYTE = "select pg_logical_emit_message(true, 'noise', repeat('x', 1000000))"


def test_a_migration_gets_its_lock_from_a_copy(database, new_pipeline):
    # Small on disk, and so one range, which takes long to read.
    database.run("create table t (id int primary key, big text); insert into t values (0, repeat('x', 20 << 20))")
    database.run("insert into t select n, big from t, generate_series(1, 150) n")
    database.run("analyze t")
    pipeline = new_pipeline("public.t").start("produce")
    eventually(lambda: database.value("select count(*) from pg_stat_progress_copy where tuples_processed > 0"))
    database.run("set lock_timeout = '2s'; alter table t drop big")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])


def test_a_slot_that_waits_names_the_transaction_and_a_copy_can_be_throttled(database, new_pipeline):
    database.run("create table t as select n, md5(n::text) from generate_series(10000, 19999) n")
    database.run("alter table t add primary key (n)")
    pipeline = new_pipeline("public.t", "--max-copy-rate", "200kB")
    with database.connect() as writer, writer.transaction():
        writer.execute("set application_name = 'nightly report'; select pg_current_xact_id()")
        pipeline.process = pipeline.spawn([WALBROOK, "produce", *pipeline.flags])
        named = (
            f"of process {writer.info.backend_pid} (role {database.name}, database {database.name}, application nightly"
        )
        eventually(lambda: named in pipeline.log.read_text())
        with pytest.raises(UnreachableError, match="nightly report"):
            pipeline.status()
    began = time.monotonic()
    eventually(lambda: "is running" in pipeline.log.read_text() and pipeline.tables()["public", "t"]["copies"])
    # 390 kB, of which the first range of each connection comes at once.
    assert time.monotonic() - began > 190 / 200


@pytest.mark.long
def test_held_wal_is_bounded_with_spark_down_and_near_zero_with_idle_tables(services, database, new_pipeline):
    database.run("create table t (id serial primary key, v text); alter table t alter v set storage external")
    pipeline = new_pipeline("public.t", "--max-held-wal", "100MB").start("produce")
    job = pipeline.spawn([WALBROOK, "apply", *pipeline.flags])
    pipeline.assert_equal("public")

    with closing(Database(services.admin_dsn)) as neighbour:
        idle = _most_held(pipeline, lambda: neighbour.run(MEGABYTE), 60)
    eventually(lambda: database.value(HELD, [pipeline.name]) < 100_000)
    os.killpg(job.pid, signal.SIGKILL)
    down = _most_held(pipeline, lambda: database.run("insert into t (v) values (repeat('x', 1000000))"), 180)
    print(
        f"At 1 MB of WAL a second, most held: {idle / 1e6:.0f} MB with idle tables, {down / 1e6:.0f} MB without Spark"
    )
    # PostgreSQL lets go only at the marks that it writes every 15 s.
    assert idle < 35e6 and 45e6 < down < 100e6
    pipeline.spawn([WALBROOK, "apply", *pipeline.flags])
    assert pipeline.assert_equal("public")["t"]["copies"] == 1


def _most_held(pipeline, write, seconds):
    held = []
    for _ in range(seconds):
        write()
        time.sleep(1)
        held.append(int(pipeline.database.value(HELD, [pipeline.name])))
    return max(held)
