"""Positions in PostgreSQL's write-ahead log."""

type Lsn = int


def parse_lsn(text: str) -> Lsn:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def format_lsn(lsn: Lsn) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"
