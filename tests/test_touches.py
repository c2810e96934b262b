"""`tables touch`."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.pipeline import eventually

TABLE = "create table t (id int primary key, v int); insert into t select n, n % 3 from generate_series(1, 6) n"


def touch(schema, *flags, table="t"):
    return schema.pipeline.must("tables", "touch", f"{schema.name}.{table}", *flags)


def test_it_mends_a_range_in_order_and_between_markers(schema):
    schema.play(TABLE)
    schema.pipeline.must("tables", "add", f"{schema.name}.t", "--no-copy")
    schema.pipeline.wait()
    assert "sent 4 rows" in touch(schema, "--where", "v > 0 -- it's 100%", "--order-by", "id", "--descending")
    schema.pipeline.wait()
    assert schema.lake("select id from t order by 1") == [(1,), (2,), (4,), (5,)]
    events = schema.events()
    assert [(each["op"], each["new"] and each["new"]["id"]) for each in events] == [
        *[("touch_start", None)] * 2,
        *[("update", n) for n in (5, 4, 2, 1)],
        *[("touch_end", None)] * 2,
    ]
    assert len({each["xid"] for each in events}) == 1 and events[0]["xid"] < 0
    touch(schema, "--query", f"select id from {schema.name}.t where v = 0 union select 99;")
    assert schema.assert_equal()["t"]["copies"] == 0
    assert [each["old"] for each in schema.events() if each["op"] == "delete"] == [{"id": 99}]
    assert not list((schema.pipeline.home / "state/touches").iterdir())


def test_it_takes_keys_of_several_columns_in_a_partitioned_table(schema):
    schema.begin(
        """create table t (name text, n numeric, v int, primary key (n, name)) partition by hash (n);
           create table t0 partition of t for values with (modulus 2, remainder 0);
           create table t1 partition of t for values with (modulus 2, remainder 1);
           insert into t select 'a,''b"', n + 0.50, n from generate_series(1, 9) n"""
    )
    touch(schema, *(word for n in (7, 1, 4, 2, 77) for word in ("--key", f'"a,\'b""",{n}.5')))
    assert [each["new"]["v"] for each in schema.events() if each["new"]] == [7, 1, 4, 2]
    schema.assert_equal()


def test_it_never_sends_a_stale_row_while_writes_go_on(schema):
    schema.begin_with(
        "create table t (id int primary key, v int); insert into t select generate_series(1, 30000), 0", mode="history"
    )
    is_done, updates = threading.Event(), []

    def write():
        with schema.database.connect() as connection:
            while not is_done.is_set():
                updates.append(
                    connection.execute(f"update {schema.name}.t set v = v + 1 where id in (1, 15000, 30000)").rowcount
                )

    (writer := threading.Thread(target=write)).start()
    try:
        touch(schema, "--all", "--no-wait")
        eventually(lambda: not schema.table()["touches"])
    finally:
        is_done.set()
        writer.join()
    schema.assert_verified()
    newest = dict.fromkeys(range(1, 30001), 0)
    for event in (each for each in schema.events() if each["new"]):
        assert event["new"]["v"] == newest[event["new"]["id"]] + (event["xid"] > 0)
        newest[event["new"]["id"]] = event["new"]["v"]
    assert schema.table()["rows"] == 30000 + sum(updates)  # a touch that shows nothing new makes no version


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --key, --where, --query or --all"),
        (["--key", "1,2"], "must have 1"),
        (["--key", "one"], "invalid text representation"),
        (["--where", "nope"], "does not exist"),
        (["--all", "--order-by", "w"], "no column w"),
        (["--query", "with gone as (delete from {}.t returning id) select id from gone"], "cannot be chosen"),
        (["--query", "select 1) k; delete from {}.t; select (1"], "cannot be chosen"),
    ],
)
def test_a_bad_one_is_refused(schema, flags, cause):
    schema.begin(TABLE)
    done = schema.pipeline.cli("tables", "touch", f"{schema.name}.t", *(flag.format(schema.name) for flag in flags))
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert schema.assert_equal()["t"]["rows"] == 6 and not schema.events()


def test_the_example_backfills_a_search_index(database, new_pipeline, tmp_path):
    """The touch is cut short by a kill, and goes on."""
    database.run(
        "create table t (id int primary key, name text);"
        "insert into t select n, 'item ' || n from generate_series(1, 9000) n"
    )
    pipeline = new_pipeline("t", "--cut-interval", 0.01).start("produce")
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    database.run("update t set name = 'red fox' where id = 1; delete from t where id = 2")
    pipeline.client.request("POST", "/tables/touch", {"tables": ["t"]})
    pipeline.close()
    pipeline.start("produce")
    eventually(lambda: not pipeline.tables()["public", "t"]["touches"])
    database.run("update t set id = -3 where id = 3")
    eventually(lambda: pipeline.tables()["public", "t"]["events"] == 2 + 8999 + 2 + 1)

    example = [
        sys.executable,
        Path(__file__).parent.parent / "examples/search_index.py",
        tmp_path / "index.db",
        "id",
        "name",
    ]
    done = subprocess.run(
        example, input=pipeline.must("tail", "t", "--json", "--no-follow"), text=True, capture_output=True
    )
    assert "is in the index" in done.stdout, done.stderr
    with closing(sqlite3.connect(tmp_path / "index.db")) as index:
        assert index.execute("select rowid from documents('fox')").fetchall() == [(1,)]
        found = index.execute("select rowid, text from documents order by 1").fetchall()
    assert found == database.run("select * from t order by 1").fetchall()
