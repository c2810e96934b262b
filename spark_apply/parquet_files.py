"""Writes and reads a lake table's data files."""

import json
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from schemas.arrow_rows import Rows, arrow_type
from schemas.columns import Column
from schemas.kernel import Ints
from schemas.names import PARTITION_COLUMN, RESCUED_COLUMN, SHARD_COLUMN, short_hash
from schemas.problems import Code, Problem
from spark_apply.added_columns import end_column
from spark_apply.data_files import (
    ARROW_BYTES_PER_FILE,
    ARROW_BYTES_TAG,
    FILES_PER_SORT,
    ROWS_PER_FILE,
    SORTED_TAG,
    DataFile,
)
from spark_apply.file_statistics import dump_statistics, statistics_of
from spark_apply.lake_schema import Form
from spark_apply.stored_rows import from_stored
from spark_apply.table_folder import TableFolder

type _Partition = dict[str, str | None]

MOST_PARTITIONS = 10_000
_LONGEST_FOLDER = 200
_ROW_GROUP_BYTES = 48 << 20
_WRITING = {"compression": "snappy", "write_page_checksum": True, "store_decimal_as_integer": True}
# Without it, older Sparks refuse dates before 1582 as being of an unknown calendar.
_WRITTEN_BY = {"org.apache.spark.version": "4.3.0"}
_READING = {
    "page_checksum_verification": True,
    "binary_type": pa.large_binary(),
    "coerce_int96_timestamp_unit": "us",  # which an outside OPTIMIZE may write
    "buffer_size": 1 << 20,
    "pre_buffer": False,
}


def write_files(
    folder: TableFolder, form: Form, batches: Iterable[tuple[int | None, Rows]], within: str = ""
) -> Iterator[DataFile]:
    """Each batch is as `to_stored` gives it, and comes with its part, or None in a table that is not partitioned."""
    waiting, count, size = defaultdict[int | None, list[Rows]](list), 0, 0

    def written() -> Iterator[DataFile]:
        while waiting:
            part, batches = waiting.popitem()
            for partition, rows in _by_partition(pa.Table.from_batches(batches), form, part):
                slices = _clustered(rows, form)
                yield from (_write(folder, within, form, partition, each, len(slices) > 1) for each in slices)

    for part, rows in batches:
        if count + len(rows) > ROWS_PER_FILE or size > ARROW_BYTES_PER_FILE:
            yield from written()
            count = size = 0
        if len(rows):
            waiting[part].append(rows)
            count, size = count + len(rows), size + rows.nbytes
    yield from written()


def _by_partition(rows: pa.Table, form: Form, part: int | None) -> Iterator[tuple[_Partition, pa.Table]]:
    known = {SHARD_COLUMN: form.shard or None, PARTITION_COLUMN: None if part is None else str(part)}
    partition = {name: known.get(name) for name in form.partition_by}
    if not (names := [name for name in form.partition_by if name in rows.column_names]):
        yield partition, rows
        return
    texts = {str(place): rows[name].cast(pa.large_string()) for place, name in enumerate(names)}
    groups = pa.table(texts | {"row": np.arange(len(rows))}).group_by(list(texts), use_threads=False)
    found, rest = groups.aggregate([("row", "list")]), rows.drop_columns(names).combine_chunks()
    if len(found) > MOST_PARTITIONS:
        cause = f"partition_by gives {len(found):,} partitions in one batch, over the limit of {MOST_PARTITIONS:,}"
        raise Problem(Code.SETTING_UNFIT, cause, "choose columns with fewer values, or use cluster_by.").error()
    for values, places in zip(found.select(list(texts)).to_pylist(), found["row_list"], strict=True):
        yield partition | dict(zip(names, values.values(), strict=True)), rest.take(places.values)


def _clustered(rows: pa.Table, form: Form) -> list[pa.Table]:
    if not (names := [name for name in form.cluster_by if name in rows.column_names]):
        return [rows]
    share = max(len(rows) / ROWS_PER_FILE, rows.nbytes / ARROW_BYTES_PER_FILE)
    order = pc.sort_indices(rows, [(name, "ascending") for name in names])
    size, rows = math.ceil(len(rows) / max(1, round(share * FILES_PER_SORT))), rows.combine_chunks()
    return [rows.take(order[start : start + size]) for start in range(0, len(rows), size)]


def _folder_name(name: str, value: str | None) -> str:
    """As Hive's. Readers go by the log, so one that is too long for a disk can be cut."""
    text = f"{quote(name, safe='')}={'__HIVE_DEFAULT_PARTITION__' if value is None else quote(value, safe='')}"
    return text if len(text) <= _LONGEST_FOLDER else f"{quote(name[:16], safe='')}={short_hash(text)}"


def _write(
    folder: TableFolder, within: str, form: Form, partition: _Partition, rows: pa.Table, is_slice: bool
) -> DataFile:
    folders = "".join(f"{_folder_name(*pair)}/" for pair in partition.items())
    name = f"{within}{folders}part-{uuid.uuid4()}.snappy.parquet"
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
    telling = {*form.cluster_by, *(end.name for end in filter(None, [end_column(form.shape)]))}
    stats = dump_statistics(statistics_of(rows, telling.intersection(rows.column_names)))
    add = {"path": quote(name, safe="/="), "partitionValues": partition, "size": size, "dataChange": True}
    tags = {ARROW_BYTES_TAG: str(rows.nbytes)} | ({SORTED_TAG: "true"} if is_slice else {})
    return DataFile(
        json.dumps({"add": add | {"modificationTime": int(1000 * time.time()), "stats": stats, "tags": tags}})
    )


def _has_nan(values: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py())


def read_file(
    folder: TableFolder,
    file: DataFile,
    form: Form,
    columns: tuple[Column, ...],
    at_once: int,
    around: Ints | None = None,
) -> Iterator[tuple[int, Rows]]:
    """Batches, each with its first row's position. Row groups that have none of the positions `around` are skipped."""
    types = {field.name: arrow_type(field.type) for column in columns for field in [form.field_of[column.id]]}
    types[RESCUED_COLUMN] = pa.large_string()
    with folder.open(file.path) as source, pq.ParquetFile(source, **_READING) as parquet:
        stored, end = set(parquet.schema_arrow.names), 0
        # Columns that were added since are NULL.
        constants = {name: pa.scalar(file.partition.get(name) or None, pa.string()) for name in types.keys() - stored}
        for group in range(parquet.num_row_groups):
            start, end = end, end + parquet.metadata.row_group(group).num_rows
            if around is not None and around.searchsorted(start) == around.searchsorted(end):
                continue
            for batch in parquet.iter_batches(at_once, [group], list(types), use_threads=False):
                values = [
                    batch[name].cast(kind) if name in stored else _repeated(constants[name], kind, len(batch))
                    for name, kind in types.items()
                ]
                yield start, from_stored(values, form, columns)
                start += len(batch)


def _repeated(text: pa.Scalar, kind: pa.DataType, count: int) -> pa.Array:
    return pa.repeat(text.cast(kind), count) if text.is_valid else pa.nulls(count, kind)
