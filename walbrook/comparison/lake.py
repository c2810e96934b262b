"""Streams one version of a lake table from its data files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from producer.postgres import first_line
from producer.subject import Subject
from schemas.arrow_rows import Rows
from schemas.kernel import Ints
from schemas.names import S3_SCHEME
from schemas.settings import Settings
from spark_apply.lake_schema import delta_schema
from spark_apply.s3 import S3
from spark_apply.table_folder import folder_at
from walbrook.comparison.resized import resized_files, with_true_sizes
from walbrook.comparison.rows import arrow_schema

_BATCH_BYTES = 8 << 20
_BATCH_VALUES = 1 << 20


class LakeError(Exception):
    """The table differs as a whole."""


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the reader's errors share no narrower class
        raise LakeError(f"A file of the lake table is missing or unreadable ({first_line(error)}).") from error


class Lake:
    def __init__(self, subject: Subject, settings: Settings, scratch: Path) -> None:
        self._schema = arrow_schema(subject.shape)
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
        for found, wanted in zip_longest(_columns(stored), _columns(delta_schema(subject.shape)), fillvalue="nothing"):
            if found != wanted:
                raise LakeError(f"The lake table's columns differ: it has {found} where {wanted} belongs.")

    def rows(self, place: int | None = None) -> Iterator[Rows]:
        """Every column, or just the one at `place`."""
        schema = self._schema if place is None else pa.schema([self._schema.field(place)])
        columns = "*" if place is None else '"' + schema.names[0].replace('"', '""') + '"'
        settings = {
            # More partitions would each read ahead.
            "datafusion.execution.target_partitions": "1",
            "datafusion.execution.batch_size": str(min(8192, _BATCH_VALUES // len(schema))),
        }
        with _reading():
            query = QueryBuilder(settings).register("t", self._table)
            for batch in map(pa.record_batch, query.execute(f"select {columns} from t")):
                ends = np.cumsum(sum(map(_viewed_bytes, batch.columns))) // _BATCH_BYTES
                starts = np.flatnonzero(np.diff(ends, prepend=-1))
                for start, end in pairwise([*starts, len(batch)]):
                    yield batch[start:end].select(schema.names).cast(schema)


def _columns(schema: dict[str, Any]) -> list[str]:
    return [
        f"{field['name']} {kind if isinstance(kind, str) else '{type}<{}>'.format(kind.get('elementType'), **kind)}"
        for field in schema["fields"]
        for kind in [field["type"]]
    ]


def _viewed_bytes(values: pa.Array) -> Ints:
    """By row. Views of one long value cost nothing until they are copied out."""
    if pa.types.is_list(values.type):
        ends: Ints = np.append(0, np.cumsum(_viewed_bytes(values.values)))[values.offsets.to_numpy()]
        return np.diff(ends)
    if len(values) and values.type in (pa.string_view(), pa.binary_view()):
        return np.frombuffer(values.buffers()[1], np.int32)[::4][values.offset :][: len(values)].astype(np.int64)
    return np.zeros(len(values), np.int64)
