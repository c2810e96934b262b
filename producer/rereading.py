"""Sends rows again as they are at a cut: those of touches, and those whose keys are open under a `where`.

They are read under a snapshot that is true just there (alignment.py). So each event is as exact as one from the WAL,
and none is sent while the stream is behind.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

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
from producer.postgres import copy_out, copy_query, text_encoding, without_values
from producer.registry import Registry
from producer.router import Router
from producer.snapshots import lock_table
from producer.touches import all_rows, read_keys, touch_file
from schemas.columns import STRING, Column
from schemas.control import Touch
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.settings import Settings

log = logging.getLogger(__name__)

_FIRST_ORDINAL = 1 << 40  # past those of any transaction
_BATCH_BYTES, _BATCH_KEYS = 1 << 20, 5000
_IS_THERE = Column(-1, "is there", STRING)
_FILENODES = "select oid, relfilenode from pg_class where oid = any(%s::oid[])"


def _next_touch(follower: Follower) -> Touch | None:
    return next((touch for touch in follower.table.touches if not touch.error), None)


class Rereader:
    def __init__(self, settings: Settings, registry: Registry, router: Router, stop: threading.Event) -> None:
        self._settings = settings
        self._registry = registry
        self._router = router
        self._stop = stop
        self._facts = np.zeros(END + 1, np.int64)  # of the next event
        self._deadline = 0.0
        self._files: set[Path] = set()

    @property
    def wanted_tables(self) -> set[int]:
        return {
            key
            for key, each in self._registry.followers.items()
            if (each.open_keys or _next_touch(each)) and not (each.refusals or each.notes.stop)
        }

    def send(self, view: View, lsn: Lsn) -> None:
        """Call when every change before `lsn` has been sent, and no other."""
        wanted, connection = self.wanted_tables.intersection(view.tables), view.connection
        if not wanted or lsn <= self._registry.cut.lsn:
            return
        # The application's own search path finds the operators of its key's types.
        connection.execute("set local lock_timeout = '50ms'; set local search_path to default")
        locked = [key for key in wanted if self._lock(view, self._registry.followers[key])]
        self._registry.refresh(np.empty(0, np.int64))
        self._facts[[KIND, LSN, ORDINAL, COMMIT_TIME]] = LINE, lsn - 1, _FIRST_ORDINAL, view.taken_at
        # Live changes wait for this, so touches get at most half of the time.
        self._deadline = time.monotonic() + self._settings.cut_interval / 2
        for follower in filter(None, map(self._registry.followers.get, locked)):
            # An old snapshot sees a table that was rewritten since as empty.
            filenodes = {oid: heap.filenode for oid, heap in follower.source.heaps.items()}
            if follower.is_settled_at(lsn) and dict(connection.execute(_FILENODES, [list(filenodes)])) == filenodes:
                self._send_table(view, follower)

    def _lock(self, view: View, follower: Follower) -> bool:
        source = follower.source
        try:
            with view.connection.transaction():
                for heap in {source.root.name, *(heap.name for heap in source.heaps.values())}:
                    lock_table(view.connection, heap)
        except errors.LockNotAvailable, errors.UndefinedTable, errors.InvalidSchemaName:
            return False
        except errors.InsufficientPrivilege as error:
            self._give_up(follower, without_values(error))
            return False
        return True

    def _send_table(self, view: View, follower: Follower) -> None:
        try:
            with view.connection.transaction():
                keys, self._facts[XID] = sorted(follower.open_keys), 0
                for start in range(0, len(keys), _BATCH_KEYS):
                    self._send_rows(view, follower, keys[start : start + _BATCH_KEYS])
                follower.open_keys.clear()
                if touch := _next_touch(follower):
                    self._advance(view, follower, touch)
        except errors.LockNotAvailable:
            pass
        except psycopg.OperationalError:
            raise
        except psycopg.Error as error:
            self._give_up(follower, without_values(error))

    def _give_up(self, follower: Follower, cause: str) -> None:
        if follower.open_keys:
            follower.renew(f"rows that entered its `where` could not be read ({cause})")
        elif touch := _next_touch(follower):
            self._update(follower, replace(touch, error=f"Its rows could not be read ({cause})."))

    def _advance(self, view: View, follower: Follower, touch: Touch) -> None:
        path, self._facts[XID], count = touch_file(self._settings, follower.table.id, touch.id), touch.id, 1
        if touch.key != follower.table.shape.key or not path.exists():
            cause = "The table's key changed" if path.exists() else "Its keys are not in this worker's state folder"
            self._update(follower, replace(touch, error=f"{cause}: touch the rows again."))
            return
        if touch.offset is None:
            self._mark(follower, "touch_start")
            self._update(follower, touch := replace(touch, offset=0))
        while touch.sent < touch.rows and (count == 1 or time.monotonic() < self._deadline):
            keys, offset = read_keys(path, touch.offset or 0, count)
            if not keys:
                self._update(follower, replace(touch, error="The file of its keys ends early: touch the rows again."))
                return
            self._send_rows(view, follower, keys)
            self._update(follower, touch := replace(touch, sent=touch.sent + len(keys), offset=offset))
            count = min(2 * len(keys), _BATCH_KEYS) + 1
        if touch.sent == touch.rows:
            self._files.add(path)
            self._mark(follower, "touch_end")
            follower.table = replace(
                follower.table, touches=tuple(t for t in follower.table.touches if t.id != touch.id)
            )

    def _update(self, follower: Follower, touch: Touch) -> None:
        if touch.error:
            log.warning("A touch of %s was given up. %s", follower, touch.error)
        touches = tuple(touch if each.id == touch.id else each for each in follower.table.touches)
        follower.table = replace(follower.table, touches=touches)

    def _mark(self, follower: Follower, operation: str) -> None:
        self._router.send_marker(follower, operation, self._next_facts(1)[0])

    def _next_facts(self, count: int) -> Ints:
        facts = np.tile(self._facts, (count, 1))
        facts[:, ORDINAL] += np.arange(count)
        self._facts[ORDINAL] += count
        return facts

    def _send_rows(self, view: View, follower: Follower, keys: Sequence[Key]) -> None:
        """Each as an update, or as a delete if the row is gone or outside the table's `where`."""
        keys, shape = [key for key in keys if key[0] in follower.heaps], follower.table.shape
        if not keys:
            return
        encoder, heaps = (
            Encoder(shape, follower.builder.dialect, (*shape.columns, _IS_THERE)),
            [heap for heap, _ in keys],
        )
        query = copy_query(_rows_by_key(view, follower, keys), follower.source.codec)
        for text, count in copy_out(view.connection, query, _BATCH_BYTES, self._stop):
            lines, data = self._next_facts(count), np.frombuffer(text, np.uint8)
            lines[:, END] = np.flatnonzero(data == ord("\n")) + 1
            lines[1:, START], lines[:, OID], heaps = lines[:-1, END], heaps[:count], heaps[count:]
            kinds = np.where(data[lines[:, END] - 2] == ord("t"), UPDATE, DELETE)
            self._router.send_read_rows(follower, encoder, text, lines, kinds)

    def sweep(self) -> None:
        """Call after a cut. Deletes the files of the touches that it has stored as over."""
        followers = self._registry.followers
        needed = {
            touch_file(self._settings, key, t.id)
            for key, each in followers.items()
            for t in each.table.touches
            if not t.error
        }
        for path in self._files - needed:
            path.unlink(missing_ok=True)
        self._files = needed


def _rows_by_key(view: View, follower: Follower, keys: Sequence[Key]) -> sql.Composable:
    """One row for each key, in their order, which ends with whether the table has it."""
    shape, types = follower.table.shape, type_names(view.connection, follower.source, follower.types)
    encoding = text_encoding(follower.source.codec)
    given = {
        column.id: sql.SQL('convert_from("given keys".{}, {})::{}').format(
            sql.Identifier(f"key {column.id}"), encoding, sql.SQL(types[column.id][0])
        )
        for column in shape.key_columns
    }
    arrays = (sql.SQL("{}::bytea[]").format(list(texts)) for texts in zip(*(key for _, key in keys), strict=True))
    # The lake tells keys apart by their text, where PostgreSQL takes 1.5 for 1.50.
    equal = (
        sql.SQL('{0} = {1} and concat({0}) = concat({1}) collate "C"').format(
            sql.Identifier(column.name), given[column.id]
        )
        for column in shape.key_columns
    )
    found = sql.SQL(
        'select {}, true as "is there" from {} where tableoid = "given keys"."key heap" and {} and {} limit 1'
    ).format(
        sql.SQL(", ").join(sql.Identifier(column.name) for column in shape.columns),
        all_rows(follower),
        sql.SQL(" and ").join(equal),
        condition_sql(follower.ruling.condition),
    )
    values = (given.get(column.id, sql.Identifier("found", column.name)) for column in shape.columns)
    template = """select {}, found."is there" is true
                  from unnest({}::oid[], {}) with ordinality "given keys" ("key heap", {}, place)
                  left join lateral ({}) found on true order by "given keys".place"""
    names = (sql.Identifier(f"key {column.id}") for column in shape.key_columns)
    join = sql.SQL(", ").join
    return sql.SQL(template).format(join(values), [heap for heap, _ in keys], join(arrays), join(names), found)
