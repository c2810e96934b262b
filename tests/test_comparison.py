"""The comparison behind `verify`, on lake tables that the pipeline wrote.

The tables are written once. A test changes the source in a transaction that it never commits, or a copy of the lake.
"""

import pickle
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from psycopg import sql

from producer.catalog import Catalog
from producer.postgres import connect
from producer.shaping import ShapeBuilder
from producer.subject import Subject
from producer.vetting import Access, vet
from schemas.columns import Shape
from schemas.control_state import load_record
from schemas.settings import Settings
from tests.conftest import Schema
from tests.support.database import Database
from tests.support.lake import query_lake
from tests.test_types import LOOKALIKE_VECTOR
from walbrook.comparison import settling
from walbrook.comparison.compare import compare
from walbrook.comparison.result import Comparison

# A value of each type, and the nearest other one.
EVERYDAY = {
    "boolean": ("t", "f"),
    "smallint": ("-32768", "-32767"),
    "bigint": ("9223372036854775807", "9223372036854775806"),
    "real": ("0.1", "0.10000001"),
    "float8": ("0", "-0"),
    "numeric(38,10)": ("-0.0000000001", "0"),
    "numeric": ("99999999999999999999.50", "99999999999999999999.5000000000000000001"),
    "numeric(50,0)": ("1e45", "1e46"),
    "date": ("9999-12-31", "infinity"),
    "timestamp": ("0001-01-01", "0001-01-01 00:00:00.000001"),
    "timestamptz": ("2031-02-03 04:05:06.7+05:45", "2031-02-03 04:05:06.7+05:46"),
    "bytea": ("\\x00", "\\x"),
    "text": ("", None),
    "varchar": ("é\t\\" * 999 + "a", "é\t\\" * 999 + "b"),
    "bpchar": ("a ", "a"),
    "uuid": ("0" * 32, "0" * 31 + "1"),
    "json": ('{"a": 1}', '{"a":1}'),
    "inet": ("10.0.0.1", "10.0.0.1/31"),
    "interval": ("1 day", "24 hours"),
    "int2vector": ("1 2", "1 3"),
    "size": ("s", "m"),
    "pair": ("(,)", None),
    "price": ("1.50", "NaN"),
    "vector": ("[1,-2.5,3e-07]", "[1,-2.5,1e99]"),
    "counts": ("{1,2}", "[0:1]={1,2}"),
    "int[]": ("{1,2}", "{{1,2}}"),
    "bool[]": ("{}", None),
    "real[]": ("{NaN,-Infinity,NULL}", "{NaN,-Infinity}"),
    "text[]": ('{a,"",NULL}', '{"",a,NULL}'),
    "bytea[]": ('{"",NULL}', "{NULL,NULL}"),
    "timestamptz[]": ("{2030-01-01}", "{infinity}"),
    "price[]": ("{1.5,NULL}", "{1.5,NaN}"),
    "pair[]": ('{"(,)","(1,x)"}', '{NULL,"(1,x)"}'),
    "box[]": ("{(1,1),(0,0);(2,2),(0,0)}", "{(1,1),(0,0)}"),
}
TABLES = r"""
create type size as enum ('s', 'm'); create type pair as (a int, b text);
create domain price as numeric(6,2); create domain counts as int[];
create table everyday (id int primary key, {columns});
insert into everyday values (1, {values}), (3, {values}); insert into everyday values (2);

create table odd ("at %s '\""" date primary key, n numeric, f float8, a text[], _rescued_data text, range int);
insert into odd values ('infinity', 'NaN', 'inf'::float8 - 'inf', '{{{{a}},{{b}}}}', 'x'),
    ('20000-01-01', 1 / 3.0, 1, '[0:0]={{a}}', null), ('9999-12-31', '-Infinity', null, null, null);
create table overridden (amount numeric primary key, code int, at date, exact numeric);
insert into overridden values (0.10000000000000000001, 70000, 'infinity', 2.25), (0.1, 7, '2020-01-01', 1.5);

create table bag (a text, b text); alter table bag replica identity full;
insert into bag values ('x', 'y'), ('x', 'y'), ('x', 'y'), (null, '');
create table bare (); alter table bare replica identity full; insert into bare select from generate_series(1, 3);

create table parted (id text primary key, n int) partition by list (id);
create table first partition of parted for values in ('a', 'b');
create table rest (n int, id text not null); alter table parted attach partition rest default;
insert into parted values ('a', 1), ('b', 2), ('c', 3);

create table many (id int primary key, at date);
insert into many select n, case when n % 2 = 0 then date 'infinity' end from generate_series(1, 9000) n;
"""
OVERRIDES = {"amount": "double", "code": "short", "at": "string", "exact": "decimal(5,1)"}


class Halves:
    """Scans in two page ranges, and counts its scans."""

    def __init__(self, connection):
        self.connection, self.scans = connection, 0

    def scan(self, heap, work):
        self.scans += 1
        return (work(self.connection, sql.SQL(f"ctid {test} '(1,0)'")) for test in (">=", "<"))


def subject_of(connection, schema, name, path, overrides=None):
    def choose(listing):
        return [oid for oid, root in listing.roots.items() if (root.schema, root.name) == (schema, name)]

    reading, lake = Catalog(connection, "none").read(choose), DeltaTable(path)
    (source,) = reading.tables.values()
    key = vet(source, Access("", connection.info.server_version, None)).key
    builder = ShapeBuilder(source, reading.types, key, overrides or {})
    stored = lake.metadata().configuration.get("walbrook.shape")
    shape = load_record(Shape, stored) if stored else builder.build((), {})
    return pickle.loads(pickle.dumps(Subject(source, reading.types, shape, builder.dialect, str(path), lake.version())))


class Bench:
    def __init__(self, connection, schema, paths):
        self.connection = connection
        self.subjects = {
            name: subject_of(connection, schema, name, path, OVERRIDES if name == "overridden" else None)
            for name, path in paths.items()
        }
        self._schema = schema

    def compare(self, name, change="", most_named=10, **instead):
        with self.connection.transaction(force_rollback=True):
            self.connection.execute(f"set local search_path = {self._schema}; {change}; set search_path = pg_catalog")
            scanner = Halves(self.connection)
            result = compare(replace(self.subjects[name], **instead), scanner, most_named, Settings())
        self.scans = scanner.scans
        assert Comparison.model_validate_json(result.model_dump_json()) == result
        return result


def literal(value):
    return sql.Literal(value).as_string()


def counts(result):
    assert result.is_complete
    return result.missing, result.extra, result.changed


def named(result):
    return sorted(
        ((each.kind, *each.key.values(), *(column.column for column in each.columns)) for each in result.differences),
        key=repr,
    )


@pytest.fixture(scope="module")
def bench(shared):
    schema = Schema(shared, "comparison")
    shared.database.run("create schema comparison")
    shared.database.as_admin(LOOKALIKE_VECTOR.replace("public", "comparison"))
    columns = ", ".join(f'"{kind}" {kind}' for kind in EVERYDAY)
    schema.play(TABLES.format(columns=columns, values=", ".join(literal(value) for value, _ in EVERYDAY.values())))
    schema.follow()
    shared.wait()
    # These leave deletion vectors.
    schema.play("update many set id = -id where id in (4, 8500); update everyday set id = 4 where id = 3")
    shared.wait()
    paths = {name: table["path"] for (owner, name), table in shared.tables().items() if owner == schema.name}
    shared.change_tables("remove", "comparison.*")
    with closing(connect(shared.database.dsn)) as connection:
        yield Bench(connection, schema.name, paths)


@pytest.mark.parametrize(("name", "rows"), {"everyday": 3, "bag": 4, "bare": 3, "parted": 3}.items())
def test_everyday_values_match_by_digest_alone(bench, name, rows):
    assert bench.compare(name) == Comparison(source_rows=rows, lake_rows=rows)
    assert bench.scans == len(bench.subjects[name].source.heaps)


@pytest.mark.parametrize("name", ["odd", "overridden", "many"])
def test_odd_values_raise_no_alarm(bench, name):
    assert bench.compare(name).is_equal


@pytest.mark.parametrize("kind", EVERYDAY)
def test_the_least_change_is_named(bench, kind):
    result = bench.compare("everyday", f'update everyday set "{kind}" = {literal(EVERYDAY[kind][1])} where id = 1')
    assert (counts(result), named(result)) == ((0, 0, 1), [("changed", 1, kind)])
    assert len(result.model_dump_json()) < 1500


def test_missing_and_extra_rows(bench):
    result = bench.compare("everyday", "delete from everyday where id < 3; insert into everyday values (9)")
    assert (result.source_rows, result.lake_rows, counts(result)) == (2, 3, (1, 2, 0))
    assert named(result) == [("extra", 1), ("extra", 2), ("missing", 9)]
    assert not result.is_equal


def test_values_that_are_stored_alike_differ_by_their_text(bench):
    result = bench.compare("odd", "update odd set n = 1e131071 where f > 1; update odd set a = '[2:2]={a}' where f = 1")
    assert named(result) == [("changed", "20000-01-01", "a"), ("changed", "infinity", "n")]
    (column,) = next(each.columns for each in result.differences if "20000-01-01" in each.key.values())
    assert column.source == {"stored": ["a"], "rescued": "[2:2]={a}"}
    assert column.lake == {"stored": ["a"], "rescued": "[0:0]={a}"}
    result = bench.compare("overridden", "update overridden set amount = amount + 1e-20 where code > 7")
    assert named(result) == [("extra", "0.10000000000000000001"), ("missing", "0.10000000000000000002")]


def test_a_rescued_text_that_the_source_no_longer_needs(bench):
    result = bench.compare("odd", "update odd set n = round(n, 18) where f = 1; update odd set a = '{a}' where f = 1")
    assert named(result) == [("changed", "20000-01-01", "n", "a")]
    result = bench.compare("many", "update many set at = '9999-12-31' where id = 2")
    assert named(result) == [("changed", 2, "at")]


def test_equal_rows_are_counted_where_there_is_no_key(bench):
    result = bench.compare("bag", "update bag set a = 'xy', b = '' where a = 'x' and ctid > '(0,1)'")
    assert (counts(result), named(result)) == ((2, 2, 0), [("extra", "x", "y"), ("missing", "xy", "")])
    assert [each.count for each in result.differences] == [2, 2]
    assert counts(bench.compare("bare", "insert into bare default values")) == (1, 0, 0)


def test_a_row_belongs_to_its_partition(bench):
    source = bench.subjects["parted"].source
    first, rest = sorted(source.heaps)
    result = bench.compare("parted", "update parted set n = 0 where id = 'c'")
    assert (named(result), result.differences[0].partition) == ([("changed", "c", "n")], rest)
    move = "alter table parted detach partition rest; insert into rest select n, id from first; delete from first"
    found = {(each.kind, each.key["id"], each.partition) for each in bench.compare("parted", move).differences}
    assert found == {("extra", "a", first), ("extra", "b", first), ("missing", "a", rest), ("missing", "b", rest)}


def test_over_the_budget(bench, monkeypatch):
    monkeypatch.setattr(settling, "MOST_ROWS_KEPT", 100)
    assert bench.compare("many").is_equal
    few = bench.compare("many", "update many set at = '20000-01-01' where id = 6; delete from many where id = 7")
    assert (counts(few), named(few)) == ((0, 1, 1), [("changed", 6, "at"), ("extra", 7)])
    every = bench.compare("many", "update many set at = '2000-01-01'")
    assert (every.is_complete, every.missing, every.extra, len(every.differences)) == (False, 0, 0, 10)
    assert 10 <= every.changed < 9000
    assert bench.compare("many", "delete from many", most_named=0).extra == 9000


def test_damaged_data_files(bench, tmp_path):
    path = shutil.copytree(bench.subjects["bag"].path, tmp_path / "bag")
    (file,) = map(Path, DeltaTable(path).file_uris())
    sound = file.read_bytes()
    assert sound.count(b"\x01\0\0\0y") == 1
    file.write_bytes(sound.replace(b"\x01\0\0\0y", b"\x01\0\0\0z"))
    assert not bench.compare("bag", path=str(path)).is_equal
    pq.write_table(pa.table({"a": ["x"]}), file)
    assert not bench.compare("bag", path=str(path)).is_equal
    file.write_bytes(sound[:-9])
    assert bench.compare("bag", path=str(path)).problem == f"The file {file.name} is not the one that was committed."
    file.write_bytes(bytes(len(sound)))
    assert re.search(r"unreadable \(([^:]+: )(?!\1)", bench.compare("bag", path=str(path)).problem)
    file.unlink()
    assert file.name in bench.compare("bag", path=str(path)).problem


def test_a_lake_that_another_program_wrote(bench, tmp_path):
    rows = query_lake(bench.subjects["many"].path, "select * from t where id in (1, 2) order by id")
    rows = rows.set_column(2, "_rescued_data", pa.array([None, '{ "at": "infinity" }']))
    junk = rows[:1].set_column(2, "_rescued_data", pa.array(["junk"]))

    def against(name, *tables):
        write_deltalake(tmp_path / name, pa.concat_tables(tables))
        return bench.compare("many", "delete from many where id not in (1, 2)", path=str(tmp_path / name), version=0)

    assert against("respelt", rows).is_equal
    assert named(against("twice", rows, rows[:1])) == [("extra", 1)]
    assert named(against("junk", junk, rows[1:])) == [("changed", 1, "_rescued_data")]
    assert counts(against("both", junk, junk, rows[1:])) == (0, 1, 1)
    wider = rows.set_column(0, "id", rows["id"].cast(pa.int64()))
    assert "it has id long where id integer belongs" in against("wider", wider).problem


@pytest.mark.parametrize(("encoding", "text"), [("WIN1252", "Ã©"), ("SQL_ASCII", "é"), ("LATIN1", "Ã©")])
def test_server_encodings(services, tmp_path, encoding, text):
    with closing(Database(services.admin_dsn, encoding)) as source, closing(connect(source.dsn)) as connection:
        source.run("create table t (id int primary key, s text, a text[])")
        source.run(f"insert into t select 1, s, array[s] from convert_from('\\xc3a9', '{encoding}') s")

        def against(name, value, element):
            row = {"id": pa.array([1], pa.int32()), "s": [value], "a": [[element]]}
            write_deltalake(tmp_path / name, pa.table(row | {"_rescued_data": pa.nulls(1, pa.string())}))
            return named(
                compare(subject_of(connection, "public", "t", tmp_path / name), Halves(connection), 9, Settings())
            )

        assert against("right", text, text) == []
        assert against("misread", "é", "é") == ([] if text == "é" else [("changed", 1, "s", "a")])
        source.run(f"update t set s = convert_from('\\x81', '{encoding}'), a[1] = convert_from('\\x81', '{encoding}')")
        assert against("invalid", text, text) == [("changed", 1, "s", "a")]
