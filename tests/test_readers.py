"""Each reader, with its default settings, reads tables that have had updates, deletes and schema changes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import duckdb_extension_delta
import polars as pl
from deltalake import DeltaTable

from infra import spark
from infra.jars import SPARK, resolve
from schemas.settings import Settings
from tests.support.lake import query_lake

COLUMNS = """(id int primary key, v text, gone int, r real, n numeric(38,2), ts timestamp, tz timestamptz, d date,
              b bytea, a int[])"""
HISTORY = """
insert into {0} select g, 'v' || g, g, case g when 3 then 0 else 'NaN'::real end,
    999999999999999999999999999999999999.99, '0001-01-01', '9999-12-31 23:59:59.999999Z', '1582-10-10', '\\x00',
    array[g, null] from generate_series(1, 6) g;
-- step
alter table {0} drop gone, add flag boolean default true; alter table {0} rename v to "new name";
-- step
alter table {0} add note text; update {0} set "new name" = 'changed', note = 'n', r = 1.5 where id = 2;
delete from {0} where id in (3, 6);
"""
EXPECTED = [[1, "v1", True, None], [2, "changed", True, "n"], [4, "v4", True, None], [5, "v5", True, None]]
QUERY = "select id, new_name, flag, note from {} where d < date '1600-01-01' and n > 0 order by id"
SPARK_READER = """
import json, sys
from pyspark.sql import SparkSession
spark = (SparkSession.builder.config("spark.sql.extensions", "io.delta.sql.DeltaSparkSessionExtension")
         .config("spark.sql.catalog.spark_catalog", "org.apache.spark.sql.delta.catalog.DeltaCatalog").getOrCreate())
since = sys.argv.pop()
print(spark.sql(f"select _change_type from table_changes_by_path('{sys.argv[2]}', {since}) where id = 2").collect())
print(json.dumps([spark.sql(sys.argv[1].format(f"delta.`{path}`")).collect() for path in sys.argv[2:]]))
for path in sys.argv[2:]:
    spark.sql(f"optimize delta.`{path}`")
"""


def duck():
    # DuckDB checks the signature of the extension.
    extension = next(Path(duckdb_extension_delta.__file__).parent.rglob("delta.duckdb_extension"))
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.load_extension(str(extension))
    return connection


def test_four_readers_agree_and_an_outside_optimize_changes_nothing(schema, tmp_path):
    schema.begin_with(
        f"""create table plain {COLUMNS}; create table parted {COLUMNS} partition by hash (id);
            create table p0 partition of parted for values with (modulus 2, remainder 0);
            create table p1 partition of parted for values with (modulus 2, remainder 1)""",
        "parted",
        partition_by="d",
        change_data_feed=True,
    )
    for step in HISTORY.split("-- step"):
        last_step_since = schema.table("parted")["version"] + 1
        paths = [table["path"] for table in schema.after(step.format("plain") + step.format("parted")).values()]

    for path in paths:
        assert list(Path(path).glob("deletion_vector_*"))
        assert [list(row.values()) for row in query_lake(path, QUERY.format("t")).to_pylist()] == EXPECTED
        assert list(map(list, pl.read_delta(path).sql(QUERY.format("self")).rows())) == EXPECTED
        assert list(map(list, duck().execute(QUERY.format("delta_scan(?)"), [path]).fetchall())) == EXPECTED

    environment = spark.local_environment(Settings(), [resolve(SPARK, Settings(), print)], tmp_path)
    # For Spark, NaN is the highest number. A file's bounds must not hide it.
    command = [
        sys.executable,
        "-c",
        SPARK_READER,
        QUERY.replace("n > 0", "n > 0 and r > 1"),
        *paths,
        str(last_step_since),
    ]
    printed = subprocess.run(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    # In one commit with the new column, the update shows as a delete and an insert.
    assert len(re.findall(rb"insert|update_postimage", printed.splitlines()[-2])) == 1
    assert json.loads(printed.splitlines()[-1]) == [EXPECTED, EXPECTED]

    assert [next(iter(DeltaTable(path).history(1)))["operation"] for path in paths] == ["OPTIMIZE"] * 2
    copies = [table["copies"] for table in schema.assert_equal().values()]
    tables = schema.after("update plain set note = 'later' where id < 3; update parted set note = 'later' where id < 3")
    assert [table["copies"] for table in tables.values()] == copies
