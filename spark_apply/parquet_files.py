"""Writes and reads a lake table's data files."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pyspark

from schemas.arrow_rows import Rows, stored_schema
from schemas.columns import Column, Shape
from schemas.kernel import Ints
from schemas.names import PARTITION_COLUMN, RESCUED_COLUMN
from spark_apply.data_files import ARROW_BYTES_PER_FILE, ARROW_BYTES_TAG, ROWS_PER_FILE, DataFile
from spark_apply.file_statistics import dump_statistics, statistics_of
from spark_apply.lake_schema import field_names
from spark_apply.table_folder import TableFolder

_ROW_GROUP_BYTES = 48 << 20
_WRITING = {"compression": "snappy", "write_page_checksum": True, "store_decimal_as_integer": True}
# Without it, older Sparks refuse dates before 1582 as being of an unknown calendar.
_WRITTEN_BY = {"org.apache.spark.version": pyspark.__version__}
_READING = {
    "page_checksum_verification": True,
    "binary_type": pa.large_binary(),
    "coerce_int96_timestamp_unit": "us",  # which an outside OPTIMIZE may write
    "buffer_size": 1 << 20,
    "pre_buffer": False,
}


def write_files(folder: TableFolder, batches: Iterable[tuple[int | None, Rows]]) -> Iterator[DataFile]:
    """Each batch comes with its part, or None in a table that is not partitioned."""
    waiting, count, size = defaultdict[int | None, list[Rows]](list), 0, 0

    def written() -> Iterator[DataFile]:
        while waiting:
            part, rows = waiting.popitem()
            yield _write(folder, part, pa.Table.from_batches(rows))

    for part, rows in batches:
        if count + len(rows) > ROWS_PER_FILE or size > ARROW_BYTES_PER_FILE:
            yield from written()
            count = size = 0
        if len(rows):
            waiting[part].append(rows)
            count, size = count + len(rows), size + rows.nbytes
    yield from written()


def _write(folder: TableFolder, part: int | None, rows: pa.Table) -> DataFile:
    partition = {} if part is None else {PARTITION_COLUMN: str(part)}
    name = "/".join([*map("=".join, partition.items()), f"part-{uuid.uuid4()}.snappy.parquet"])
    row_bytes = rows.nbytes // len(rows) + 1
    # A page may end only between the writer's batches.
    options = _WRITING | {"store_schema": False, "write_batch_size": min(1024, (1 << 20) // row_bytes + 1)}
    # Parquet's bounds leave NaN out, and Spark, for which it is the highest number, would skip such rows.
    options["write_statistics"] = [column for column in rows.column_names if not _has_nan(rows[column])]
    with folder.create(name) as file:
        with pq.ParquetWriter(file, rows.schema, **options) as writer:
            writer.add_key_value_metadata(_WRITTEN_BY)
            writer.write_table(rows, _ROW_GROUP_BYTES // row_bytes + 1)
        size = file.tell()
    add = {"path": name, "partitionValues": partition, "size": size, "dataChange": True}
    add |= {"modificationTime": int(1000 * time.time()), "stats": dump_statistics(statistics_of(rows))}
    return DataFile(json.dumps({"add": add | {"tags": {ARROW_BYTES_TAG: str(rows.nbytes)}}}))


def _has_nan(values: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py())


def read_file(
    folder: TableFolder, path: str, shape: Shape, columns: tuple[Column, ...], at_once: int, around: Ints | None = None
) -> Iterator[tuple[int, Rows]]:
    """Batches, each with its first row's position. Row groups that have none of the positions `around` are skipped."""
    name_of = dict(zip(shape.columns, field_names(shape), strict=True))
    names, schema = [*map(name_of.__getitem__, columns), RESCUED_COLUMN], stored_schema(columns)
    with folder.open(path) as source, pq.ParquetFile(source, **_READING) as file:
        # Columns that were added since are NULL.
        stored, end = set(file.schema_arrow.names), 0
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            if around is not None and around.searchsorted(start) == around.searchsorted(end):
                continue
            for batch in file.iter_batches(at_once, [group], names, use_threads=False):
                values = (
                    batch[name].cast(kind) if name in stored else pa.nulls(len(batch), kind)
                    for name, kind in zip(names, schema.types, strict=True)
                )
                yield start, pa.record_batch(list(values), schema=schema)
                start += len(batch)
