"""Turns a stream with streamed transactions (protocol 2) into the stream that protocol 1 would have been.

The server sends a large transaction in segments while it decodes it, which spares it writing the transaction to its own
disk and reading it back. The segments wait in a file here, and come out between a Begin and a Commit at the place of
the Stream Commit. Whatever follows that, keepalives too, comes out after them, so no position passes a commit that is
not wholly replayed. A position may pass segments: a session that starts there gets their transaction from its start.
So nothing here needs to outlive the session.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from producer.pgoutput import (
    STREAM_ABORT,
    STREAM_COMMIT,
    STREAM_START,
    STREAM_STOP,
    XLOG_DATA,
    XLOG_HEADER,
    begin_and_commit,
    damaged,
    parse_stream_message,
)
from producer.spooled_transaction import Batch, FindRolledBack, SpooledTransaction
from schemas.kernel import Bytes, Ints, compiled

PLUGIN_OPTIONS = "proto_version '2', streaming 'on'"


@compiled
def _next_stream_message(text: Bytes, ends: Ints, first: int) -> int:
    start = ends[first - 1] if first else 0
    for index in range(first, len(ends)):
        if ends[index] - start > XLOG_HEADER and text[start] == XLOG_DATA:
            kind = text[start + XLOG_HEADER]
            if kind == STREAM_START or kind == STREAM_STOP or kind == STREAM_COMMIT or kind == STREAM_ABORT:  # noqa: SIM109
                return index
        start = ends[index]
    return len(ends)


class Spool:
    """Serves one replication session, and is of no use after an error."""

    def __init__(self, folder: Path, batch_bytes: int, find_rolled_back: FindRolledBack) -> None:
        self._folder = folder
        self._batch_bytes = batch_bytes
        self._find_rolled_back = find_rolled_back
        self._transactions: dict[int, SpooledTransaction] = {}
        self._receiving: SpooledTransaction | None = None  # between a Stream Start and its Stream Stop

    def batches(self, text: bytearray, ends: list[int]) -> Iterator[Batch]:
        """One or more batches for `Scanner`, which may be empty. Take them all before the next call."""
        return _joined(self._sort(text, np.array(ends, np.int64)), self._batch_bytes)

    def close(self) -> None:
        while self._transactions:
            self._transactions.popitem()[1].close()

    def _sort(self, text: bytearray, ends: Ints) -> Iterator[Batch]:
        view, first = np.frombuffer(text, np.uint8), 0
        while first < len(ends):
            index = _next_stream_message(view, ends, first)
            start, end = (int(ends[each - 1]) if each else 0 for each in (first, index))
            if index > first and self._receiving:
                self._receiving.append(view[start:end], ends[first:index] - start)
            elif index - first == len(ends):
                yield text, ends
            elif index > first:
                yield text[start:end], ends[first:index] - start
            if index < len(ends):
                yield from self._follow(*parse_stream_message(text[end : ends[index]]))
            first = index + 1

    def _follow(self, kind: int, fields: tuple[int, ...]) -> Iterator[Batch]:
        if (kind == STREAM_STOP) != (self._receiving is not None):
            raise damaged(kind)
        if kind == STREAM_START:
            self._start(*fields)
        elif kind == STREAM_STOP:
            self._receiving = None
        elif kind == STREAM_ABORT:
            self._abort(*fields)
        else:
            yield from self._commit(*fields)

    def _start(self, xid: int, is_first: int) -> None:
        if is_first != (xid not in self._transactions):
            raise damaged(STREAM_START)
        if is_first:
            self._transactions[xid] = SpooledTransaction(xid, self._folder)
        self._receiving = self._transactions[xid]

    def _abort(self, xid: int, aborted: int) -> None:
        if xid not in self._transactions:
            return  # it ended before any segment was sent, so there is nothing to undo
        if aborted == xid:
            self._transactions.pop(xid).close()
        else:
            self._transactions[xid].abort_subtransaction(aborted)

    def _commit(self, xid: int, *facts: int) -> Iterator[Batch]:
        if xid not in self._transactions:
            raise damaged(STREAM_COMMIT)
        begin, commit = begin_and_commit(xid, *facts)
        yield begin, np.array([len(begin)], np.int64)
        yield from self._transactions[xid].replay(self._find_rolled_back)
        self._transactions.pop(xid).close()
        yield commit, np.array([len(commit)], np.int64)


def _joined(pieces: Iterable[Batch], limit: int) -> Iterator[Batch]:
    """Joins pieces up to the limit. A piece that stands alone is not copied."""
    waiting: list[Batch] = []
    size = 0
    for piece in pieces:
        if waiting and size + len(piece[0]) > limit:
            yield _join(waiting)
            waiting, size = [], 0
        waiting.append(piece)
        size += len(piece[0])
    yield _join(waiting)


def _join(pieces: list[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    text, ends = bytearray(), [np.empty(0, np.int64)]
    for piece, piece_ends in pieces:
        ends.append(piece_ends + len(text))
        text += piece
    return text, np.concatenate(ends)
