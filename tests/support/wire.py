"""Writes pgoutput messages and COPY lines as PostgreSQL's manual describes them."""

import struct
from itertools import accumulate

from producer.pgoutput import Scanner

UNCHANGED = object()
OID, COMMIT_LSN, XID = 16400, 0x1_0000_2000, 0xFFFF_FFF0
COMMIT_TIME = 946_684_800_000_000 + 77


def tuple_data(fields):
    def field(value):
        if value is None or value is UNCHANGED:
            return b"n" if value is None else b"u"
        value = value if isinstance(value, bytes) else value.encode()
        return b"t" + struct.pack(">I", len(value)) + value

    return struct.pack(">H", len(fields)) + b"".join(map(field, fields))


def change(kind, *, old=None, new=None):
    parts = [tag + tuple_data(fields) for tag, fields in ((b"O", old), (b"N", new)) if fields is not None]
    return kind + struct.pack(">I", OID) + b"".join(parts)


def relation(names):
    columns = b"".join(b"\1" + name.encode() + b"\0" + struct.pack(">Ii", 25, -1) for name in names)
    return b"R" + struct.pack(">I", OID) + b"public\0t\0d" + struct.pack(">H", len(names)) + columns


def transaction(*bodies):
    begin = b"B" + struct.pack(">QQI", COMMIT_LSN, 77, XID)
    commit = b"C\0" + struct.pack(">QQQ", COMMIT_LSN, COMMIT_LSN + 48, 77)
    return [b"w" + bytes(24) + body for body in (begin, *bodies, commit)]


def scan(messages, scanner=None):
    return (scanner or Scanner(0)).scan(bytearray(b"".join(messages)), list(accumulate(map(len, messages))))


def copy_line(fields):
    escapes = str.maketrans({"\\": r"\\", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"})
    return ("\t".join(r"\N" if field is None else field.translate(escapes) for field in fields) + "\n").encode()
