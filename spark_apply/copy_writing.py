"""Writes Arrow rows as a lake table's data files, with the statistics that Delta's own writer would give them."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pyspark

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.names import PARTITION_COLUMN
from spark_apply.data_files import ROWS_PER_FILE, DataFile

_MOST_WAITING_BYTES = 256 << 20
_INDEXED_COLUMNS = 32
_LONGEST_BOUND = 32
_LAST_CHARACTER = chr(0x10FFFF)
# Without it, older Sparks refuse dates before 1582 as being of an unknown calendar.
_WRITTEN_BY = {"org.apache.spark.version": pyspark.__version__}


def write_files(folder: Path, shape: Shape, batches: Iterable[tuple[int, Rows]]) -> Iterator[DataFile]:
    waiting, count, size = defaultdict[int, list[Rows]](list), 0, 0

    def written() -> Iterator[DataFile]:
        while waiting:
            part, rows = waiting.popitem()
            yield _write(folder, part if shape.partitioned else None, pa.Table.from_batches(rows))

    for part, rows in batches:
        if count + len(rows) > ROWS_PER_FILE or size > _MOST_WAITING_BYTES:
            yield from written()
            count = size = 0
        waiting[part].append(rows)
        count, size = count + len(rows), size + rows.get_total_buffer_size()
    yield from written()


def _write(folder: Path, part: int | None, rows: pa.Table) -> DataFile:
    partition = {} if part is None else {PARTITION_COLUMN: str(part)}
    name = Path(*map("=".join, partition.items()), f"part-{uuid.uuid4()}.snappy.parquet")
    (folder / name).parent.mkdir(exist_ok=True)
    with (folder / name).open("xb") as file:
        options = {"store_schema": False, "store_decimal_as_integer": True}
        with pq.ParquetWriter(file, rows.schema, compression="snappy", **options) as writer:
            writer.add_key_value_metadata(_WRITTEN_BY)
            writer.write_table(rows)
    status = (folder / name).stat()
    add = {"path": str(name), "partitionValues": partition, "size": status.st_size, "dataChange": True}
    return DataFile(json.dumps({"add": add | {"modificationTime": int(1000 * status.st_mtime), "stats": _stats(rows)}}))


def _stats(rows: pa.Table) -> str:
    """Put together as text, since `json` cannot write a decimal exactly."""

    def as_object(members: Iterable[tuple[str, object]]) -> str:
        return "{" + ",".join(f"{json.dumps(name)}:{text}" for name, text in members) + "}"

    indexed = {name: rows[name] for name in rows.column_names[:_INDEXED_COLUMNS]}
    bounds = {name: pair for name, values in indexed.items() if (pair := _bounds(values))}
    members = {
        "numRecords": len(rows),
        "minValues": as_object((name, lowest) for name, (lowest, _) in bounds.items()),
        "maxValues": as_object((name, highest) for name, (_, highest) in bounds.items()),
        "nullCount": as_object((name, values.null_count) for name, values in indexed.items()),
        "tightBounds": "true",
    }
    return as_object(members.items())


def _bounds(values: pa.ChunkedArray) -> tuple[str, str] | None:
    """The lowest and highest value in JSON, or None where readers must not go by them."""
    kind = values.type
    if values.null_count == len(values) or pa.types.is_list(kind) or kind in (pa.bool_(), pa.large_binary()):
        return None
    if pa.types.is_floating(kind) and not pc.all(pc.is_finite(values)).as_py():
        return None
    lowest, highest = (each.as_py() for each in pc.min_max(values).values())
    if pa.types.is_large_string(kind):
        lowest, highest, rest = lowest[:_LONGEST_BOUND], highest[:_LONGEST_BOUND], highest[_LONGEST_BOUND:][:1]
        if rest == _LAST_CHARACTER:
            return None
        return json.dumps(lowest), json.dumps(highest + _LAST_CHARACTER * len(rest))
    if pa.types.is_timestamp(kind):  # readers allow for the microseconds that are cut off
        lowest, highest = (each.isoformat("T", "milliseconds").replace("+00:00", "Z") for each in (lowest, highest))
    if pa.types.is_temporal(kind):
        return f'"{lowest}"', f'"{highest}"'
    return (f"{lowest:f}", f"{highest:f}") if pa.types.is_decimal(kind) else (str(lowest), str(highest))
