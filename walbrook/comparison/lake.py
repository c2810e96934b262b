"""Streams one version of a lake table from its data files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from producer.postgres import first_line
from producer.subject import Subject
from schemas.arrow_rows import Rows, arrow_type
from schemas.columns import Column, ColumnType
from schemas.kernel import Ints
from schemas.names import PARTITION_COLUMN, RESCUED_COLUMN, S3_SCHEME, SHARD_COLUMN
from schemas.policy import Mode
from schemas.settings import Settings
from spark_apply.added_columns import end_column, lake_shape
from spark_apply.draft import Draft
from spark_apply.lake_schema import Field, Form, LakeSchema, common_type
from spark_apply.rows import map_rescued, rescued_of
from spark_apply.s3 import S3
from spark_apply.stored_rows import from_stored
from spark_apply.table_folder import folder_at
from walbrook.comparison import changelog
from walbrook.comparison.resized import resized_files, with_true_sizes
from walbrook.comparison.rows import arrow_schema

_BATCH_BYTES = 8 << 20
_BATCH_VALUES = 1 << 20


class LakeError(Exception):
    """The table differs as a whole."""


@contextmanager
def _reading(damage: str | None = None) -> Iterator[None]:
    """A table with known `damage` is read through links, whose paths would mean nothing to the user."""
    try:
        yield
    except Exception as error:  # the reader's errors share no narrower class
        cause = ": ".join(dict.fromkeys(first_line(error).split(": ")))  # its layers repeat their prefixes
        raise LakeError(damage or f"A file of the lake table is missing or unreadable ({cause}).") from error


class Lake:
    """The rows that it takes one source table to have, under that table's own types."""

    def __init__(self, subject: Subject, settings: Settings, scratch: Path) -> None:
        self._shape, policy = subject.shape, subject.policy
        self._schema = arrow_schema(subject.shape)
        self._keeps_rows = policy.keeps_rows
        self.damage = None
        with _reading():
            options = S3.of(settings).for_deltalake if subject.path.startswith(S3_SCHEME) else None
            self._table = DeltaTable(subject.path, version=subject.version, storage_options=options)
            if resized := resized_files(self._table, folder_at(subject.path, settings)):
                self.damage = f"The file {resized[0]['path']} is not the one that was committed."
            if resized and not options:
                self._table = with_true_sizes(Path(subject.path), subject.version, resized, scratch)
            stored = json.loads(self._table.schema().to_json())
        if resized and options:  # S3 has no links, with which to read it all the same
            raise LakeError(self.damage)
        self._form = _form_in(stored, subject, self._table.metadata().partition_columns)
        tests = [f"{SHARD_COLUMN} = '{policy.shard}'"] * bool(policy.shard)
        tests += [f"{end.name} is null" for end in filter(None, [end_column(self._form.shape)])]
        self._present = " and ".join(tests) or "true"
        self._replayed = self._replay(scratch) if policy.mode is Mode.CHANGELOG else None

    def rows(self, place: int | None = None) -> Iterator[Rows]:
        """Every column, or first the one at `place`."""
        columns = self._shape.columns if place is None else self._shape.columns[place : place + 1]
        for parts, rows in self._read(columns, "true") if self._replayed is None else _rows_of(self._replayed, columns):
            leaves = [pa.array(parts)] * self._shape.partitioned
            yield pa.record_batch([*rows.columns, *leaves], schema=self._schema) if place is None else rows

    def _replay(self, scratch: Path) -> Draft:
        def query(text: str) -> pa.Table:
            with _reading(self.damage):
                whole = f"with t as (select * from log where {self._present}) {text}"
                return pa.table(QueryBuilder().register("log", self._table).execute(whole).read_all())

        read = partial(self._read, (*self._shape.columns, *changelog.COLUMNS))
        row_bytes = max((rows.nbytes // len(rows) for _, rows in islice(read("true"), 8)), default=1)
        return changelog.replayed(self._shape, read, query, row_bytes, scratch)

    def _read(self, columns: tuple[Column, ...], condition: str) -> Iterator[tuple[Ints, Rows]]:
        fields = [self._form.field_of[column.id] for column in columns]
        names = [*(field.name for field in fields), RESCUED_COLUMN, *[PARTITION_COLUMN] * self._shape.partitioned]
        chosen = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
        settings = {
            # More partitions would each read ahead.
            "datafusion.execution.target_partitions": "1",
            "datafusion.execution.batch_size": str(min(8192, _BATCH_VALUES // len(names))),
        }
        with _reading(self.damage):
            query = QueryBuilder(settings).register("t", self._table)
            for batch in map(
                pa.record_batch, query.execute(f"select {chosen} from t where {self._present} and {condition}")
            ):
                ends = np.cumsum(sum(map(_viewed_bytes, batch.columns))) // _BATCH_BYTES
                starts = np.flatnonzero(np.diff(ends, prepend=-1))
                for start, end in pairwise([*starts, len(batch)]):
                    stored = batch[start:end]
                    values = [
                        *(stored[field.name].cast(arrow_type(field.type)) for field in fields),
                        stored[RESCUED_COLUMN],
                    ]
                    parts = np.zeros(len(stored), np.int64)
                    if self._shape.partitioned:
                        parts = stored[PARTITION_COLUMN].cast(pa.int64()).fill_null(0).to_numpy()
                    yield parts, self._of_source(from_stored(values, self._form, columns), columns)

    def _of_source(self, rows: Rows, columns: tuple[Column, ...]) -> Rows:
        """A table that keeps rows also keeps the rescued texts of columns that are gone."""
        if not self._keeps_rows or rescued_of(rows).null_count == len(rows):
            return rows
        names = {column.name for column in self._shape.columns}
        texts = map_rescued(
            rescued_of(rows), lambda each: {n: t for n, t in each.items() if n in names or not n.startswith("_was_")}
        )
        return rows.set_column(len(columns), RESCUED_COLUMN, texts)


def _rows_of(draft: Draft, columns: tuple[Column, ...]) -> Iterator[tuple[Ints, Rows]]:
    for file in draft.files:
        for rows in draft.rows_at(file, columns, draft.positions(file)):
            yield np.full(len(rows), file.part or 0), rows


def _form_in(stored: dict[str, Any], subject: Subject, partition_by: list[str]) -> Form:
    """Raises an error unless the lake table has the columns that it should."""
    policy = subject.policy
    schema = LakeSchema({policy.shard: lake_shape(subject.shape, policy)}, policy.storage)
    form, found = schema.form(policy.shard), {field["name"].casefold(): _field(field) for field in stored["fields"]}
    wanted = list(map(_field, schema.in_delta["fields"]))
    have: list[Field | None] = [each for each in found.values() if each in wanted or not each.name.startswith("_was_")]
    if policy.shard:  # it has other shards' columns too, and perhaps wider types
        shared = ((each, found.get(each.name.casefold())) for each in wanted)
        have = [own if other and common_type(other.type, own.type) == other.type else other for own, other in shared]
    for ours, theirs in zip_longest(wanted, have):
        if ours != theirs:
            has, belongs = (f"{each.name} {each.type}" if each else "nothing" for each in (theirs, ours))
            raise LakeError(f"The lake table's columns differ: it has {has} where {belongs} belongs.")
    return replace(
        form, fields=tuple(found[each.name.casefold()] for each in form.fields), partition_by=tuple(partition_by)
    )


def _field(field: dict[str, Any]) -> Field:
    kind = field["type"]
    with _reading():
        return Field(
            field["name"], ColumnType.parse(kind if isinstance(kind, str) else f"array<{kind['elementType']}>")
        )


def _viewed_bytes(values: pa.Array) -> Ints:
    """By row. Views of one long value cost nothing until they are copied out."""
    if pa.types.is_list(values.type):
        ends: Ints = np.append(0, np.cumsum(_viewed_bytes(values.values)))[values.offsets.to_numpy()]
        return np.diff(ends)
    if len(values) and values.type in (pa.string_view(), pa.binary_view()):
        return np.frombuffer(values.buffers()[1], np.int32)[::4][values.offset :][: len(values)].astype(np.int64)
    return np.zeros(len(values), np.int64)
