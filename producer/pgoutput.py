"""The replication stream's messages (pgoutput, text values). Bytes in, values out; no I/O.

`Scanner` reads protocol 1. `spool.py` turns the streamed transactions of protocol 2 into that.
"""

import struct
from dataclasses import dataclass

import numpy as np

from schemas.errors import WalbrookError
from schemas.kernel import Bytes, Ints, compiled, read_unsigned
from schemas.lsn import Lsn

BEGIN, COMMIT, INSERT, UPDATE, DELETE, TRUNCATE, RELATION, TYPE, ORIGIN, KEEPALIVE = b"BCIUDTRYOk"
STREAM_START, STREAM_STOP, STREAM_COMMIT, STREAM_ABORT = b"SEcA"
XLOG_DATA = ord("w")
_NAMES = {
    BEGIN: "Begin",
    COMMIT: "Commit",
    INSERT: "Insert",
    UPDATE: "Update",
    DELETE: "Delete",
    TRUNCATE: "Truncate",
    RELATION: "Relation",
    KEEPALIVE: "keepalive",
    STREAM_START: "Stream Start",
    STREAM_STOP: "Stream Stop",
    STREAM_COMMIT: "Stream Commit",
    STREAM_ABORT: "Stream Abort",
}
POSTGRES_EPOCH_MICROS = 946_684_800_000_000

# A scanned message is a row of integers. START and END enclose what the scan left unread.
KIND, OID, LSN, ORDINAL, XID, COMMIT_TIME, START, END = range(8)
# The scanner's state uses the same slots for the open transaction, and this one for its position.
_POSITION = OID
XLOG_HEADER, KEEPALIVE_SIZE, _BEGIN_SIZE, _COMMIT_SIZE = 25, 18, 20, 25


class ProtocolError(WalbrookError):
    """The server's bytes are not what its protocol promises."""


def message_name(kind: int) -> str:
    return f"{_NAMES.get(kind, repr(chr(kind)))} message"


def damaged(kind: int) -> ProtocolError:
    return ProtocolError(f"A pgoutput {message_name(kind)} is damaged or out of place.")


@dataclass(frozen=True)
class Messages:
    """The Relation, Truncate and row messages of one read, in order."""

    text: bytearray
    rows: Ints
    complete: int  # how many of them belong to transactions that have ended
    position: Lsn | None  # every commit before it is among those or earlier; None if no boundary was in sight

    def body(self, row: Ints) -> bytes:
        return bytes(self.text[row[START] : row[END]])


@compiled
def _scan(text: Bytes, ends: Ints, rows: Ints, state: Ints) -> tuple[int, int]:
    """Gives the rows filled (or minus the kind of a damaged message), and those before the last boundary (or -1)."""
    count = start = 0
    complete = -1 if state[KIND] == BEGIN else 0
    for end in ends:
        kind = text[start] if start < end else 1
        at = start + XLOG_HEADER + 1
        if kind == XLOG_DATA and at <= end:
            kind = text[at - 1]
        elif kind != KEEPALIVE:
            return -max(kind, 1), complete
        is_open = state[KIND] == BEGIN
        if kind == KEEPALIVE and end - start == KEEPALIVE_SIZE and text[start] == KEEPALIVE:
            if not is_open:
                state[_POSITION] = max(state[_POSITION], read_unsigned(text, start + 1, 8))
        elif kind == BEGIN and not is_open and end - at == _BEGIN_SIZE:
            state[KIND], state[LSN], state[ORDINAL] = BEGIN, read_unsigned(text, at, 8), 0
            state[COMMIT_TIME] = read_unsigned(text, at + 8, 8) + POSTGRES_EPOCH_MICROS
            state[XID] = read_unsigned(text, at + 16, 4)
        elif kind == COMMIT and is_open and end - at == _COMMIT_SIZE and read_unsigned(text, at + 1, 8) == state[LSN]:
            state[KIND], state[_POSITION] = COMMIT, max(state[_POSITION], read_unsigned(text, at + 9, 8))
        elif kind in (INSERT, UPDATE, DELETE, TRUNCATE, RELATION) and is_open and at + 4 < end:
            for slot in (LSN, ORDINAL, XID, COMMIT_TIME):
                rows[count, slot] = state[slot]
            rows[count, KIND], rows[count, END] = kind, end
            rows[count, OID] = 0 if kind == TRUNCATE else read_unsigned(text, at, 4)
            rows[count, START] = at if kind == TRUNCATE else at + 4
            # Relation messages depend on where a session began, and ordinals must not.
            state[ORDINAL] += kind != RELATION
            count += 1
        elif kind not in (TYPE, ORIGIN):
            return -max(kind, 1), complete
        if state[KIND] != BEGIN:
            complete = count
        start = end
    return count, complete


class Scanner:
    """Gives each change its transaction's facts, across reads."""

    def __init__(self, position: Lsn) -> None:
        self._state = np.zeros(END + 1, np.int64)
        self._state[_POSITION] = position

    @property
    def position(self) -> Lsn:
        return int(self._state[_POSITION])

    def scan(self, text: bytearray, ends: list[int] | Ints) -> Messages:
        rows = np.empty((len(ends), END + 1), np.int64)
        count, complete = _scan(np.frombuffer(text, np.uint8), np.asarray(ends, np.int64), rows, self._state)
        if count < 0:
            raise damaged(-count)
        return Messages(text, rows[:count], max(complete, 0), self.position if complete >= 0 else None)


@dataclass(frozen=True)
class RelationColumn:
    name: str
    type_oid: int
    in_identity: bool


@dataclass(frozen=True)
class Relation:
    identity: str  # as in pg_class.relreplident
    columns: tuple[RelationColumn, ...]


def parse_relation(body: bytes, codec: str) -> Relation:
    try:
        _schema, _name, rest = body.split(b"\0", 2)
        identity, count = struct.unpack_from(">cH", rest)
        columns, at = [], 3
        for _ in range(count):
            name_end = rest.index(b"\0", at + 1)
            type_oid, _modifier = struct.unpack_from(">Ii", rest, name_end + 1)
            columns.append(RelationColumn(rest[at + 1 : name_end].decode(codec), type_oid, bool(rest[at] & 1)))
            at = name_end + 9
        if at != len(rest):
            raise ValueError("bytes follow its last column")
        return Relation(identity.decode(), tuple(columns))
    except (ValueError, struct.error) as error:
        raise ProtocolError(f"A pgoutput Relation message is damaged: {error}.") from None


def parse_truncate(body: bytes) -> tuple[int, ...]:
    """The OIDs of the truncated relations."""
    try:
        (count,) = struct.unpack_from(">I", body)
        return struct.unpack(f">{count}I", body[5:])
    except struct.error as error:
        raise ProtocolError(f"A pgoutput Truncate message is damaged: {error}.") from None


_STREAM_FIELDS = {
    STREAM_START: struct.Struct(">IB"),  # xid, whether this is its first segment
    STREAM_STOP: struct.Struct(""),
    STREAM_COMMIT: struct.Struct(">IxQQQ"),  # xid, commit LSN, end LSN, commit time
    STREAM_ABORT: struct.Struct(">II"),  # xid, the xid that was rolled back
}


def parse_stream_message(message: bytearray) -> tuple[int, tuple[int, ...]]:
    """The kind and the fields of a Stream Start, Stop, Commit or Abort."""
    kind = message[XLOG_HEADER]
    try:
        return kind, _STREAM_FIELDS[kind].unpack(message[XLOG_HEADER + 1 :])
    except struct.error:
        raise damaged(kind) from None


def begin_and_commit(xid: int, lsn: Lsn, end_lsn: Lsn, commit_time: int) -> tuple[bytearray, bytearray]:
    """What protocol 1 would have sent around the transaction of a Stream Commit."""
    header = bytearray([XLOG_DATA]).ljust(XLOG_HEADER, b"\0")
    return (
        header + struct.pack(">BQQI", BEGIN, lsn, commit_time, xid),
        header + struct.pack(">BxQQQ", COMMIT, lsn, end_lsn, commit_time),
    )
