"""Control records as bytes, and the state that they add up to."""

import json
import zlib
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from schemas.control import Ack, Batch, Cut, Pin, Pipeline, Position, Table
from schemas.errors import UsageError
from schemas.events import Layout

FORMAT = 1


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dump_record(record: object) -> bytes:
    return b'{"format":%d,"record":%s}' % (FORMAT, _adapter(type(record)).dump_json(record))  # type: ignore[arg-type]


def load_record[Record](kind: type[Record], stored: bytes | str) -> Record:
    envelope = json.loads(stored)
    if envelope["format"] > FORMAT:
        raise UsageError(f"A newer Walbrook stored this pipeline's state (format {envelope['format']}): upgrade.")
    record: Record = _adapter(kind).validate_python(envelope["record"])  # type: ignore[arg-type]
    return record


def record_checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))


@dataclass
class ControlState:
    """The control topic, folded. The producer's records take effect together, with the cut that follows them."""

    pipeline: Pipeline | None = None
    cut: Cut | None = None
    batch: Batch | None = None
    tables: dict[int, Table] = field(default_factory=dict)
    positions: dict[int, Position] = field(default_factory=dict)
    pins: dict[int, Pin] = field(default_factory=dict)
    acks: dict[int, Ack] = field(default_factory=dict)
    layouts: dict[str, Layout] = field(default_factory=dict)
    private: dict[str, bytes] = field(default_factory=dict)  # what only the producer reads
    checksums: dict[str, int] = field(default_factory=dict)  # of the producer's records, but for the cut
    _before_cut: dict[str, bytes | None] = field(default_factory=dict)

    def fold(self, key: str, value: bytes | None) -> None:
        if key.partition("/")[0] in ("ack", "batch"):
            self._set(key, value)
            return
        if key != "cut":
            self._before_cut[key] = value
            return
        for pending, stored in self._before_cut.items():
            self._set(pending, stored)
            _put(self.checksums, pending, record_checksum(pending, stored) if stored else None)
        self._before_cut.clear()
        self._set(key, value)

    @property
    def is_whole(self) -> bool:
        """A cut writes only what changed, so after Kafka has lost records the rest may not belong together."""
        return self.cut is None or self.cut.checksum in (None, sum(self.checksums.values()))

    def _set(self, key: str, value: bytes | None) -> None:
        match key.split("/", 1):
            case ["pipeline"]:
                self.pipeline = load_record(Pipeline, value) if value else None
            case ["cut"]:
                self.cut = load_record(Cut, value) if value else None
            case ["batch"]:
                self.batch = load_record(Batch, value) if value else None
            case ["table", oid]:
                _put(self.tables, int(oid), load_record(Table, value) if value else None)
            case ["position", oid]:
                _put(self.positions, int(oid), load_record(Position, value) if value else None)
            case ["pin", oid]:
                _put(self.pins, int(oid), load_record(Pin, value) if value else None)
            case ["ack", oid]:
                _put(self.acks, int(oid), load_record(Ack, value) if value else None)
            case ["layout", header]:
                _put(self.layouts, header, load_record(Layout, value) if value else None)
            case _:
                _put(self.private, key, value)

    def frozen(self) -> ControlState:
        """A copy that later records leave alone."""
        copies: dict[str, Any] = {name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)}
        return replace(self, **copies)

    def pinned(self) -> ControlState:
        """With each pinned table as it was at its pin."""
        return replace(
            self,
            tables=self.tables | {oid: pin.table for oid, pin in self.pins.items()},
            positions=self.positions | {oid: pin.position for oid, pin in self.pins.items()},
        )


def _put[Record](records: dict[Any, Record], key: int | str, record: Record | None) -> None:
    if record is None:
        records.pop(key, None)
    else:
        records[key] = record
