"""Readers skip files by their statistics, so a copy's must say what Delta's own writer would."""

import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from schemas.columns import Shape
from spark_apply.compaction import worth_merging
from spark_apply.data_files import ARROW_BYTES_PER_FILE, ARROW_BYTES_TAG, ROWS_PER_FILE, DataFile
from spark_apply.lake_schema import Form
from spark_apply.parquet_files import write_files
from spark_apply.table_folder import DiskFolder

COLUMNS = """(id bigint primary key, s smallint, r real, f float8, n numeric(38,10), m numeric(5,2), d date,
              ts timestamp, tz timestamptz, v text, nothing int, b bytea, a int[], "é x" text)"""
ROWS = """(9007199254740993, -3, 0.1, 1e300, 9999999999999999999999999999.9999999999, 0, '0001-01-01', '0001-01-01',
           '9999-12-31 23:59:59.999999Z', 'a"\\', null, '\\x00', '{1}', U&'\\FFFD'),
          (-1, null, -2.5, 5e-324, 0.0000000001, -999.99, '2024-02-29', '2024-01-01 00:00:00.123999',
           '1969-12-31 23:59:59.0009Z', '', null, null, null, '🐘')"""


def stats_of(table):
    lines = (line for path in Path(table["path"]).glob("_delta_log/*.json") for line in path.read_text().splitlines())
    (added,) = (action["add"] for action in map(json.loads, lines) if "add" in action)
    stats = json.loads(added["stats"], parse_float=Decimal)
    for side in ("minValues", "maxValues"):  # the two print floats differently
        stats[side] |= {"r": pa.scalar(float(stats[side]["r"]), pa.float32()).as_py(), "f": float(stats[side]["f"])}
    return stats


def test_a_copy_has_the_statistics_of_the_same_rows_streamed(schema):
    schema.begin(f"create table copied {COLUMNS}; create table streamed {COLUMNS}; insert into copied values {ROWS}")
    tables = schema.after("insert into streamed select * from copied")
    assert stats_of(tables["copied"]) == stats_of(tables["streamed"])


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        ([1.0, float("nan")], [None, None]),
        ([1.0, float("inf")], [None, None]),
        (["a" * 40, "é" * 40], ["a" * 32, "é" * 32 + "\U0010ffff"]),
        (["a", "z" * 32 + "\U0010ffff" * 2], [None, None]),
    ],
)
def test_bounds_enclose_every_value_or_are_left_out(tmp_path, values, bounds):
    column = pa.array(values, pa.large_string() if isinstance(values[0], str) else None)
    (file,) = write_files(
        DiskFolder(str(tmp_path)), Form.plain(Shape((), ())), [(None, pa.record_batch({"v": column}))]
    )
    stats = json.loads(json.loads(file.action)["add"]["stats"])
    assert [stats[side].get("v") for side in ("minValues", "maxValues")] == bounds


@pytest.mark.parametrize(
    ("rows", "arrow_bytes", "merged"),
    [(ROWS_PER_FILE, 8 << 20, 0), (1000, ARROW_BYTES_PER_FILE, 0), (1000, 8 << 20, 20)],
)
def test_small_files_are_merged_unless_they_are_full(rows, arrow_bytes, merged):
    add = {"size": 4 << 20, "partitionValues": {}, "stats": json.dumps({"numRecords": rows})}
    add["tags"] = {ARROW_BYTES_TAG: str(arrow_bytes)}
    assert len(worth_merging([DataFile(json.dumps({"add": add | {"path": str(n)}})) for n in range(20)])) == merged


@pytest.mark.parametrize(
    ("found", "kept"),
    [
        (["1102.crc"], []),
        (["1102.crc", "1102.json"], []),
        (["0.json", "0.crc", "1.crc"], ["0.crc", "0.json"]),
        (["7.checkpoint.parquet", "7.json", "8.json"], ["7.checkpoint.parquet", "7.json", "8.json"]),
    ],
)
def test_what_is_left_of_a_deleted_log_is_cleared_away(tmp_path, found, kept):
    def padded(names):
        return [f"{int(version):020}.{suffix}" for version, _, suffix in (name.partition(".") for name in names)]

    (log := tmp_path / "_delta_log").mkdir()
    for name in padded(found):
        (log / name).write_text("{}")
    DiskFolder(str(tmp_path)).mend_log()
    assert sorted(path.name for path in log.glob("*")) == padded(kept)
