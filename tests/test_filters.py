"""`where`."""

import threading

import pytest

from schemas.errors import UsageError
from tests.support.lake import query_lake
from tests.support.pipeline import eventually

LARGE = "(select string_agg(md5(n || '{}'), '') from generate_series(1, 300) n)"
SHOP = f"""create table t (id int primary key, region text, body text, n int default 0);
           insert into t values (1, 'eu', {LARGE.format(1)}), (2, 'us', {LARGE.format(2)}), (3, null, 'x')"""


def assert_lake_has(schema, condition, columns="id, body, n"):
    schema.assert_verified()
    source = schema.database.run(f"select {columns} from {schema.name}.t where {condition} order by id".encode())
    assert schema.lake(f"select {columns} from t order by id") == source.fetchall()


@pytest.mark.parametrize("identity", ["default", "full"])
def test_rows_leave_and_arrive_whole(schema, identity):
    schema.begin_with(f"{SHOP}; alter table t replica identity {identity}", where="region like 'e%'")
    assert schema.lake("select id from t") == [(1,)]
    for change in (
        "update t set region = case id when 1 then 'us' else 'eu' end",
        "update t set n = 1; insert into t values (4, 'us', 'outside'), (5, 'eu', 'in')",
        "update t set id = id + 10, region = 'eu' where id < 3; update t set id = id + 10 where id > 10",
        "begin; update t set region = 'us' where id = 21; update t set region = 'eu' where id = 21; commit",
        "delete from t where id in (4, 22)",
    ):
        schema.play(change)
        assert_lake_has(schema, "region = 'eu'")
    assert schema.table()["copies"] == 1 and "outside" not in str(schema.events())
    # With the old row, the events are exactly those of the rows that match.
    assert (identity == "full") != any(event["old"] == {"id": 4} for event in schema.events())


def test_it_may_test_a_large_value_that_an_update_leaves_out(schema):
    schema.begin_with(SHOP, where="length(body) > 100 and n < 2")
    for change in (
        "update t set n = n + id",
        "update t set n = 0, id = id + 10",
        "update t set body = 'short' where id = 11",
    ):
        schema.play(change)
        assert_lake_has(schema, "length(body) > 100 and n < 2")
    assert schema.table()["copies"] == 1


def test_the_lake_moves_on_while_rows_keep_entering(schema):
    schema.begin_with(SHOP, where="region = 'eu'")
    is_done = threading.Event()

    def swap():
        other = "case region when 'eu' then 'us' else 'eu' end"
        with schema.database.connect() as connection:
            while not is_done.is_set():
                connection.execute(f"update {schema.name}.t set n = n + 1, region = {other} where id < 3")

    (writer := threading.Thread(target=swap)).start()
    first = schema.table()["version"]
    try:
        eventually(lambda: schema.table()["version"] >= first + 5)
        assert schema.pipeline.verify(f"{schema.name}.t").ok
    finally:
        is_done.set()
        writer.join()
    assert_lake_has(schema, "region = 'eu'")
    for version in range(schema.table()["version"]):
        assert query_lake(schema.path(), "select length(body) as n from t", version).to_pylist() == [{"n": 9600}]


def test_it_follows_renames_and_a_change_takes_effect(schema):
    schema.begin_with(SHOP, where="t.region = 'eu'")
    schema.play("alter table t rename region to zone; alter table t add region text default 'eu'; update t set n = 1")
    assert_lake_has(schema, "zone = 'eu'")
    schema.play("alter table t rename to u; insert into u values (4, 'us'), (5, 'eu'); alter table u rename to t")
    assert_lake_has(schema, "zone = 'eu'")
    assert schema.table()["copies"] == 1
    assert 'where = "id > 1"' in schema.pipeline.must("tables", "set", f"{schema.name}.t", "--where", "id > 1")
    assert_lake_has(schema, "id > 1")
    schema.pipeline.must("tables", "set", f"{schema.name}.t", "--unset", "where")
    assert schema.assert_equal()["t"]["copies"] == 3


def test_it_goes_by_the_types_and_collations_of_the_source(schema):
    schema.begin_with(
        """create type size as enum ('s', 'm', 'l'); create domain price as numeric(6,2);
           create table t (id int primary key, body size, n price, "at%" timestamptz, tags text[], doc jsonb)
               partition by range (id);
           create table low partition of t for values from (0) to (10);
           create table high (doc jsonb, tags text[], "at%" timestamptz, n price, body size, id int primary key);
           alter table t attach partition high for values from (10) to (99)""",
        where=(condition := """body > 's' and n > 9.5 and "at%" < '2030-01-01Z' and 'a' = any(tags) and doc ? 'k'"""),
    )
    schema.play(
        """insert into t select n, (enum_range(null::size))[n % 3 + 1], n, '2029-12-31 23:00Z', '{a}', '{"k": 1}'
           from generate_series(5, 20) n; update t set id = id + 30 where id < 12; update t set n = 10 where id = 35"""
    )
    assert_lake_has(schema, condition, "id, n")
    assert len(schema.lake("select id from t")) == 9


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("regoin = 'eu'", 'column "regoin" does not exist'),
        ("n", "must be type boolean"),
        ("now() > '2020-01-01'", "same answer"),
        ("id in (select 1)", "subquery"),
        ("true; drop table t", "multiple commands"),
        ("t is not null", "no condition on one row"),
    ],
)
def test_a_bad_one_is_refused_before_anything_is_published(schema, condition, cause):
    schema.play(SHOP)
    with pytest.raises(UsageError, match=cause):
        body = {"tables": [f"{schema.name}.t"], "settings": {"where": condition}}
        schema.pipeline.client.request("POST", "/tables/add", body)
    assert (schema.name, "t") not in schema.pipeline.tables()
    assert not schema.database.value("select count(*) from pg_publication_tables where schemaname = %s", [schema.name])


def test_a_row_on_which_it_fails_stops_the_table_and_is_not_shown(schema):
    schema.begin_with("create table t (id int primary key, code text)", where="code::int > 0")
    schema.play("insert into t values (1, 'sesame'), (2, '2')")
    assert "`where` fails on a row (invalid text representation)" in schema.pipeline.settle().stderr
    assert "sesame" not in schema.pipeline.log.read_text()
    schema.configure(where="code ~ '^[0-9]+$'")
    assert_lake_has(schema, "id = 2", "id")
    schema.play("alter table t drop code")
    assert 'column "code" does not exist' in schema.pipeline.settle().stderr


def test_a_new_one_lets_a_first_copy_go_on_that_the_old_one_stopped(schema):
    schema.play("create table t (id int primary key, code text); insert into t values (1, 'x'), (2, '2')")
    schema.configure(where="code::int > 0")
    schema.follow()
    assert "`where` fails on a row" in schema.pipeline.settle().stderr
    assert "fails" not in schema.pipeline.must("tables", "set", f"{schema.name}.t", "--where", "code = '2'")
    assert_lake_has(schema, "id = 2", "id")
