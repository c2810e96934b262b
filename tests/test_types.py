"""The type map, overrides and server encodings, against a real server."""

import json
from contextlib import closing

from tests.support.database import Database
from tests.support.lake import LakeRows, query_lake
from tests.support.pipeline import eventually

TYPE_MAP = {
    "boolean": "boolean",
    "smallint": "short",
    "integer": "integer",
    "bigint": "long",
    "real": "float",
    "double precision": "double",
    "numeric(12,2)": "decimal(12,2)",
    "numeric(38,0)": "decimal(38,0)",
    "numeric(39,0)": "string",
    "numeric": "decimal(38,18)",
    "date": "date",
    "timestamp(3)": "timestamp_ntz",
    "timestamptz": "timestamp",
    "bytea": "binary",
    "price": "decimal(6,2)",
    "price[]": "array<decimal(6,2)>",
    "counts": "array<integer>",
    "uuid[]": "array<string>",
    **dict.fromkeys(
        ["text", "char(3)", "uuid", "json", "time", "interval", "int4range", "oid", "int2vector"], "string"
    ),
}
# For a server without pgvector: a base type with its name and its text form.
LOOKALIKE_VECTOR = """
set search_path = public; create type vector;
create function vector_in(cstring) returns vector language internal immutable strict as 'textin';
create function vector_out(vector) returns cstring language internal immutable strict as 'textout';
create type vector (input = vector_in, output = vector_out, like = text);
"""


def test_the_type_map(schema):
    columns = ", ".join(f'"{kind}" {kind}' for kind in TYPE_MAP)
    tables = schema.begin(
        f"""create domain price as numeric(6,2); create domain counts as int[];
            create table t ({columns}); alter table t replica identity full; insert into t default values"""
    )
    assert LakeRows(tables["t"]["path"]).types == TYPE_MAP


def test_keys_that_clamp_alike_stay_apart_under_updates(schema):
    schema.begin(
        """create table t (at date primary key, n numeric(4,1), big text); alter table t alter big set storage external;
           insert into t values ('infinity', 'NaN', repeat('a', 9000)),
               ('20000-01-01', 1, null), ('9999-12-31', 2, null)"""
    )
    tables = schema.after(
        """update t set n = 3 where at = '20000-01-01'; update t set at = '30000-01-01' where at = 'infinity';
           delete from t where at = '9999-12-31'; insert into t values ('infinity', 4, null)"""
    )
    assert {"at": "30000-01-01", "n": "NaN"} in LakeRows(tables["t"]["path"]).rescued
    assert tables["t"]["rescued_values"] >= 3


def test_overrides_hold_in_the_copy_and_the_stream(schema):
    schema.play(
        """create table overridden (amount numeric primary key, code int, at date, exact numeric);
           insert into overridden values (0.10000000000000000001, 7, 'infinity', 1.5)"""
    )
    schema.follow()
    schema.pipeline.wait()
    schema.play(
        "insert into overridden values (0.1, 70000, '2020-01-01', 1e9); "
        "update overridden set exact = 2.25 where code = 7"
    )
    schema.pipeline.wait()
    path = schema.table("overridden")["path"]
    assert LakeRows(path).types == {"amount": "double", "code": "short", "at": "string", "exact": "decimal(5,1)"}
    rows = query_lake(
        path, "select amount, code, at, cast(exact as varchar) as exact, _rescued_data from t order by code"
    )
    assert [[*values, json.loads(rescued)] for *values, rescued in map(dict.values, rows.to_pylist())] == [
        [0.1, 7, "infinity", "2.3", {"amount": "0.10000000000000000001", "exact": "2.25"}],
        [0.1, 32767, "2020-01-01", "9999.9", {"amount": "0.1", "code": "70000", "exact": "1000000000"}],
    ]


def test_an_override_follows_a_rename_and_without_it_the_exact_values_are_back(schema):
    table = "create table t (id int primary key, exact numeric); insert into t values (1, 2.25)"
    schema.begin_with(table, types={"exact": "decimal(5,1)"})
    schema.assert_verified("alter table t rename exact to free")
    assert LakeRows(schema.path()).types["free"] == "decimal(5,1)"
    schema.configure(unset=["types"])
    path = schema.assert_equal()["t"]["path"]
    assert (LakeRows(path).types["free"], LakeRows(path).rescued) == ("decimal(38,18)", [{}])


def test_pgvector_is_an_array_of_floats(schema):
    has_pgvector = schema.database.value("select count(*) from pg_available_extensions where name = 'vector'")
    schema.database.as_admin("create extension vector schema public" if has_pgvector else LOOKALIKE_VECTOR)
    schema.begin("create table t (id int primary key, v vector); insert into t values (1, '[1,-2.5,3e-7]'), (2, null)")
    path = schema.after("insert into t values (3, '[0,0,1]'); update t set id = 4 where id = 1")["t"]["path"]
    assert LakeRows(path).types["v"] == "array<float>"
    assert query_lake(path, "select v from t where id = 3").to_pylist() == [{"v": [0, 0, 1]}]


def test_server_encodings(services, new_pipeline):
    """The producer alone: past it, all text is UTF-8."""
    cases = {"LATIN1": ("Zoë", None), "EUC_JP": ("東京", None), "WIN1252": ("€ë", "c381"), "SQL_ASCII": ("東ë", "41e9")}
    for encoding, (text, odd) in cases.items():
        with closing(Database(services.admin_dsn, encoding)) as source:
            source.run(f'create table "{text}" ("{text}" text primary key, a text[])')
            rows = f"""insert into "{text}" values ('{text}', array['{text}'])"""
            if odd:
                rows += f", (convert_from('\\x{odd}', '{encoding}'), null)"
            source.run(rows)
            with closing(new_pipeline("public.*", source=source).start("produce")) as pipeline:
                table = eventually(lambda: next((t for t in pipeline.tables().values() if t["copies"]), None))
                assert table["copying"]["rows"] == (2 if odd else 1)
                source.run(f'delete from "{text}"; {rows}')
                events = pipeline.must("tail", "--json", "--from-start", "--limit", 4 if odd else 2).splitlines()
                inserted = [event["new"] for event in map(json.loads, events) if event["op"] == "insert"]
                assert inserted == [{text: text, "a": [text]}, *([{text: f"\\x{odd}", "a": None}] if odd else [])]
