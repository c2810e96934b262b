"""`capture = "trigger"`, on a server with no logical replication and for a role that may not replicate."""

import re
from contextlib import closing

import pytest

from schemas.errors import UsageError
from tests.conftest import schema_in
from tests.support.database import Database
from tests.support.lake import query_lake
from tests.support.pipeline import Pipeline, eventually, walbrook
from tests.support.server import Server

TABLE = "create table t (id int primary key, v int); insert into t values (1, 0), (2, 0)"


@pytest.fixture(scope="module")
def triggered(services, tmp_path_factory):
    with closing(Server({"wal_level": "replica", "fsync": "off"})) as server, closing(Database(server.dsn)) as source:
        source.as_admin(f"alter role {source.name} noreplication; create role other; grant other to {source.name}")
        source.run("create table idle (id int primary key)")
        flags = ["--capture", "Trigger", "--hash-key", "a key for the tests only"]
        with closing(Pipeline(source, services.kafka, tmp_path_factory.mktemp("triggers"), "idle", *flags)) as pipeline:
            yield pipeline.start()


@pytest.fixture
def schema(triggered, request):
    yield from schema_in(triggered, request)


def queued(schema):
    return schema.database.value(f"select count(*) from walbrook_queue_{schema.pipeline.name}.queue")


def test_a_slow_transaction_that_commits_after_a_later_one_is_not_missed(schema):
    schema.begin(TABLE)
    with schema.database.connect() as slow, slow.transaction():
        slow.execute(f"update {schema.name}.t set v = 1 where id = 1")
        schema.after("update t set v = 2 where id = 2")
        eventually(lambda: not queued(schema))
    assert schema.assert_equal()["t"]["copies"] == 1
    assert schema.lake("select v from t order by id") == [(1,), (2,)]


def test_the_queue_has_only_keys_in_batches_until_the_lake_has_their_rows(schema):
    schema.begin(TABLE)
    with schema.database.connect() as writer, writer.transaction():
        writer.execute(f"insert into {schema.name}.t select generate_series(10, 2509), 424242")
        entries = writer.execute(f"select size, keys::text from walbrook_queue_{schema.pipeline.name}.queue").fetchall()
    assert len(entries) == 3 and sum(size for size, _ in entries) == 2500 and "424242" not in str(entries)
    schema.assert_equal()
    eventually(lambda: not queued(schema))


def test_writes_work_and_are_seen_whatever_the_session_or_the_ddl(schema):
    schema.begin(
        """create table t (gone int, at timestamp, f float8, v int, primary key (at, f));
           create table parent (id int primary key); create table heir (primary key (id)) inherits (parent);
           insert into t values (0, '2020-03-04 05:06', 0.1::float8 + 0.2, 0); insert into heir values (1)"""
    )
    schema.database.run(f"grant usage on schema {schema.name} to other; grant all on {schema.name}.t to other")
    schema.after("set role other; set datestyle = 'German, DMY'; set extra_float_digits = -5; update t set v = 1")
    schema.after("update parent set id = 2")
    schema.database.as_admin(f"set session_replication_role = replica; update {schema.name}.t set v = 2")
    with schema.database.connect() as old:
        old.execute("begin isolation level repeatable read; select 1")
        schema.play('begin; alter table t drop gone; alter table t rename f to "it\'s %s"; update t set v = 3; commit')
        old.execute(f"update {schema.name}.heir set id = 3; insert into {schema.name}.t values (now(), 1, 1); commit")
    assert schema.assert_equal()["t"]["copies"] == 1
    schema.after("begin; alter table t drop at, add primary key (v); update t set v = v + 10; commit")
    schema.after(
        "begin; alter table t disable trigger user; update t set v = -v; alter table t enable trigger user; commit"
    )
    assert schema.after("delete from t where v = -11")["t"]["copies"] == 3


def test_filters_hashes_shards_soft_deletes_and_touches_work(schema):
    tables = "".join(
        f"create table t_{n} (id int primary key, v int); insert into t_{n} values (1, 1), (2, 0);" for n in (1, 2)
    )
    schema.begin_with(
        tables, "t_*", target=f"{schema.name}.t", shard="auto", where="v > 0", hash="id", mode="soft_delete"
    )
    schema.assert_verified("update t_1 set v = 1 - v; begin; truncate t_2; insert into t_2 values (3, 3); commit")
    schema.pipeline.must("tables", "touch", f"{schema.name}.t_1", "--all")
    schema.assert_verified()
    rows = schema.lake("select _shard, v, _deleted_at is null from t order by 1, 3")
    assert rows == [("1", 1, False), ("1", 1, True), ("2", 1, False), ("2", 3, True)]
    with pytest.raises(UsageError, match="needs every version of a row"):
        schema.configure("t_*", mode="history")
    with pytest.raises(UsageError, match="needs every version of a row"):
        schema.configure("t_*", ignore_truncate=True)


def test_a_leaf_that_is_refused_for_a_while_costs_the_others_no_changes(schema):
    schema.begin(
        """create table t (id int, v int) partition by range (id); alter table t add primary key (id);
           create table low partition of t for values from (0) to (10); insert into t values (1, 0)"""
    )
    high = f"{schema.name}.high"
    schema.database.as_admin(f"create table {high} partition of {schema.name}.t for values from (10) to (20)")
    schema.play("update low set v = 1")
    assert schema.pipeline.settle().returncode == 1
    schema.database.as_admin(f"alter table {high} owner to {schema.database.name}")
    eventually(lambda: schema.table()["state"] == "STREAMING")
    schema.assert_equal()


def test_an_old_truncate_in_the_queue_spares_a_newer_copy(database, new_pipeline):
    database.run(TABLE)
    pipeline = new_pipeline("t", "--capture", "trigger").start()
    pipeline.wait()
    pipeline.change_tables("pause", "t")
    database.run("truncate t; alter table t disable trigger user; insert into t values (3, 3)")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"] == 2)
    for action in ("stop", "resume"):
        pipeline.client.request("PUT", f"/connectors/{pipeline.name}/{action}")
    pipeline.change_tables("resume", "t")
    pipeline.assert_equal("public")


def test_live_changes_go_ahead_of_a_backfill_and_no_version_shows_half_of_it(schema):
    schema.begin(
        f"{TABLE}; create table big (id int primary key, v int); insert into big select generate_series(1, 150000), 0"
    )
    with schema.database.connect() as writer, writer.transaction():
        writer.execute(f"set application_name = 'nightly backfill'; update {schema.name}.big set v = 1")
        writer.execute(f"set application_name = 'shop'; insert into {schema.name}.big values (0, 1)")
    tables = schema.assert_equal()
    assert schema.events("big")[0]["new"] == {"id": 0, "v": 1}
    for version in range(tables["big"]["version"] + 1):
        assert len(query_lake(schema.path("big"), "select distinct v from t", version)) == 1


def test_a_locked_table_waits_alone(schema):
    schema.begin(f"{TABLE}; create table other (id int primary key)")
    with schema.database.connect() as migration:
        migration.execute(f"begin; update {schema.name}.t set v = 1; commit and chain; lock table {schema.name}.t")
        schema.play("insert into other values (1)")
        eventually(lambda: schema.table("other")["rows"] == 1)
        migration.execute("commit")
    schema.assert_equal()
    said = eventually(lambda: (said := schema.pipeline.must("status")).count("queue") and said)
    assert re.search(r"\d keys? in the queue, the oldest for", said)


def test_status_shows_the_queue_and_drop_removes_the_triggers(database, new_pipeline):
    database.run(TABLE)
    pipeline = new_pipeline("t", "--capture", "trigger").start("produce")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    pipeline.client.request("PUT", f"/connectors/{pipeline.name}/stop")
    database.run("update t set v = 1")
    status = eventually(lambda: (now := pipeline.status())["queue_depth"] == 2 and now)
    assert status["queue_age_seconds"] > 0 and database.made_objects() == []
    pipeline.client.request("PUT", f"/connectors/{pipeline.name}/resume")
    pipeline.stop()
    done = walbrook("produce", *pipeline.flags, "--capture", "logical")
    assert (done.returncode, "was made with --capture trigger" in done.stderr) == (2, True), done.stderr
    database.run(f"drop table walbrook_queue_{pipeline.name}.queue; update t set v = 2")
    assert "the triggers that fill it" in walbrook("drop", *pipeline.flags, "--yes").stdout
    left = "select (select count(*) from pg_trigger) + (select count(*) from pg_namespace where nspname ~ 'walbrook')"
    assert database.value(left) == 0
