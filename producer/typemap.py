"""From PostgreSQL's types to the lake's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from producer.source import Attribute, PgType
from schemas.columns import MAX_PRECISION, STRING, ColumnType, Kind

_UNBOUNDED_NUMERIC = ColumnType(Kind.DECIMAL, MAX_PRECISION, 18)
_BUILTIN = {
    "bool": Kind.BOOLEAN,
    "int2": Kind.SHORT,
    "int4": Kind.INTEGER,
    "int8": Kind.LONG,
    "float4": Kind.FLOAT,
    "float8": Kind.DOUBLE,
    "date": Kind.DATE,
    "timestamp": Kind.TIMESTAMP_NTZ,
    "timestamptz": Kind.TIMESTAMP,
    "bytea": Kind.BINARY,
}
_PGVECTOR = ("vector", "halfvec")
_TEXT_AND_VARCHAR = {25, 1043}


@dataclass(frozen=True)
class Mapped:
    type: ColumnType
    delimiter: str = ","  # between the elements of an array's text


def map_type(attribute: Attribute, types: Mapping[int, PgType]) -> Mapped:
    kind, modifier = under_domains(attribute.type_oid, attribute.modifier, types)
    if not kind.is_builtin and kind.name in _PGVECTOR and kind.length == -1:
        return Mapped(ColumnType(Kind.FLOAT, array=True))
    if not kind.element:
        return Mapped(_scalar(kind, modifier))
    element = _scalar(*under_domains(kind.element, modifier, types))
    return Mapped(replace(element, array=True), types[kind.element].delimiter)


def prints_alike(left_oid: int, right_oid: int) -> bool:
    """Whether the same stored bytes have the same text under both types."""
    return left_oid == right_oid or {left_oid, right_oid} <= _TEXT_AND_VARCHAR


def under_domains(oid: int, modifier: int, types: Mapping[int, PgType]) -> tuple[PgType, int]:
    kind = types[oid]
    while kind.base:
        kind, modifier = types[kind.base], kind.base_modifier
    return kind, modifier


def _scalar(kind: PgType, modifier: int) -> ColumnType:
    if not kind.is_builtin or kind.name != "numeric":
        return ColumnType(_BUILTIN.get(kind.name, Kind.STRING)) if kind.is_builtin else STRING
    if modifier < 0:
        return _UNBOUNDED_NUMERIC
    # The scale is 11 bits with a sign, and may exceed the precision.
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
    digits = max(precision - scale, 0) + max(scale, 0)
    return ColumnType(Kind.DECIMAL, digits, max(scale, 0)) if digits <= MAX_PRECISION else STRING
