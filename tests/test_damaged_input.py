"""Truncated or damaged bytes get an error that names the message. What is still well formed is read as it stands."""

import io
import re
import struct
from itertools import pairwise

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from producer.encoding.encoder import Dialect, Encoder, avro_long
from producer.pgoutput import KIND, ORDINAL, ProtocolError, Scanner, parse_relation, parse_truncate
from schemas.columns import Column, ColumnType, Shape
from schemas.events import event_schema, row_schema
from tests.support import wire
from tests.test_encoder import rows_of, shapes

STRINGS = Shape(tuple(Column(n, name, ColumnType.parse("string")) for n, name in enumerate("abc", 1)), ())
ROW = ["1", None, "tab\there \\ N"]
BODIES = {
    "Insert": wire.change(b"I", new=ROW),
    "Update": wire.change(b"U", old=ROW, new=["2", "", "x"]),
    "Delete": wire.change(b"D", old=ROW),
    "Relation": wire.relation("abc"),
    "Truncate": b"T" + struct.pack(">IBII", 2, 0, 5, 6),
}
thorough = settings(max_examples=5 * settings().max_examples)


@st.composite
def damaged(draw, sound):
    data = bytearray(sound)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(
            st.binary(max_size=2) | st.sampled_from([b"\\", b"\t", b"n", b'"'])
        )
    return bytes(data)


def decode(schema, data):
    buffer = io.BytesIO(data)
    record = fastavro.schemaless_reader(buffer, schema, None, handle_unicode_errors="surrogateescape")
    assert buffer.read() == b""
    return record


def read_all(messages, shape=STRINGS):
    scanned, events = wire.scan(messages), []
    for row in scanned.rows:
        if row[KIND] == ord("R"):
            parse_relation(scanned.body(row), "utf-8")
        elif row[KIND] == ord("T"):
            parse_truncate(scanned.body(row))
        else:
            encoded = Encoder(shape, Dialect()).events(scanned.text, row[None], b"", avro_long(1) + avro_long(1))
            events.append(decode(event_schema(shape), encoded.record(1)))
    return events


def fields(row):
    return row and [None if text is None else text.encode(errors="surrogateescape") for text in [*row.values()][:-1]]


@pytest.mark.parametrize("name", BODIES)
def test_every_truncation_is_refused(name):
    read_all(wire.transaction(BODIES[name]))
    for size in range(1, len(BODIES[name])):
        with pytest.raises(ProtocolError, match=f"{name} message"):
            read_all(wire.transaction(BODIES[name][:size]))


@pytest.mark.parametrize(("place", "name"), [(0, "Begin"), (1, "Commit")])
def test_a_truncated_boundary_is_refused(place, name):
    for size in range(26, len(wire.transaction()[place])):
        messages = wire.transaction()
        messages[place] = messages[place][:size]
        with pytest.raises(ProtocolError, match=f"{name} message"):
            wire.scan(messages)


def test_a_change_outside_a_transaction_is_refused():
    with pytest.raises(ProtocolError, match="Insert message"):
        wire.scan(wire.transaction(BODIES["Insert"])[1:])


def test_no_position_is_given_inside_a_transaction():
    scanner, keepalive = Scanner(5), b"k" + struct.pack(">QQ?", 2**40, 0, False)
    begin, first, second, commit = wire.transaction(BODIES["Insert"], BODIES["Delete"])
    opening, middle = wire.scan([begin, first], scanner), wire.scan([keepalive], scanner)
    closing = wire.scan([second, commit], scanner)
    assert (opening.position, opening.complete, middle.position) == (5, 0, None)
    assert (closing.position, closing.complete, closing.rows[0, ORDINAL]) == (wire.COMMIT_LSN + 48, 1, 1)


@thorough
@given(st.sampled_from(list(BODIES.values())).flatmap(damaged))
def test_a_damaged_message_gives_no_row_that_it_does_not_spell(body):
    try:
        events = read_all(wire.transaction(body))
    except ProtocolError as error:
        assert " message" in str(error)
        return
    for event in events:
        old, new = (fields(event[side]) for side in ("old", "new"))
        spelled = b"".join(tag + wire.tuple_data(row) for tag, row in ((b"O", old), (b"N", new)) if row)
        # K is the other tag of an old row, and u the other tag of a field with no value.
        assert body[5:].translate(bytes.maketrans(b"Ku", b"On")) == spelled.translate(bytes.maketrans(b"Ku", b"On"))


@thorough
@given(damaged(b"".join(wire.transaction(*BODIES.values()))), st.lists(st.integers(0, 400)))
def test_a_damaged_stream_gives_an_error_or_whole_events(stream, cuts):
    ends = sorted({*cuts, 0, len(stream)})
    try:
        events = read_all([stream[start:end] for start, end in pairwise(ends)])
    except ProtocolError as error:
        assert " message" in str(error)
    else:
        assert all(event["old"] or event["new"] for event in events)


@thorough
@given(damaged(wire.copy_line(ROW) * 2))
def test_damaged_copy_data_gives_no_row_that_it_does_not_spell(lines):
    line = rb"\t".join([rb"(\\N|(?:[^\\\t\n]|\\[bfnrtv\\])*)"] * 3) + rb"\n"
    try:
        encoded = Encoder(STRINGS, Dialect()).lines(bytearray(lines), 2)
    except ProtocolError as error:
        assert "CopyData message" in str(error)
        assert not re.fullmatch(line * 2, lines)
        return
    escapes = dict(zip(b"bfnrtv\\", b"\b\f\n\r\t\v\\", strict=True))
    spelled = [
        None if field == rb"\N" else re.sub(rb"\\(.)", lambda found: bytes([escapes[found[1][0]]]), field)
        for field in re.fullmatch(line * 2, lines).groups()
    ]
    assert [field for row in encoded.records() for field in fields(decode(row_schema(STRINGS.columns), row))] == spelled


@given(st.data())
def test_a_damaged_value_of_any_type_still_gives_sound_avro(data):
    shape = data.draw(shapes())
    row = [text and data.draw(damaged(text.encode())) for text in data.draw(rows_of(shape))]
    (event,) = read_all(wire.transaction(wire.change(b"I", new=row)), shape)
    *values, rescued = event["new"].values()
    for column, text, value in zip(shape.columns, row, values, strict=True):
        assert (value is None and column.name not in (rescued or {})) == (text is None)
