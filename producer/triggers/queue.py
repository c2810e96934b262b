"""The queue's entries, from the snapshot that first shows them until the lake has their rows.

An entry is found by its transaction, and not by its id or time. So one that commits late is found late, but is found.
Only the queue itself outlasts the producer: after a start all of it is sent again, which rows' present states allow.
"""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
from psycopg import sql

from producer.postgres import Connection, one_row
from producer.vetting import statement
from schemas.kernel import Ints
from schemas.lsn import Lsn, format_lsn, parse_lsn

_BATCH_KEYS, _CLEARED_AT_ONCE = 20_000, 50_000
_NEW = """
select heap, keys is null, is_backfill, max(truncated_at)::text,
       array_agg(id order by id), array_agg(size order by id) from {}.queue
where xid >= pg_snapshot_xmax(%(seen)s::pg_snapshot) or xid = any(array(select pg_snapshot_xip(%(seen)s::pg_snapshot)))
group by 1, 2, 3, id / 10000 order by id / 10000
"""
_KEYS = """(select {heap}::oid, {texts}, row_number() over () from
    (select distinct key from {schema}.queue, jsonb_array_elements(keys) key
     where id = any({ids}::int8[]) and jsonb_array_length(key) = {width}) k)"""
DEPTH = "select coalesce(sum(size), 0), coalesce(extract(epoch from now() - min(queued_at)), 0)::float8 from {}.queue"


def flushed_position(connection: Connection) -> Lsn:
    return parse_lsn(one_row(connection, "select pg_current_wal_flush_lsn()::text")[0])


@dataclass
class Waiting:
    """The ids of one heap's entries that have not been sent, in batches."""

    truncates: deque[Ints] = field(default_factory=deque)
    live: deque[Ints] = field(default_factory=deque)
    backfill: deque[Ints] = field(default_factory=deque)
    truncated_at: Lsn = 0  # the last time

    def __bool__(self) -> bool:
        return bool(self.truncates or self.live or self.backfill)


class Queue:
    def __init__(self, schema: str, connection: Connection) -> None:
        self._schema = schema
        self._connection = connection
        self._seen = "1:1:"  # a snapshot that shows nothing
        self._sent = deque[tuple[Lsn, Ints]]()
        self.waiting = defaultdict[int, Waiting](Waiting)

    def look(self, under_snapshot: Connection) -> None:
        found = under_snapshot.execute(statement(_NEW, self._schema).encode(), {"seen": self._seen}, prepare=False)
        for heap, is_truncate, is_backfill, truncated_at, ids, sizes in found:
            waiting, batches = self.waiting[heap], np.cumsum(sizes) // _BATCH_KEYS
            waiting.truncated_at = max(waiting.truncated_at, parse_lsn(truncated_at or "0/0"))
            line = waiting.truncates if is_truncate else waiting.backfill if is_backfill else waiting.live
            line += np.split(np.array(ids, np.int64), np.flatnonzero(np.diff(batches)) + 1)
        (self._seen,) = one_row(under_snapshot, "select pg_current_snapshot()::text")

    def keys_in(self, ids: Ints, heap: int, width: int) -> sql.Composable:
        """As rows of the heap, the key's texts and a number. Keys of another width are from before the table's copy."""
        texts = sql.SQL(", ").join(sql.SQL("key ->> {}").format(place) for place in range(width))
        schema, listed = sql.Identifier(self._schema), "{" + ",".join(map(str, ids.tolist())) + "}"
        return sql.SQL(_KEYS).format(heap=heap, texts=texts, schema=schema, ids=listed, width=width)

    def note_sent(self, ids: Ints, lsn: Lsn) -> None:
        self._sent.append((lsn, ids))

    def mark_sent(self, lsn: Lsn) -> None:
        """Call before the cut. This commit also flushes any that the snapshot shows and that did not wait for that."""
        self._connection.execute(statement("update {}.marks set sent = %s", self._schema).encode(), [format_lsn(lsn)])

    def clear(self, lsn: Lsn, seconds: float) -> None:
        """The entries that were sent up to there. It stops in time, so that a backlog does not hold up the stream."""
        deadline = time.monotonic() + seconds
        query = "with gone as (delete from {0}.queue where id = any(%s::int8[])) update {0}.marks set cleared = %s"
        while time.monotonic() < deadline and (ids := self._take_sent(lsn)):
            self._connection.execute(statement(query, self._schema).encode(), (ids, format_lsn(lsn)), prepare=False)

    def _take_sent(self, lsn: Lsn) -> list[int]:
        ids: list[int] = []
        while self._sent and self._sent[0][0] <= lsn and len(ids) < _CLEARED_AT_ONCE:
            ids += self._sent.popleft()[1].tolist()
        return ids
