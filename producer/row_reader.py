"""Reads rows by key under the snapshot of a cut, and sends each as an update, or as a delete if it is not there."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import psycopg
from psycopg import errors, sql

from producer.alignment import View
from producer.conditions import condition_sql, type_names
from producer.encoding.encoder import Encoder
from producer.encoding.rows import LINE
from producer.follower import Follower
from producer.open_keys import Key
from producer.pgoutput import COMMIT_TIME, DELETE, END, KIND, LSN, OID, ORDINAL, START, UPDATE, XID
from producer.postgres import Connection, copy_out, copy_query, text_encoding
from producer.router import Router
from producer.snapshots import lock_table
from producer.touches import all_rows
from schemas.columns import STRING, Column
from schemas.kernel import Ints
from schemas.lsn import Lsn

_FIRST_ORDINAL = 1 << 40  # past those of any transaction
_BATCH_BYTES = 1 << 20
_IS_THERE = Column(-1, "is there", STRING)
_STATE = """
select oid, relfilenode,
       array(select xmin::text::int8 from pg_attribute where attrelid = c.oid and attnum > 0 order by attnum)
from pg_class c where oid = any(%s::oid[])
"""
_ROWS = """
select {values}, found."is there" is true from {given} "given keys" ("key heap", {texts}, "key place")
left join lateral (select {columns}, true as "is there" from {rows} where {matches} limit 1) found on true
order by "key place"
"""


class TableBusyError(Exception):
    """The table is locked, or has changed since the snapshot. A later one can read it."""


class RowReader:
    def __init__(self, router: Router, present: Connection, stop: threading.Event) -> None:
        """`present` is under no snapshot."""
        self._router = router
        self._present = present
        self._stop = stop
        self._facts = np.zeros(END + 1, np.int64)  # of the next event
        self._types: dict[int, tuple[object, dict[int, tuple[str, str]]]] = {}

    def begin(self, view: View, lsn: Lsn) -> None:
        """The events lie just before the cut at `lsn`."""
        self._connection = view.connection
        self._facts[[KIND, LSN, ORDINAL, COMMIT_TIME]] = LINE, lsn - 1, _FIRST_ORDINAL, view.taken_at

    def next_facts(self, count: int, xid: int = 0) -> Ints:
        facts = np.tile(self._facts, (count, 1))
        facts[:, ORDINAL], facts[:, XID] = facts[:, ORDINAL] + np.arange(count), xid
        self._facts[ORDINAL] += count
        return facts

    @contextmanager
    def reading(self, follower: Follower, heap: int | None = None) -> Iterator[None]:
        """Holds the locks of the table, or of one heap."""
        source, connection = follower.source, self._connection
        heaps = {heap: source.heaps[heap]} if heap else {source.root.name.oid: source.root, **source.heaps}
        known = {oid: (each.filenode, [column.xmin for column in each.attributes]) for oid, each in heaps.items()}
        try:
            with connection.transaction(force_rollback=True):
                # The application's own search path finds the operators of its key's types.
                connection.execute("set local lock_timeout = '50ms'; set local search_path to default")
                try:
                    for each in heaps.values():
                        lock_table(connection, each.name)
                except errors.UndefinedTable, errors.InvalidSchemaName:
                    raise TableBusyError from None
                # An old snapshot sees a rewritten table as empty, and reads any table by its newest columns.
                for viewer in (connection, self._present):
                    if {oid: tuple(facts) for oid, *facts in viewer.execute(_STATE, [list(heaps)])} != known:
                        raise TableBusyError
                yield
        except errors.LockNotAvailable, errors.DeadlockDetected:
            raise TableBusyError from None

    def send_keys(self, follower: Follower, keys: Sequence[Key], xid: int = 0) -> None:
        if keys := [key for key in keys if key[0] in follower.heaps]:
            heaps, columns = [heap for heap, _ in keys], list(zip(*(key for _, key in keys), strict=True))
            arrays = sql.SQL(", ").join(sql.SQL("{}::bytea[]").format(list(texts)) for texts in columns)
            names = [sql.Identifier(f"k{place}") for place in range(len(columns))]
            texts = (
                sql.SQL("convert_from({}, {})").format(name, text_encoding(follower.source.codec)) for name in names
            )
            given = sql.SQL("(select heap, {}, n from unnest({}::oid[], {}) with ordinality u (heap, {}, n))").format(
                sql.SQL(", ").join(texts), heaps, arrays, sql.SQL(", ").join(names)
            )
            self._send(follower, self._query(follower, given, all_rows(follower)), heaps, xid)

    def send_given(self, follower: Follower, given: sql.Composable, heap: int) -> None:
        """`given` has rows of the heap's OID, the key's texts and a number."""
        rows = sql.SQL("only {}").format(follower.source.heaps[heap].name.identifier)
        self._send(follower, self._query(follower, given, rows), heap, 0)

    def _send(self, follower: Follower, query: sql.Composable, heaps: list[int] | int, xid: int) -> None:
        shape, start = follower.table.shape, 0
        encoder = Encoder(shape, follower.builder.dialect, (*shape.columns, _IS_THERE))
        try:
            for text, count in copy_out(
                self._connection, copy_query(query, follower.source.codec), _BATCH_BYTES, self._stop
            ):
                lines, data = self.next_facts(count, xid), np.frombuffer(text, np.uint8)
                lines[:, END] = np.flatnonzero(data == ord("\n")) + 1
                lines[1:, START], start = lines[:-1, END], start + count
                lines[:, OID] = heaps if isinstance(heaps, int) else heaps[start - count : start]
                kinds = np.where(data[lines[:, END] - 2] == ord("t"), UPDATE, DELETE)
                self._router.send_read_rows(follower, encoder, text, lines, kinds)
        except psycopg.Error:
            self._types.pop(follower.table.id, None)  # a type may have been renamed
            raise

    def _query(self, follower: Follower, given: sql.Composable, rows: sql.Composable) -> sql.Composable:
        """One row for each key, in their order, which ends with whether the table has it."""
        shape, key, join = follower.table.shape, follower.table.id, sql.SQL(", ").join
        if key not in self._types or self._types[key][0] is not follower.source:
            self._types[key] = follower.source, type_names(self._present, follower.source, follower.types)
        texts = {column.id: sql.Identifier(f"key {column.id}") for column in shape.key_columns}
        values = {n: sql.SQL("{}::{}").format(text, sql.SQL(self._types[key][1][n][0])) for n, text in texts.items()}
        # The lake tells keys apart by their text, where PostgreSQL takes 1.5 for 1.50.
        same = sql.SQL('{0} = {1} and concat({0}) = concat({1}) collate "C"')
        matches = [same.format(sql.Identifier(column.name), values[column.id]) for column in shape.key_columns]
        return sql.SQL(_ROWS).format(
            values=join(values.get(column.id, sql.Identifier("found", column.name)) for column in shape.columns),
            given=given,
            texts=join(texts.values()),
            columns=join(sql.Identifier(column.name) for column in shape.columns),
            rows=rows,
            matches=sql.SQL(" and ").join(
                [sql.SQL('tableoid = "key heap"'), *matches, condition_sql(follower.ruling.condition)]
            ),
        )
