"""The spine: copy, hand-over, slot, and tables that come and go."""

import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient
from deltalake import DeltaTable, write_deltalake

from infra.postgres_server import find_programs
from schemas.kafka import Cluster, client_config
from schemas.lsn import parse_lsn
from tests.support.lake import query_lake
from tests.support.pipeline import eventually

TABLE = "create table t (id int primary key, v text); insert into t values (1, 'a');"


def confirmed(pipeline):
    query = "select confirmed_flush_lsn::text from pg_replication_slots where slot_name = %s"
    return parse_lsn(pipeline.database.value(query, [pipeline.name]))


def wal_end(database):
    return parse_lsn(database.value("select pg_current_wal_insert_lsn()::text"))


def test_pgbench_runs_through_the_first_copy(schema):
    database = schema.database
    database.run(f"alter role {database.name} set search_path = {schema.name}")
    pgbench = [find_programs() / "pgbench", database.plain_dsn()]
    subprocess.run([*pgbench, "--initialize", "--scale=2", "--quiet"], check=True)
    schema.play("alter table pgbench_history replica identity full")
    history = f"select count(*) from {schema.name}.pgbench_history"
    with subprocess.Popen([*pgbench, "--no-vacuum", "--client=2", "--rate=300", "--time=600"]) as load:
        try:
            eventually(lambda: database.value(history))
            schema.follow()
            schema.pipeline.wait()
            schema.pipeline.wait()
            assert load.poll() is None
        finally:
            load.kill()
            database.run(f"alter role {database.name} reset search_path")
    eventually(lambda: not database.value("select count(*) from pg_stat_activity where application_name = 'pgbench'"))
    tables = schema.assert_equal()
    assert [table["copies"] for table in tables.values()] == [1, 1, 1, 1]
    assert DeltaTable(tables["pgbench_accounts"]["path"]).version() > 0


def test_no_version_shows_half_a_transaction(schema):
    schema.begin(
        "create table t (id int primary key, n int); insert into t select g, 0 from generate_series(1, 150000) g"
    )
    path = schema.after("update t set n = case when id % 2 = 0 then 5 else -5 end; update t set n = -n where id < 3")[
        "t"
    ]["path"]
    for version in range(DeltaTable(path).version() + 1):
        totals = query_lake(path, "select sum(n) as n, count(*) as rows from t", version).to_pylist()
        assert totals == [{"n": 0, "rows": 150000}]


def test_a_transaction_that_is_open_when_its_table_joins_is_not_missed(schema):
    schema.play(TABLE)
    with schema.database.connect() as writer, writer.transaction():
        writer.execute(f"insert into {schema.name}.t values (2, 'early')")
        schema.follow()
        eventually(lambda: f"of process {writer.info.backend_pid} (role " in (schema.table()["waiting"] or ""))
        assert schema.table()["state"] == "PENDING"
        writer.execute(f"insert into {schema.name}.t values (3, 'late')")
    assert schema.assert_equal()["t"]["rows"] == 3


def test_the_slot_moves_on_acks_and_while_tables_are_idle(schema):
    schema.begin(TABLE)
    for script in (
        "insert into t values (2, 'b')",
        "create table public.unpublished as select generate_series(1, 9999)",
    ):
        schema.play(script)
        end = wal_end(schema.database)
        eventually(lambda: confirmed(schema.pipeline) >= end)  # noqa: B023
        assert query_lake(schema.table()["path"]).num_rows == 2


def test_a_table_can_start_from_now(schema):
    schema.play("create table from_now (id int primary key, v text); insert into from_now values (1, 'a'), (2, 'a')")
    schema.follow()
    schema.pipeline.wait()
    schema.play("insert into from_now values (3, 'new'); update from_now set v = 'touched' where id = 2")
    schema.pipeline.wait()
    table = schema.table("from_now")
    assert query_lake(table["path"], "select v from t order by id")["v"].to_pylist() == ["touched", "new"]
    assert table["copies"] == 0


def test_a_paused_table_waits_in_kafka_and_does_not_hold_the_slot(schema):
    pipeline, name = schema.pipeline, f"{schema.name}.t"
    schema.begin(TABLE + "create table u (id int primary key)")
    for _ in range(2):
        assert pipeline.must("tables", "pause", name) == f"{name} is PAUSED.\n"
    schema.play("insert into t values (2, 'b'); insert into u values (1)")
    end = wal_end(schema.database)
    waited = pipeline.settle()
    remedy = f"run `walbrook tables resume {name}`, or resume its connector if that is paused."
    assert (waited.returncode, waited.stderr) == (1, f"{name} is paused: {remedy}\n")
    assert (schema.table()["rows"], schema.table()["queued_events"], schema.table("u")["rows"]) == (1, 1, 1)
    eventually(lambda: confirmed(pipeline) >= end)
    for _ in range(2):
        pipeline.must("tables", "resume", name)
    assert schema.assert_equal()["t"]["copies"] == 1


def test_tables_leave_and_join_again(schema):
    pipeline, name = schema.pipeline, f"{schema.name}.t"
    path = schema.begin(TABLE)["t"]["path"]
    for _ in range(2):
        pipeline.must("tables", "remove", name)
    published = "select count(*) from pg_publication_tables where schemaname = %s"
    eventually(lambda: schema.database.value(published, [schema.name]) == 0)
    schema.play("update t set v = 'while away'")
    pipeline.wait()
    assert (schema.name, "t") not in pipeline.tables()
    assert query_lake(path)["v"].to_pylist() == ["a"]
    for _ in range(2):
        pipeline.must("tables", "add", name)
    assert schema.assert_equal()["t"]["path"] == path


def test_alter_publication_adds_and_removes_a_table(schema):
    schema.after(TABLE + f"alter publication {schema.pipeline.name} add table t")
    schema.play(f"alter publication {schema.pipeline.name} drop table t")
    schema.pipeline.wait()
    assert (schema.name, "t") not in schema.pipeline.tables()


def test_resync_swaps_a_new_copy_in_with_one_commit(schema):
    before = schema.begin(TABLE)["t"]
    schema.pipeline.must("tables", "resync", f"{schema.name}.t")
    after = schema.assert_equal()["t"]
    assert (after["copies"], after["version"]) == (2, before["version"] + 1)
    assert "resync" in after["copy_reason"]


def test_an_idle_lake_table_that_someone_deleted_is_copied_again(schema):
    path = schema.begin(TABLE)["t"]["path"]
    eventually(lambda: not schema.table()["copying"])  # until then, Kafka has the first copy
    schema.assert_equal()
    shutil.rmtree(path)
    assert schema.assert_equal()["t"]["copies"] == 2


def test_another_programs_table_is_left_alone(schema):
    path = schema.pipeline.lake / schema.name / "t"
    write_deltalake(path, pa.table({"theirs": [7]}))
    schema.play(TABLE)
    schema.follow()
    assert "move it away" in schema.pipeline.settle().stderr
    assert query_lake(path).to_pylist() == [{"theirs": 7}]
    path.rename(path.with_name("theirs"))
    eventually(lambda: schema.table()["state"] == "STREAMING")
    schema.assert_equal()


def test_a_write_that_keeps_failing_stops_only_its_table_until_it_works(schema):
    tables = schema.begin(TABLE + "create table u (id int primary key)")
    (file,) = Path(tables["t"]["path"]).glob("*.parquet")
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))
    schema.play("update t set v = 'b'; insert into u values (1)")
    assert "Writing the lake table failed" in schema.pipeline.settle().stderr
    problem = schema.table()["problem"]
    assert (problem["code"], problem["class"], schema.table("u")["rows"]) == ("lake-write-failed", "transient", 1)
    assert problem["failures"] >= 3 and problem["next_retry"] and problem["remedy"]
    assert f"{schema.name}.t: [lake-write-failed, transient, " in schema.pipeline.cli("status").stdout
    file.write_bytes(content)
    eventually(lambda: schema.table()["state"] == "STREAMING")
    assert schema.assert_equal()["t"]["copies"] == 1


def test_a_table_whose_events_kafka_has_dropped_is_copied_again(schema, services):
    topic = schema.begin(TABLE)["t"]["topic"]
    schema.pipeline.change_tables("pause", f"{schema.name}.t")
    schema.play("insert into t select g, 'lost' from generate_series(2, 9) g")
    eventually(lambda: schema.table()["queued_events"] == 8)
    admin = AdminClient(client_config(Cluster(services.kafka)))
    for deleted in admin.delete_records([TopicPartition(topic, n, OFFSET_END) for n in range(2)]).values():
        deleted.result()
    schema.pipeline.change_tables("resume", f"{schema.name}.t")
    assert schema.assert_equal()["t"]["copy_reason"] == f"Kafka no longer has all of its messages in {topic}"


def test_small_files_are_merged(schema):
    path = schema.begin(TABLE)["t"]["path"]
    for key in range(2, 20):
        schema.play(f"insert into t values ({key}, 'x')")
        eventually(lambda: query_lake(path).num_rows == key)  # noqa: B023
    assert schema.after("update t set v = 'y' where id % 2 = 0")["t"]["copies"] == 1
    assert len(DeltaTable(path).file_uris()) < 8
