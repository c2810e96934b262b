"""`target`, shards, `also`, and how a lake table is stored."""

import json
import os
from contextlib import closing
from itertools import pairwise

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable

from schemas.errors import UsageError
from tests.support.database import Database
from tests.support.lake import LakeRows, query_lake
from tests.support.pipeline import eventually
from tests.test_readers import duck
from walbrook import consistent_versions

SHARDS = "".join(
    f"create table t_{n} (id int primary key, v int, old text); insert into t_{n} values (1, {n}, 'o');"
    for n in (1, 2, 3)
)


def files_of(path):
    return pa.table(DeltaTable(path).get_add_actions(flatten=True)).to_pylist()


def test_shards_share_a_table_and_a_resync_replaces_only_its_own(schema):
    schema.begin_with(SHARDS, "t_*", target=f"{schema.name}.t", shard="auto")
    schema.assert_verified("update t_1 set v = 10; delete from t_2; insert into t_2 values (5, 5); truncate t_3")
    assert schema.lake("select _shard, id, v from t order by 1") == [("1", 1, 10), ("2", 5, 5)]
    before = files_of(schema.path())
    schema.pipeline.change_tables("resync", f"{schema.name}.t_2")
    schema.assert_verified()
    assert [file["partition._shard"] for file in files_of(schema.path()) if file not in before] == ["2"]
    assert [schema.table(f"t_{n}")["copies"] for n in (1, 2, 3)] == [1, 2, 1]
    schema.assert_verified("create table t_4 (like t_1 including all); insert into t_4 values (1, 4)")
    schema.assert_verified("alter table t_4 rename to t_5")
    assert pl.read_delta(str(schema.path())).sort("_shard")["_shard"].to_list() == ["1", "2", "5"]
    assert (
        len({each.version for each in consistent_versions(f"{schema.name}.*", url=schema.pipeline.address).tables}) == 1
    )


@pytest.mark.parametrize(
    ("migration", "midway", "columns"),
    [
        (
            "add w int default 7",
            [(1, 1, "o", 7), (1, 2, "o", None)],
            {"id": "integer", "v": "integer", "old": "string", "w": "integer"},
        ),
        ("drop old", [(1, 1, None), (1, 2, "o")], {"id": "integer", "v": "integer"}),
        (
            "rename old to new",
            [(1, 1, "o", None), (1, 2, None, "o")],
            {"id": "integer", "v": "integer", "new": "string"},
        ),
        ("alter id type bigint", [(1, 1, "o"), (1, 2, "o")], {"id": "long", "v": "integer", "old": "string"}),
        (
            "alter v type int[] using array[v]",
            [(1, '["1"]', "o"), (1, "2", "o")],
            {"id": "integer", "v": "array<integer>", "old": "string"},
        ),
    ],
)
def test_a_migration_reaches_them_in_turn(schema, migration, midway, columns):
    schema.begin_with(SHARDS + "drop table t_3", "t_*", target=f"{schema.name}.t", shard=True)
    schema.assert_verified(f"alter table t_1 {migration}")
    schema.assert_verified("update t_1 set v = v; update t_2 set v = v")
    assert [row[:-2] for row in schema.lake("select * from t order by _shard")] == midway
    schema.assert_verified(f"alter table t_2 {migration}")
    assert LakeRows(schema.path()).types == columns


def test_shards_of_two_databases_meet_in_one_table(services, database, new_pipeline, tmp_path):
    section = '[table."public.t"]\ntarget = "all.t"\nshard = "{}"\nmode = "history"\n'
    with closing(Database(services.admin_dsn)) as other:
        for source in (database, other):
            source.run("create table t (id int primary key, v int); insert into t values (1, 0)")
        (tmp_path / "walbrook.toml").write_text(section.format("eu") + "\n")
        pipeline = new_pipeline("t", "--secret-variables", "SHOP").start(env=os.environ | {"SHOP": other.password})
        pipeline.wait()
        config = other.connector_config("t") | {
            "lake_folder": "us",
            "table.t.target": "all.t",
            "table.t.mode": "history",
        }
        with pytest.raises(UsageError, match=r"table\.t\..*`where`.*does not exist"):
            pipeline.client.request(
                "PUT", "/connectors/us/config", config | {"table.t.where": "nope", "table.t.shard": "us"}
            )
        pipeline.client.request("PUT", "/connectors/us/config", config | {"table.t.shard": "eu"})
        eventually(lambda: "shard eu of" in pipeline.cli("status").stdout)
        pipeline.client.request("DELETE", "/connectors/us")
        pipeline.wait()
        pipeline.client.request("PUT", "/connectors/us/config", config | {"table.t.shard": "us"})
        pipeline.wait()
        for _ in range(5):
            for source in (database, other):
                source.run("update t set v = v + 1")
            pipeline.wait()
        rows = query_lake(
            pipeline.lake / "all/t", "select _shard, count(*) as n from t group by 1 order by 1"
        ).to_pylist()
        assert rows == [{"_shard": "eu", "n": 6}, {"_shard": "us", "n": 6}]
        assert all(pipeline.verify(pipeline=name).ok for name in (pipeline.name, "us"))
        assert [each.tables[0].copies for each in pipeline.client.status().pipelines] == [1, 1]
        pipeline.client.request("DELETE", "/connectors/us")


def test_one_table_feeds_several_targets(schema):
    also = {
        f"{schema.name}.odd": {"where": "id % 2 = 1", "exclude": ["v"]},
        f"{schema.name}.log": {"mode": "changelog"},
    }
    schema.begin_with(
        "create table t (id int primary key, v int, hidden int); insert into t values (1, 1), (2, 2)",
        also=also,
        exclude="hidden",
    )
    schema.assert_verified("update t set id = id + 11")
    assert schema.lake("select * from t", "odd") == [(13, None)]
    assert schema.lake("select * from t order by 1") == [(12, 1, None), (13, 2, None)]
    assert schema.lake("select count(*) from t", "log") == [(6,)]
    assert f"{schema.name}.t -> {schema.name}.odd" in schema.pipeline.must("status")
    schema.configure(unset=["also"], target=f"{schema.name}.odd")
    schema.assert_verified("delete from t where id = 12")
    assert schema.lake("select * from t", "odd") == [(13, 2, None)]


@pytest.mark.parametrize(
    ("table", "settings", "cause"),
    [
        ("t_*", {"target": "x.y"}, "would both write x/y"),
        ("t_*", {"target": "x.y", "shard": "same"}, "would both write the shard same"),
        ("t_1", {"shard": "auto"}, "no `target`"),
        ("t_1", {"target": "x.*"}, "no table name"),
        ("t_1", {"partition_by": "v", "types": "v=double"}, "cannot go by v"),
        ("t_1", {"properties": {"delta.columnMapping.mode": "name"}}, "cannot be set"),
        ("t_1", {"commit_interval": -1}, "commit_interval"),
    ],
)
def test_bad_ones_are_refused(schema, table, settings, cause):
    schema.play(SHARDS)
    with pytest.raises(UsageError, match=cause):
        schema.configure(table, **settings)


def test_a_table_that_comes_later_cannot_take_a_target(schema):
    schema.begin_with("create table t (id int primary key); insert into t values (1)", target=f"{schema.name}.u")
    schema.play("create table u (id int primary key); insert into u values (2); insert into t values (3)")
    assert "would both write" in schema.pipeline.settle().stderr
    assert schema.lake("select id from t order by 1", "u") == [(1,), (3,)]
    schema.configure(unset=["target"])
    schema.assert_equal()


def test_every_reader_reads_a_partitioned_table(schema):
    values = ["", None, "a/b c%=é", "x" * 300, "__HIVE_DEFAULT_PARTITION__ "]
    schema.play("create table t (id int primary key, region text, day date, ok bool)")
    with schema.database.connection.cursor() as cursor:
        cursor.executemany(f"insert into {schema.name}.t values (%s, %s, '0001-01-01', true)", list(enumerate(values)))
    schema.begin_with("", partition_by=["region", "day", "ok"])
    schema.assert_verified("update t set id = id + 10, day = 'infinity'; update t set ok = null where id = 10")
    assert DeltaTable(schema.path()).metadata().partition_columns == ["region", "day", "ok"]
    expected = [value or None for value in values]
    assert [region for (region,) in schema.lake("select region from t order by id")] == expected
    assert pl.read_delta(str(schema.path())).sort("id")["region"].to_list() == expected
    assert [
        region
        for (region,) in duck().execute("select region from delta_scan(?) order by id", [str(schema.path())]).fetchall()
    ] == expected
    assert json.loads(schema.lake("select _rescued_data from t where id = 10")[0][0]) == {
        "day": "infinity",
        "region": "",
    }
    schema.assert_verified("alter table t rename region to zone")
    schema.configure(unset=["partition_by"])
    assert schema.assert_equal()["t"]["copies"] == 1


def test_cluster_by_gives_files_ranges_that_do_not_overlap(schema):
    schema.begin_with(
        "create table t (id int primary key, v int);"
        "insert into t select n, n * 7919::int8 % 400000 from generate_series(1, 400000) n",
        cluster_by="v",
    )
    ranges = sorted((file["min.v"], file["max.v"]) for file in files_of(schema.path()))
    assert len(ranges) > 2 and all(earlier[1] < later[0] for earlier, later in pairwise(ranges))
    schema.assert_verified("update t set v = -v where id % 1000 = 0")


def test_properties_and_the_change_data_feed(schema):
    given = {"owner": 'it\'s "us"', "delta.logRetentionDuration": "interval 3 days"}
    schema.begin_with(
        "create table t (id int primary key, v int); insert into t values (1, 1), (2, 2)",
        properties=given,
        change_data_feed=True,
    )
    assert DeltaTable(schema.path()).metadata().configuration.items() >= given.items()
    schema.assert_verified(
        "begin; update t set v = 9 where id = 1; delete from t where id = 2; insert into t values (3, 3); commit"
    )
    schema.assert_verified("insert into t values (4, 4)")
    feed = pa.table(
        DeltaTable(schema.path()).load_cdf(starting_version=1, columns=["id", "v", "_change_type"]).read_all()
    )
    assert sorted(tuple(row.values()) for row in feed.to_pylist()) == [
        *[(1, 1, "update_preimage"), (1, 9, "update_postimage"), (2, 2, "delete"), (3, 3, "insert"), (4, 4, "insert")]
    ]
    schema.configure(unset=["properties", "change_data_feed"])
    schema.assert_equal()
    left = DeltaTable(schema.path()).metadata().configuration
    assert (
        not {"owner", "delta.enableChangeDataFeed"} & left.keys()
        and left["delta.logRetentionDuration"] == "interval 3600 seconds"
    )


def test_commit_interval_holds_changes_back_until_someone_waits(schema):
    schema.begin_with(
        "create table t (id int primary key); create table quick (id int primary key)", commit_interval=3600
    )
    for number in range(1, 5):
        schema.play(f"insert into t values ({number}); insert into quick values ({number})")
        eventually(lambda: schema.table("quick")["rows"] == number)  # noqa: B023
    assert schema.table()["rows"] <= 1
    assert schema.assert_equal()["t"]["rows"] == 4
    schema.play("insert into t values (5); insert into quick values (5)")
    eventually(lambda: schema.table("quick")["rows"] == 5)
    path = schema.path()
    schema.play("drop table t")
    eventually(lambda: len(query_lake(path)) == 5)


def test_a_history_moves_with_its_table_to_another_shard(schema):
    schema.begin_with(SHARDS + "drop table t_3", "t_*", target=f"{schema.name}.t", shard="auto", mode="history")
    schema.assert_verified("update t_2 set v = 20")
    schema.assert_verified("alter table t_2 rename to t_7")
    assert schema.lake("select _shard, v from t order by 1, _lsn") == [("1", 1), ("7", 2), ("7", 20)]


def test_a_rename_does_not_change_which_section_wins(schema):
    schema.play("create table t (id int primary key, v int); insert into t values (1, 1), (2, 2)")
    schema.configure("*", where="id > 0", also={f"{schema.name}.more": {"exclude": ["v"]}})
    schema.begin_with("", where="id > 1", also={f"{schema.name}.more": {"commit_interval": 1}})
    schema.assert_verified("alter table t rename to u; insert into u values (3, 3)")
    assert schema.lake("select * from t order by id", "more") == [(2, None), (3, None)]
