"""The source's side of canonical.py: SQL over a heap called `t`.

A field has the lake's bytes only if the encoder would store that very value and rescue nothing. Any other value gives
bytes that no lake row has. No value makes an expression fail.
"""

from collections.abc import Sequence

from psycopg import sql

from producer.source import PgType
from producer.subject import Subject
from producer.typemap import map_type
from schemas.columns import INTEGERS, STRING, Column, ColumnType, Kind

_CASTS = {
    **dict.fromkeys(INTEGERS, "int8"),
    Kind.BOOLEAN: "bool",
    Kind.FLOAT: "float8",
    Kind.DOUBLE: "float8",
    Kind.DATE: "date",
    Kind.TIMESTAMP_NTZ: "timestamp",
    Kind.TIMESTAMP: "timestamptz",
    Kind.BINARY: "bytea",
}
# Only numbers that are sure to fit a float4, since any type can be called vector.
_NUMBER = "-?[0-9]{1,9}([.][0-9]{1,12})?(e[-+]?[0-2]?[0-9])?"
_VECTOR = f"^[[]({_NUMBER}(,{_NUMBER})*)?[]]$"


def digest(fields: Sequence[sql.Composable]) -> sql.Composable:
    template = "('x' || encode(substr(sha256(record_send(row({}))), 1, 8), 'hex'))::bit(64)::int8"
    return sql.SQL(template).format(sql.SQL(", ").join(fields))


def row_digest(subject: Subject) -> sql.Composable:
    partition = [sql.SQL("t.tableoid::int8")] if subject.shape.partitioned else []
    return digest([*(field(subject, column) for column in subject.shape.columns), *partition])


def is_mirrored(subject: Subject, column: Column) -> bool:
    """False under an override that only the encoder can carry out. The key of a hash must not reach the source."""
    if column.hashed or column.id in subject.dialect.always_rescued:
        return False
    if column.id not in subject.dialect.converted or column.type == STRING:
        return True
    source, target = map_type(subject.source.root.attributes[column.id - 1], subject.types).type, column.type
    targets = (*INTEGERS, Kind.DECIMAL) if source.kind in INTEGERS else (Kind.DECIMAL,)
    return source.array == target.array and source.kind in (*INTEGERS, Kind.DECIMAL) and target.kind in targets


def field(subject: Subject, column: Column) -> sql.Composable:
    value, kind, codec = sql.Identifier("t", column.name), column.type, subject.dialect.codec
    if not is_mirrored(subject, column):
        return sql.SQL("null::oid")
    if not kind.array:
        return _scalar(value, kind, codec)
    if not _base_type(subject, column).element:
        is_plain = sql.SQL("concat({}) ~ {}").format(value, _VECTOR)
        elements = sql.SQL("translate(concat({}), '[]', '{{}}')::float4[]::float8[]").format(value)
    else:
        is_plain = sql.SQL("cardinality({0}) = 0 or array_ndims({0}) = 1 and array_lower({0}, 1) = 1").format(value)
        if kind.kind in _CASTS:
            elements = sql.SQL("{}::{}[]").format(value, sql.SQL(_CASTS[kind.kind]))
        else:
            # In FROM, unnest would take a composite apart.
            each = _scalar(sql.SQL("u.element"), kind, codec)
            elements = sql.SQL("array(select {} from (select unnest({}) as element) u)").format(each, value)
    # The first 20 bytes are the array's header, and one byte is less than any element.
    template = "case when num_nulls({}) = 1 then null when {} then substr(array_send({}), 21) else '?' end"
    return sql.SQL(template).format(value, is_plain, elements)


def _scalar(value: sql.Composable, kind: ColumnType, codec: str | None) -> sql.Composable:
    if kind.kind in _CASTS:
        return sql.SQL("{}::{}").format(value, sql.SQL(_CASTS[kind.kind]))
    if kind.kind is Kind.DECIMAL:
        template = "case when abs({0}::numeric) < 1e38 then trim_scale({0} * {1}::numeric)::text "
        return sql.SQL(template + "when {0} is not null then '?' end").format(value, 10**kind.scale)
    # concat gives the type's output, which a cast to text may not. IS NULL would look inside a composite.
    text = "convert_to(concat({0}), 'SQL_ASCII')" if codec else "textsend(concat({0}))"
    return sql.SQL("case when num_nulls({0}) = 0 then " + text + " end").format(value)


def _base_type(subject: Subject, column: Column) -> PgType:
    kind = subject.types[subject.source.root.attributes[column.id - 1].type_oid]
    while kind.base:
        kind = subject.types[kind.base]
    return kind
