"""Starting, stopping, dropping, and each stage on its own."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from deltalake import DeltaTable

from schemas.errors import UnreachableError
from schemas.kafka import Cluster, list_topics
from schemas.lsn import parse_lsn
from tests.support.pipeline import WALBROOK, eventually, walbrook
from tests.test_stream import confirmed, wal_end

TABLE = "create table t (id int primary key, v text); insert into t values (1, 'a')"


def members(group):
    """The command lines of a process group's living processes, by id."""
    listing = subprocess.check_output(["ps", "-ww", "-A", "-o", "pgid=,pid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in listing.splitlines())
    return {int(pid): args for pgid, pid, state, args in rows if int(pgid) == group and not state.startswith("Z")}


def test_ctrl_c_then_catch_up_then_drop_on_the_local_node(database, new_pipeline):
    database.run(TABLE)
    pipeline = new_pipeline("public.*", kafka=None).start()
    pipeline.assert_equal("public")
    group = pipeline.process.pid
    (job,) = (pid for pid, args in members(group).items() if "spark_apply.job" in args)
    if (environment := Path(f"/proc/{job}/environ")).exists():
        assert database.password not in environment.read_text() + members(group)[job]
    with pytest.raises(UnreachableError):
        list_topics(Cluster(pipeline.status()["kafka"]), 2)
    database.run("update t set v = 'tailed'")
    assert "tailed" in pipeline.must("tail", "--from-start", "--limit", 1)

    os.killpg(group, signal.SIGINT)
    assert pipeline.process.wait(60) == 0
    eventually(lambda: not members(group))
    goodbye = pipeline.log.read_text().splitlines()[-1]
    assert f"The slot {pipeline.name} still holds WAL" in goodbye

    database.run("update t set v = 'while stopped'")
    assert pipeline.spawn([WALBROOK, "run", *pipeline.flags, "--until-caught-up"]).wait(300) == 0
    assert (
        pipeline.difference(
            {"schema": "public", "table": "t", "state": "STREAMING", "path": pipeline.lake / "public/t"}
        )
        is None
    )
    assert pipeline.log.read_text().count("Copying") == 1

    _, *drop = shlex.split(goodbye.partition("free it with: ")[2])
    assert pipeline.address in drop
    options = {"env": os.environ | {"PGPASSWORD": database.password}}
    dropped = walbrook(*drop, input="y\n", **options)
    assert (dropped.returncode, database.made_objects()) == (0, []), dropped.stderr
    assert f"the replication slot {pipeline.name}" in dropped.stdout
    assert walbrook(*drop, **options).stdout.startswith("Nothing is left")
    assert (pipeline.lake / "public/t/_delta_log").exists() and not (pipeline.home / "state/kafka").exists()
    logs = "".join(path.read_text() for path in pipeline.home.rglob("*.log"))
    assert database.password not in logs and "Traceback" not in logs


def test_the_stages_run_apart_and_the_slot_waits_for_the_lake(services, database, new_pipeline):
    database.run(TABLE)
    pipeline = new_pipeline("public.*").start("produce")
    settings = [
        "--kafka",
        services.kafka,
        "--lake",
        pipeline.lake,
        "--name",
        pipeline.name,
        "--state",
        pipeline.home / "state",
    ]
    submitted = pipeline.spawn(shlex.split(walbrook("apply", *settings, "--print-submit").stdout))
    pipeline.assert_equal("public")
    database.run("update t set v = 'submitted'")
    pipeline.assert_equal("public")
    os.killpg(submitted.pid, signal.SIGKILL)

    before = wal_end(database)
    database.run("insert into t values (2, 'unapplied')")
    late = pipeline.cli("wait", "--timeout", 2)
    assert (late.returncode, pipeline.tables()["public", "t"]["queued_events"]) == (1, 1)
    assert confirmed(pipeline) <= before

    pipeline.spawn([WALBROOK, "apply", *settings, "--spark-memory", "1GB", "--lake-history", "0.001"])
    assert pipeline.assert_equal("public")["t"]["copies"] == 1
    eventually(lambda: confirmed(pipeline) > before)

    # The first version's file has been replaced, and goes once the history has passed.
    path = pipeline.lake / "public/t"
    eventually(lambda: set(map(str, path.glob("*.parquet"))) == set(DeltaTable(path).file_uris()))
    assert pipeline.assert_equal("public")["t"]["copies"] == 1


def test_an_adopted_publication_outlives_a_drop_of_the_running_pipeline(services, database, new_pipeline):
    database.run(f"{TABLE}; create table u (id int primary key); create publication theirs for table t")
    database.run("select pg_create_logical_replication_slot(%s, 'pgoutput')", [database.name])
    pipeline = new_pipeline("public.t,public.u", "--publication", "theirs").start("produce")
    eventually(lambda: [table["copies"] for table in pipeline.tables().values()] == [1, 1])
    for answer, status in (("", 2), ("n\n", 1)):
        assert pipeline.cli("drop", input=answer).returncode == status
    assert pipeline.process.poll() is None

    assert "public.u from the publication theirs" in pipeline.must("drop", "--yes")
    assert pipeline.process.wait(60) == 0
    assert database.made_objects() == ["theirs"]
    assert database.run("select tablename from pg_publication_tables").fetchall() == [("t",)]
    eventually(lambda: not [topic for topic in list_topics(Cluster(services.kafka)) if topic.startswith(pipeline.name)])


def test_status_prints_json(shared):
    shared.must("wait")
    (pipeline,) = json.loads(shared.must("status", "--json"))["pipelines"]
    table = next(table for table in pipeline["tables"] if (table["schema"], table["table"]) == ("idle", "t"))
    assert (pipeline["name"], table["state"], table["copies"], table["error"]) == (shared.name, "STREAMING", 1, None)
    assert table["path"] == str(shared.lake / "idle/t")
    assert parse_lsn(pipeline["confirmed_lsn"]) <= parse_lsn(table["applied_lsn"])


def test_tail_prints_events_as_text_and_json(schema):
    schema.begin("create table t (id int primary key, v text, n numeric(4,1))")
    schema.after("insert into t values (1, e'a\\033b', 'NaN'); update t set id = 2, n = 1.5; delete from t; truncate t")
    tail = ("tail", f"{schema.name}.t", "--no-follow")
    events = sorted(map(json.loads, schema.pipeline.must(*tail, "--json").splitlines()), key=lambda event: event["xid"])
    assert [(event["op"], event["old"], event["new"]) for event in events] == [
        ("insert", None, {"id": 1, "v": "a\033b", "n": "NaN"}),
        ("update", {"id": 1}, {"id": 2, "v": "a\033b", "n": "1.5"}),
        ("delete", {"id": 2}, None),
        *[("truncate", None, None)] * 2,  # once on each partition
    ]
    assert f'{schema.name}.t UPDATE id=1 -> id=2 v="a\\u001bb" n="1.5"\n' in schema.pipeline.must(*tail)


def test_a_job_killed_between_a_commit_and_its_checksum_carries_on(database, new_pipeline):
    """Delta then reads the table's state from its checkpoint."""
    database.run("create table t (id int primary key); insert into t values (1)")
    pipeline = new_pipeline("public.t").start()
    path = Path(pipeline.assert_equal("public")["t"]["path"])
    DeltaTable(path).create_checkpoint()
    database.run("insert into t values (2)")
    pipeline.wait()
    pipeline.stop()
    (path / "_delta_log" / f"{1:020}.crc").unlink()
    database.run("delete from t where id = 1")
    assert pipeline.start().assert_equal("public")["t"]["copies"] == 1


def test_vacuum_keeps_up_with_a_table_that_never_rests(database, new_pipeline):
    database.run("create table t (id int primary key, n int); insert into t select n, 0 from generate_series(1, 500) n")
    pipeline = new_pipeline("public.t", "--lake-history", "0.002").start()
    path = Path(pipeline.assert_equal("public")["t"]["path"])

    def has_gone_amid_writes(files):
        database.run("update t set n = n + 1 where id % 2 = 0 or n < 3")
        return not any(map(Path.exists, files))

    for _ in range(2):
        files = list(path.glob("*.parquet"))
        assert files
        database.run("update t set n = 0")
        eventually(lambda: has_gone_amid_writes(files))  # noqa: B023
    assert pipeline.assert_equal("public")["t"]["copies"] == 1
