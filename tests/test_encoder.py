"""The compiled encoder must write the very bytes that fastavro writes for the reference's values."""

import json
import math
import struct
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from producer.encoding.encoder import Dialect, Encoder, avro_long, encode_value
from schemas.columns import Column, ColumnType, Shape
from schemas.events import event_schema, key_schema, read_avro, row_schema, write_avro
from schemas.names import avro_field_names
from tests.support import wire
from tests.support.reference import comparable, lake_value

ODD_MOMENTS = st.sampled_from(["infinity", "-infinity", "0044-03-15 BC", "20255-01-01", "5874897-12-31"])
NUMERICS = st.sampled_from(["NaN", "Infinity", "-Infinity", "0"]) | st.from_regex(
    r"-?(0|[1-9][0-9]{0,41}|9{1,38})(\.([0-9]{1,42}|9{1,40}))?", fullmatch=True
)


def float_text(number):
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(repr(number), repr(number))


def moment_text(moment):
    return moment.isoformat(" ", "microseconds").rstrip("0").rstrip(".")


TEXTS = {
    "boolean": st.sampled_from("tf"),
    **{kind: (st.integers(-(2**63), 2**63) | st.integers()).map(str) for kind in ("short", "integer", "long")},
    "float": st.floats(width=32).map(float_text),
    "double": st.floats().map(float_text),
    "decimal": NUMERICS,
    "date": st.dates().map(date.isoformat) | ODD_MOMENTS,
    "timestamp_ntz": st.datetimes().map(moment_text) | ODD_MOMENTS,
    "timestamp": st.datetimes().map(lambda moment: moment_text(moment) + "+00") | ODD_MOMENTS,
    "binary": st.binary().map(lambda data: "\\x" + data.hex()),
    "string": st.text() | st.text('\\"\t\n\r{},N UL'),
}


def array_text(elements, shape):
    def element(text):
        is_bare = text and text.upper() != "NULL" and all(each.isalnum() or each in ".-" for each in text)
        return (
            "NULL" if text is None else text if is_bare else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
        )

    return shape.replace("_", ",".join(map(element, elements)))


@st.composite
def shapes(draw):
    columns = []
    for number, name in enumerate(
        draw(st.lists(st.text(min_size=1, max_size=8), min_size=1, max_size=6, unique=True)), 1
    ):
        kind = draw(st.sampled_from(list(TEXTS)))
        if kind == "decimal":
            precision = draw(st.integers(1, 38))
            kind = f"decimal({precision},{draw(st.integers(0, precision))})"
        columns.append(Column(number, name, ColumnType.parse(draw(st.sampled_from([kind, kind, f"array<{kind}>"])))))
    return Shape(tuple(columns), tuple(sorted(draw(st.sets(st.integers(1, len(columns)), max_size=2)))))


def rows_of(shape):
    def texts(kind):
        scalars = st.none() | TEXTS[kind.kind]
        forms = st.sampled_from(["{_}", "{_}", "{{_}}", "[0:3]={_}"])
        return st.none() | st.builds(array_text, st.lists(scalars, max_size=4), forms) if kind.array else scalars

    return st.tuples(*(texts(column.type) for column in shape.columns))


def record(shape, columns, row):
    texts = [row[shape.columns.index(column)] for column in columns]
    values = [
        lake_value(None if text is wire.UNCHANGED else text, str(c.type))
        for c, text in zip(columns, texts, strict=True)
    ]
    rescued = {column.name: text for column, text, (_, exact) in zip(columns, texts, values, strict=True) if not exact}
    fields = avro_field_names([column.name for column in columns])
    return dict(zip(fields, (value for value, _ in values), strict=True)) | {"_rescued_data": rescued or None}


@given(st.data())
def test_copied_rows_match_fastavro(data):
    shape = data.draw(shapes())
    rows = data.draw(st.lists(rows_of(shape), min_size=1, max_size=5))
    encoded = Encoder(shape, Dialect()).lines(bytearray(b"".join(map(wire.copy_line, rows))), len(rows))
    assert encoded.records() == [
        write_avro(row_schema(shape.columns), record(shape, shape.columns, row)) for row in rows
    ]


@given(st.data())
def test_copied_rows_reach_arrow_whole(data):
    shape = data.draw(shapes())
    rows = data.draw(st.lists(rows_of(shape), min_size=1, max_size=12))
    encoder = Encoder(shape, Dialect())
    batch = encoder.in_arrow(encoder.lines(bytearray(b"".join(map(wire.copy_line, rows))), len(rows)))
    batch.validate(full=True)
    for found, row in zip(batch.to_pylist(), rows, strict=True):
        *values, rescued = found.values()
        *wanted, wanted_rescued = record(shape, shape.columns, row).values()
        assert (comparable(values), rescued and json.loads(rescued)) == (comparable(wanted), wanted_rescued)


@given(st.data(), st.lists(st.sampled_from(["insert", "update", "move", "delete"]), min_size=1, max_size=4))
def test_events_match_fastavro(data, operations):
    shape = data.draw(shapes())
    bodies, expected = [], []
    for ordinal, operation in enumerate(operations):
        old = data.draw(rows_of(shape)) if operation in ("move", "delete") else None
        new = data.draw(rows_of(shape)) if operation != "delete" else None
        if operation == "update":
            new = [wire.UNCHANGED if data.draw(st.booleans()) else text for text in new]
        op = "update" if operation == "move" else operation
        bodies.append(wire.change(op[0].upper().encode(), old=old, new=new))
        if old and new and shape.key and all(old[n - 1] == new[n - 1] is not None for n in shape.key):
            old = None
        event = {"epoch": 3, "relation_oid": wire.OID, "op": op, "lsn": wire.COMMIT_LSN, "ordinal": ordinal}
        event |= {"xid": wire.XID, "commit_time": wire.COMMIT_TIME}
        event |= {"old": old and record(shape, shape.identity, old), "new": new and record(shape, shape.columns, new)}
        event["unchanged"] = [
            c.name for c, text in zip(shape.columns, new or (), strict=False) if text is wire.UNCHANGED
        ]
        key = {"table_oid": wire.OID, "key": record(shape, shape.key_columns, new or old)}
        expected += [write_avro(key_schema(shape), key), write_avro(event_schema(shape), event)]

    messages = wire.scan(wire.transaction(*bodies))
    heads = avro_long(wire.OID), avro_long(3) + avro_long(wire.OID)
    assert Encoder(shape, Dialect()).events(messages.text, messages.rows, *heads).records() == expected


def converted(text, kind, **dialect):
    column = Column(1, "v", ColumnType.parse(kind))
    row = read_avro(row_schema([column]), encode_value(column, text, Dialect(**dialect)).data)
    return row["v"], row["_rescued_data"] is None


def test_a_real_is_rounded_once():
    value, _ = converted("7.038531e-26", "float")
    assert struct.pack(">f", value).hex() == "15ae43fd"


@pytest.mark.parametrize(
    ("text", "kind", "value", "is_exact"),
    [
        ("007", "long", 7, False),
        ("0", "long", 0, True),
        ("seven", "long", None, False),
        ("1200.50", "double", 1200.5, True),
        ("9007199254740993", "double", 9007199254740992.0, False),
        ("1e400", "double", math.inf, False),
        ("1e-60", "float", 0.0, False),
        ("0.00", "float", 0.0, True),
        ("2023-02-29", "date", None, False),
        ("2024-12-31", "date", date(2024, 12, 31), True),
        ("31-12-24", "date", None, False),
        ("identity", "date", None, False),
        ("2024-01-01 UTC", "timestamp_ntz", None, False),
        ("2024-01-01 10:00:00", "date", date(2024, 1, 1), False),
        ("2024-01-01", "timestamp_ntz", datetime(2024, 1, 1), True),
    ],
)
def test_an_override_rescues_what_it_cannot_hold(text, kind, value, is_exact):
    assert converted(text, kind, converted=frozenset([1])) == (value, is_exact)


@given(
    st.lists(st.binary(max_size=3) | st.text(max_size=3).map(str.encode)), st.sampled_from(["utf-8", "cp1252", "cp874"])
)
def test_stored_text_is_converted_or_rescued(chunks, codec):
    stored, shape = b"".join(chunks), Shape((Column(1, "v", ColumnType.parse("string")),), (1,))
    messages = wire.scan(wire.transaction(wire.change(b"I", new=[stored])))
    key = Encoder(shape, Dialect(codec=codec)).events(messages.text, messages.rows, avro_long(0), b"").record(0)
    text, rescued = read_avro(key_schema(shape), key)["key"].values()
    try:
        expected = stored.decode(codec), None
    except UnicodeDecodeError:
        assert "\ufffd" in text
        text, expected = (
            text.replace("\ufffd", ""),
            (stored.decode(codec, "ignore").replace("\ufffd", ""), {"v": f"\\x{stored.hex()}"}),
        )
    assert (text, rescued) == expected
