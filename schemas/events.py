"""The Avro messages on table topics. docs/formats.md describes them for consumers."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form

from schemas.columns import Column, ColumnType, Kind, Shape
from schemas.names import RESCUED_COLUMN, avro_field_names, short_hash

type AvroSchema = dict[str, Any]

NAMESPACE = "walbrook.v1"
OPERATIONS = ("insert", "update", "delete", "truncate", "touch_start", "touch_end")
# By a message's first byte: Avro's single-object encoding, or a Schema Registry's framing.
HEADER_BYTES = {0xC3: 10, 0: 5}
# Below the 1 MB that a broker takes by default, with room for the key and for data that does not compress.
MAX_MESSAGE_BYTES = 900_000
MAX_ROW_BYTES = 256 << 20
UNCHANGED_SCHEMA = {"type": "array", "items": "string"}
RESCUED_SCHEMA = {"type": "map", "values": "string"}

_AVRO_TYPES: dict[Kind, Any] = {
    Kind.SHORT: "int",
    Kind.INTEGER: "int",
    Kind.BINARY: "bytes",
    Kind.DATE: {"type": "int", "logicalType": "date"},
    Kind.TIMESTAMP: {"type": "long", "logicalType": "timestamp-micros"},
    Kind.TIMESTAMP_NTZ: {"type": "long", "logicalType": "local-timestamp-micros"},
}


def _avro_type(column: ColumnType) -> Any:
    element = _AVRO_TYPES.get(column.kind, column.kind.value)
    if column.kind is Kind.DECIMAL:
        element = {"type": "bytes", "logicalType": "decimal", "precision": column.precision, "scale": column.scale}
    return {"type": "array", "items": ["null", element]} if column.array else element


def _record(name: str, /, **fields: Any) -> AvroSchema:
    return {
        "type": "record",
        "name": f"{NAMESPACE}.{name}",
        "fields": [{"name": field, "type": kind} for field, kind in fields.items()],
    }


def row_schema(columns: Sequence[Column], name: str = "Row") -> AvroSchema:
    fields = avro_field_names([column.name for column in columns])
    types = {field: ["null", _avro_type(column.type)] for field, column in zip(fields, columns, strict=True)}
    schema = _record(name, **types, **{RESCUED_COLUMN: ["null", RESCUED_SCHEMA]})
    for field, column in zip(schema["fields"], columns, strict=False):
        field["source_name"] = column.name
    return schema


def key_schema(shape: Shape) -> AvroSchema:
    return _record("Key", table_oid="long", key=row_schema(shape.key_columns))


def event_schema(shape: Shape) -> AvroSchema:
    # Avro's fingerprint ignores decimal scale and column ids, but not the record's name.
    facts = [[(column.id, column.name, f"{column.type}{column.hashed}") for column in shape.columns], shape.key]
    return _record(
        f"Event_{short_hash(json.dumps(facts))}",
        epoch="long",
        relation_oid="long",
        op={"type": "enum", "name": f"{NAMESPACE}.Operation", "symbols": list(OPERATIONS)},
        lsn="long",
        ordinal="long",
        xid="long",
        commit_time=_AVRO_TYPES[Kind.TIMESTAMP],
        old=["null", row_schema(shape.identity, "Identity")],
        new=["null", row_schema(shape.columns)],
        unchanged=UNCHANGED_SCHEMA,
    )


def header_of(schema: AvroSchema) -> bytes:
    """The start of a message in Avro's single-object encoding."""
    return b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


# A message too large for Kafka travels as pieces whose `data`, joined in order, is that message.
PIECE_SCHEMA = _record("Piece", message="string", index="int", count="int", data="bytes")
PIECE_HEADER = header_of(PIECE_SCHEMA)


class PieceJoiner:
    def __init__(self) -> None:
        self._pieces: dict[str, list[bytes]] = {}

    def whole(self, value: bytes | None) -> bytes | None:
        """None for each piece but a message's last. A producer that died may have left one incomplete."""
        if not (value and value.startswith(PIECE_HEADER)):
            return value
        piece = read_avro(PIECE_SCHEMA, value.removeprefix(PIECE_HEADER))
        pieces = self._pieces.setdefault(piece["message"], [])
        pieces.append(piece["data"])
        return b"".join(self._pieces.pop(piece["message"])) if len(pieces) == piece["count"] else None


@dataclass(frozen=True)
class Layout:
    """One writer schema of a table topic, as the control topic publishes it."""

    header: str  # in hex
    shape: Shape
    key_schema: AvroSchema
    value_schema: AvroSchema
    key_header: str = ""

    @classmethod
    def of(cls, shape: Shape) -> Layout:
        schema = event_schema(shape)
        return cls(header_of(schema).hex(), shape, key_schema(shape), schema)


def split_header(message: bytes) -> tuple[str, memoryview]:
    size = HEADER_BYTES[message[0]]
    return message[:size].hex(), memoryview(message)[size:]


def write_avro(schema: AvroSchema, record: Any) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, record)
    return buffer.getvalue()


def read_avro(schema: AvroSchema, body: bytes | memoryview) -> Any:
    return fastavro.schemaless_reader(io.BytesIO(body), schema, None)
