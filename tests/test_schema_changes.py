"""Which changes cost a copy, and how much of one. The cases in cases/ and the model test cover their results."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deltalake import DeltaTable

from tests.support.lake import query_lake
from tests.support.pipeline import eventually

PARTITIONED = """
create table t (id int primary key, v text) partition by range (id);
create table old partition of t for values from (0) to (100);
create table mid partition of t for values from (100) to (200) partition by range (id);
create table mid_low partition of mid for values from (100) to (150);
create table kept partition of t for values from (200) to (300);
insert into t values (1, 'old'), (101, 'mid'), (201, 'kept');
"""


def test_leaves_come_and_go_without_touching_the_others(schema):
    path = schema.begin(PARTITIONED)["t"]["path"]
    leaf = schema.database.value("select %s::regclass::oid", [f"{schema.name}.kept"])
    files = {file for file in DeltaTable(path).file_uris() if f"={leaf}/" in file}
    for script in (
        "drop table old",
        "truncate mid; insert into t values (102, 'after')",
        "create table late (v text, id int primary key); insert into late values ('x', 301);"
        "alter table t attach partition late for values from (300) to (400); update t set v = 'y' where id = 301",
        "alter table t detach partition mid",
    ):
        assert schema.after(script)["t"]["copies"] == 1
        assert files and files <= set(DeltaTable(path).file_uris())


def test_a_parent_and_its_heir_are_tables_of_their_own(schema):
    schema.begin("create table t (id int primary key); create table heir (extra int, primary key (id)) inherits (t)")
    tables = schema.after("insert into t values (1); insert into heir values (2, 0); update t set id = id + 10")
    assert (tables["t"]["rows"], tables["heir"]["rows"]) == (1, 1)


def test_column_changes_and_housekeeping_need_no_copy(schema):
    schema.begin("create table t (id int primary key, a text, b text); insert into t values (1, 'a', 'b')")
    for script in (
        "alter table t add at date not null default 'infinity', add tags text[] default '{x}'",
        "vacuum full t; update t set a = 'c'",
        "begin; alter table t rename a to x; alter table t rename b to a; alter table t rename x to b; commit;"
        "insert into t values (2, 'd', 'e')",
        "cluster t using t_pkey; delete from t where id = 2",
        "alter table t rename id to key; update t set key = 3",
        "alter table t drop a, drop at",
    ):
        table = schema.after(script)["t"]
        assert table["copies"] == 1, (script, table["copy_reason"])


def test_a_busy_table_can_swap_one_column_for_another_with_no_copy(schema):
    schema.begin("create table t (id serial primary key, old text default 'old')")
    is_over = threading.Event()

    def write():
        with schema.database.connect() as writer:
            while not is_over.wait(0.01):
                writer.execute(f"insert into {schema.name}.t default values")

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            eventually(lambda: schema.table()["rows"])
            schema.play("alter table t drop old, add new text default 'fill', alter new set default 'fresh'")
            schema.pipeline.wait()
        finally:
            is_over.set()
    writing.result()
    assert schema.assert_equal()["t"]["copies"] == 1


def test_status_gives_the_reason_for_each_new_copy(schema):
    schema.begin(
        """create type mood as enum ('calm'); create type pair as (a int);
           create table rewritten (id int primary key, n int); insert into rewritten values (1, 1);
           create table rekeyed (id int primary key, n int not null); insert into rekeyed values (1, 1);
           create table labelled (id int primary key, m mood[]); insert into labelled values (1, '{calm}');
           create table nested (id int primary key, p pair); insert into nested values (1, row(1))"""
    )
    tables = schema.after(
        """alter table rewritten alter n type int using n + 1;
           alter table rekeyed drop constraint rekeyed_pkey, add primary key (n);
           alter type mood rename value 'calm' to 'cross'; alter type pair add attribute b int"""
    )
    assert {name: (table["copies"], table["copy_reason"]) for name, table in tables.items()} == {
        "rewritten": (2, "column n was altered while the table was rewritten"),
        "rekeyed": (2, "its key changed"),
        "labelled": (2, "column m has an enum type whose labels changed"),
        "nested": (2, "column p has a composite type that changed"),
    }
    assert "rekeyed: Its newest copy began because its key changed." in schema.pipeline.must("status")


def test_a_large_automatic_copy_waits_for_resync(schema):
    before = schema.begin(
        "create table t (id int primary key, n int); insert into t select g, 1 from generate_series(1, 100000) g"
    )
    schema.play("alter table t alter n type bigint using 2")
    waited = schema.pipeline.settle()
    assert waited.returncode == 1
    assert "since column n changed its type" in waited.stderr and f"tables resync {schema.name}.t" in waited.stderr
    assert DeltaTable(before["t"]["path"]).version() == before["t"]["version"]
    schema.pipeline.must("tables", "resync", f"{schema.name}.t")
    assert schema.assert_equal()["t"]["copies"] == 2


def test_a_dropped_table_keeps_its_lake_table_until_another_takes_its_name(schema):
    path = schema.begin("create table t (id int primary key); insert into t values (1)")["t"]["path"]
    schema.play("drop table t")
    schema.pipeline.wait()
    assert query_lake(path)["id"].to_pylist() == [1]
    assert schema.after(PARTITIONED)["t"]["path"] == path
    assert (
        schema.after("drop table t; create table t (k text primary key); insert into t values ('k')")["t"]["path"]
        == path
    )


def test_a_slow_write_at_the_path_that_a_table_has_left_does_not_speak_for_it(schema):
    tables = schema.begin(
        "create table t (id int primary key); insert into t values (1), (2); create table u (id int primary key)"
    )
    (file,) = Path(tables["t"]["path"]).glob("*.parquet")
    sound, pipe = file.rename(file.with_name("sound")), file.with_name("pipe")
    os.mkfifo(pipe)
    file.symlink_to(pipe)  # whoever opens it waits
    schema.play("begin; delete from t where id = 1; insert into u values (1); commit")
    eventually(lambda: schema.table("u")["rows"])
    schema.play("begin; alter table t rename to old; create table t (id int primary key); commit")
    eventually(lambda: schema.pipeline.tables().get((schema.name, "old"), {}).get("rows") == 1)
    sound.replace(file)
    os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
    assert schema.assert_equal()["old"]["problem"] is None


def test_any_name_stays_text(schema):
    long = "é" * 31
    tables = schema.begin(
        f"""create table "x'; drop table t; --" ("a'b" int primary key, "${{env:HOME}}" text, "%s{{0}}" date, "\\" int);
            create table "{long}" ("{long}" int primary key, "İ" int, "i̇" int, "\u0131" int, "I" int,
                "_partition" int, " " int);
            create table ".." (file int primary key, position int, "_metadata" int, "_change_type" int,
                "_rescued_data" int);
            create table "_delta_log" ("a
b" int primary key)"""
    )
    schema.after(
        f"""insert into "x'; drop table t; --" values (1, 'x', 'infinity', 1);
            insert into "{long}" values (1, 2, 3, 4, 5, 6, 7);
            insert into ".." values (1, 2, 3, 4, 5); insert into "_delta_log" values (1)"""
    )
    schema.after(
        f"""update "x'; drop table t; --" set "\\" = 2; update "{long}" set " " = 0; update ".." set position = 0"""
    )
    folders = {Path(table["path"]).resolve() for table in tables.values()}
    assert len(folders) == 4 and {folder.parent for folder in folders} == {schema.pipeline.lake / schema.name}
