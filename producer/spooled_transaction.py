"""The segments of one streamed transaction, in a file with no name, and their replay as messages of protocol 1."""

import struct
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from producer.pgoutput import (
    DELETE,
    INSERT,
    KEEPALIVE,
    KEEPALIVE_SIZE,
    ORIGIN,
    RELATION,
    TRUNCATE,
    TYPE,
    UPDATE,
    XLOG_DATA,
    XLOG_HEADER,
    damaged,
)
from schemas.kernel import Bytes, Ints, compiled, put_raw, read_unsigned

type Batch = tuple[bytearray, Ints]  # whole messages, and where each ends
type FindRolledBack = Callable[[list[int]], list[int]]  # those of some subtransactions that did not commit

# The file is a row of blocks: this header (messages, bytes of text), the ends, and the text as it arrived.
_BLOCK = struct.Struct("qq")
# In a segment, the xid of a (sub)transaction follows a message's kind.
_XID_AT, _XID_SIZE = XLOG_HEADER + 1, 4


@compiled
def _read_xids(text: Bytes, ends: Ints, xids: Ints, kinds: Bytes) -> int:
    """Gives the kind of a damaged message, or 0. A message that `Scanner` has no use for keeps its xid of 0."""
    start = 0
    for index, end in enumerate(ends):
        if end - start > XLOG_HEADER and text[start] == XLOG_DATA:
            kind = kinds[index] = text[start + XLOG_HEADER]
            if kind in (INSERT, UPDATE, DELETE, TRUNCATE, RELATION) and start + _XID_AT + _XID_SIZE < end:
                xids[index] = read_unsigned(text, start + _XID_AT, _XID_SIZE)
            if xids[index] == 0 and kind not in (TYPE, ORIGIN):
                return max(int(kind), 1)
        elif end - start != KEEPALIVE_SIZE or text[start] != KEEPALIVE:
            return max(int(text[start]), 1) if start < end else 1
        start = end
    return 0


@compiled
def _put_without_xids(out: Bytes, text: Bytes, starts: Ints, ends: Ints) -> None:
    at = 0
    for index in range(len(ends)):
        xid_at = starts[index] + _XID_AT
        at = put_raw(out, at, text, starts[index], xid_at)
        at = put_raw(out, at, text, xid_at + _XID_SIZE, ends[index])


class SpooledTransaction:
    def __init__(self, xid: int, folder: Path) -> None:
        self._xid = xid
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives until `close`
        # Cutting the file short instead would take an offset for every subtransaction, aborted or not.
        self._aborted = array("I")

    def append(self, text: Bytes, ends: Ints) -> None:
        _xids_and_kinds(text, ends)  # damage must not hide in a transaction that never commits
        self._file.writelines((_BLOCK.pack(len(ends), len(text)), ends.data, text.data))
        self._file.flush()

    def abort_subtransaction(self, xid: int) -> None:
        self._aborted.append(xid)

    def replay(self, find_rolled_back: FindRolledBack) -> Iterator[Batch]:
        """What was not rolled back, in pieces no larger than those appended."""
        aborted = np.frombuffer(self._aborted, np.uint32)
        aborted.sort()
        self._file.seek(0)
        while header := self._file.read(_BLOCK.size):
            yield self._read_block(header, aborted, find_rolled_back)

    def close(self) -> None:
        # After a full disk, closing tries the write again.
        with suppress(OSError):
            self._file.close()

    def _read_block(self, header: bytes, aborted: NDArray[np.uint32], find_rolled_back: FindRolledBack) -> Batch:
        count, size = _BLOCK.unpack(header)
        ends, text = np.empty(count, np.int64), np.empty(size, np.uint8)
        if self._file.readinto(ends.data) + self._file.readinto(text.data) != ends.nbytes + size:
            raise OSError(f"The spool file of transaction {self._xid} ends early.")
        xids, kinds = _xids_and_kinds(text, ends)
        # Relation messages go too: after a Stream Abort, the server sends each again before its next use.
        kept = (xids != 0) & ~_are_among(xids.astype(np.uint32), aborted)
        # The server sends no Stream Abort for a subtransaction that it last streamed from its own spill files, as it
        # does after a session resumes. Then it also counts on the Relation messages, so those stay.
        if subtransactions := np.unique(xids[kept & (xids != self._xid)]).tolist():
            kept &= ~np.isin(xids, find_rolled_back(subtransactions)) | (kinds == RELATION)

        starts, ends = np.append(0, ends[:-1])[kept], ends[kept]
        sizes = ends - starts - _XID_SIZE
        out = bytearray(int(sizes.sum()))
        _put_without_xids(np.frombuffer(out, np.uint8), text, starts, ends)
        return out, np.cumsum(sizes)


def _xids_and_kinds(text: Bytes, ends: Ints) -> tuple[Ints, Bytes]:
    xids, kinds = np.zeros(len(ends), np.int64), np.zeros(len(ends), np.uint8)
    if kind := _read_xids(text, ends, xids, kinds):
        raise damaged(kind)
    return xids, kinds


def _are_among(xids: NDArray[np.uint32], ordered: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """`np.isin` would pass over all of `ordered` for every block."""
    return np.searchsorted(ordered, xids, "left") < np.searchsorted(ordered, xids, "right")
