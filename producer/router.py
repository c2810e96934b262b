"""Turns the stream's messages into events on each table's topic."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from producer.encoding.encoder import Encoded, Encoder, avro_long
from producer.follower import Follower
from producer.history import commit_of
from producer.layouts import Layouts
from producer.limits import RowTooLargeError, check_row_sizes
from producer.matching import Numbers, match_by_name
from producer.pgoutput import (
    COMMIT_TIME,
    KIND,
    LSN,
    OID,
    ORDINAL,
    RELATION,
    TRUNCATE,
    XID,
    Messages,
    ProtocolError,
    Relation,
    parse_relation,
    parse_truncate,
)
from producer.registry import Registry
from producer.sink import Sink, into_pieces
from producer.topics import Topics
from producer.typemap import STRING
from schemas.columns import Column, ColumnType, Kind, Shape
from schemas.events import MAX_MESSAGE_BYTES, Layout, key_schema, read_avro, write_avro
from schemas.kernel import Ints
from schemas.lsn import Lsn

type _Written = tuple[Ints, Encoded]  # one heap's changes


@dataclass
class _Route:
    """A Relation message in force, and how its rows are written."""

    relation: Relation
    numbers: Numbers = ()
    proved_since: Lsn | None = None  # the `HeapNotes.since` under which `numbers` was matched
    built_from: tuple[object, ...] = ()
    writer: tuple[Encoder, Layout] | None = None


class Router:
    def __init__(self, registry: Registry, sink: Sink, topics: Topics, layouts: Layouts, epoch: int) -> None:
        self._registry = registry
        self._sink = sink
        self._topics = topics
        self._epoch = epoch
        self._routes: dict[int, _Route] = {}
        self._layouts = layouts
        self.has_uncut_changes = False
        self.last_commit = registry.cut.last_commit

    def send(self, messages: Messages, rows: Ints) -> None:
        """The catalog must have been read after the transactions of these rows."""
        if len(rows):
            self.has_uncut_changes, self.last_commit = True, commit_of(rows[-1])
        start = 0
        for index in np.flatnonzero((rows[:, KIND] == RELATION) | (rows[:, KIND] == TRUNCATE)).tolist():
            self._send_changes(messages, rows[start:index])
            row, start = rows[index], index + 1
            if row[KIND] == RELATION:
                self._routes[int(row[OID])] = _Route(
                    parse_relation(messages.body(row), self._registry.codec or "utf-8")
                )
            else:
                for oid in parse_truncate(messages.body(row)):
                    self._send_truncate(oid, row)
        self._send_changes(messages, rows[start:])

    def _send_changes(self, messages: Messages, rows: Ints) -> None:
        if not len(rows):
            return
        rows = rows[np.argsort(rows[:, OID], kind="stable")]
        by_table = defaultdict[Follower, list[_Written]](list)
        for changes in np.split(rows, np.flatnonzero(np.diff(rows[:, OID])) + 1):
            oid = int(changes[0, OID])
            follower = self._registry.by_heap.get(oid)
            if (
                follower
                and not follower.notes.stop
                and (encoded := self._encode(follower, oid, messages.text, changes))
            ):
                by_table[follower].append((changes, encoded))
        for follower, heaps in by_table.items():
            self._produce(follower, heaps)

    def _encode(self, follower: Follower, oid: int, text: bytearray, changes: Ints) -> Encoded | None:
        last_lsn = int(changes[-1, LSN])
        encoder, layout = self._writer(follower, oid, last_lsn)
        value_head = bytes.fromhex(layout.header) + avro_long(self._epoch) + avro_long(oid)
        key_head = bytes.fromhex(layout.key_header) + avro_long(follower.table.oid)
        encoded = encoder.events(text, changes, key_head, value_head)
        counts = last_lsn >= follower.heaps[oid].since
        if counts and follower.matchers[oid].in_doubt and last_lsn >= follower.notes.held_until:
            follower.matchers[oid].confirm(follower.heaps[oid].latest.attributes)
        if counts and (too_large := list(filter(follower.builder.can_widen, encoded.too_large))):
            follower.widen(too_large)
        elif counts and (column := self._doubtful_enum(follower, oid, encoder, text, changes)):
            follower.renew(f"column {column} has an enum type whose new labels may have been renamed")
        try:
            check_row_sizes(encoded, encoder.shape, key_header=len(layout.key_header) // 2)
        except RowTooLargeError as error:
            if counts:
                follower.stop_at_row(error)
            return None

        tally = follower.tally
        tally.count(len(changes), layout.header, int(changes[0, COMMIT_TIME]))
        tally.size += len(encoded.data)
        tally.rescued += encoded.rescued
        tally.largest_row = max(tally.largest_row, encoded.largest)
        return encoded

    def _produce(self, follower: Follower, heaps: list[_Written]) -> None:
        records = list(chain.from_iterable(encoded.records() for _, encoded in heaps))
        keys, values, topic = records[::2], records[1::2], follower.table.topic
        if len(heaps) > 1:  # the apply job counts on each Kafka partition being in the order of the source
            changes = np.concatenate([changes for changes, _ in heaps])
            order = np.lexsort((changes[:, ORDINAL], changes[:, LSN])).tolist()
            keys, values = [keys[n] for n in order], [values[n] for n in order]
        if all(encoded.largest <= MAX_MESSAGE_BYTES for _, encoded in heaps):
            self._sink.send_all(topic, keys, values)
            return
        for key, value in zip(keys, values, strict=True):
            for piece in into_pieces(value):
                self._sink.send(topic, key, piece)

    def _send_truncate(self, oid: int, row: Ints) -> None:
        """The cut carries it for the lake. The event tells other consumers, on every partition."""
        follower = self._registry.by_heap.get(oid)
        if follower is None or follower.notes.stop:
            return
        lsn, ordinal, xid, commit_time = row[[LSN, ORDINAL, XID, COMMIT_TIME]].tolist()
        _, layout = self._writer(follower, oid, lsn)
        follower.truncate(oid, (lsn, ordinal))
        event = {"epoch": self._epoch, "relation_oid": oid, "op": "truncate", "lsn": lsn, "ordinal": ordinal}
        event |= {"xid": xid, "commit_time": commit_time, "old": None, "new": None, "unchanged": []}
        key = bytes.fromhex(layout.key_header) + write_avro(
            layout.key_schema, {"table_oid": follower.table.oid, "key": {}}
        )
        value = bytes.fromhex(layout.header) + write_avro(layout.value_schema, event)
        for partition in range(self._topics.partitions(follower.table.topic)):
            self._sink.send(follower.table.topic, key, value, partition)
            follower.tally.count(1, layout.header, commit_time)

    def _writer(self, follower: Follower, oid: int, lsn: Lsn) -> tuple[Encoder, Layout]:
        route = self._routes.get(oid)
        if route is None:
            raise ProtocolError(f"A pgoutput change came before the Relation message of OID {oid}.")
        if route.proved_since != follower.heaps[oid].since:
            self._match(follower, oid, route, lsn)
        inputs = (route.numbers, follower.table.topic, follower.table.shape, follower.heaps[oid].latest.attributes)
        if route.writer is None or route.built_from != inputs:
            encoder = _event_encoder(follower, oid, route)
            route.built_from, route.writer = inputs, (encoder, self._layouts.of(follower.table.topic, encoder.shape))
        return route.writer

    def _match(self, follower: Follower, oid: int, route: _Route, lsn: Lsn) -> None:
        notes, relation = follower.heaps[oid], route.relation
        if lsn >= notes.since:
            numbers = follower.matchers[oid].match(relation, notes.latest.attributes, follower.types)
            if numbers is None:
                follower.renew("its columns changed in a way that the stream cannot follow")
            elif not _sends_key(relation, numbers, follower.table.shape, _root_ids(follower, oid)):
                follower.renew("its key or replica identity changed for a while")
            else:
                route.numbers, route.proved_since = numbers, notes.since
                return
        route.numbers = match_by_name(relation, notes.latest.attributes)

    def _doubtful_enum(
        self, follower: Follower, oid: int, encoder: Encoder, text: bytearray, changes: Ints
    ) -> str | None:
        """A label that is new to us may have been added, used and renamed. Then its old text is in these rows.

        With one new label, knowing every text in the rows rules that out. Two could have swapped names.
        """
        notes = follower.heaps[oid]
        if notes.settled is notes.latest.attributes:
            return None
        for field, number in zip(encoder.fields, self._routes[oid].numbers, strict=True):
            now = notes.latest.attributes[number - 1]
            known = notes.settled[number - 1].labels if number <= len(notes.settled) else follower.known_labels
            new = now.labels.keys() - known.keys()
            if field.id > 0 and new:
                safe = {label for key, (label, _) in now.labels.items() if len(new) == 1 or key not in new}
                if not safe.issuperset(_texts(encoder, field, text, changes)):
                    return field.name
        return None


def _texts(encoder: Encoder, column: Column, text: bytearray, changes: Ints) -> set[str]:
    """The distinct values or array elements of one column, found by writing it as the key."""
    as_text = replace(column, type=ColumnType(Kind.STRING, array=column.type.array))
    probe = Shape(tuple(as_text if each is column else each for each in encoder.fields), (column.id,))
    schema, found = key_schema(probe), set[Any]()
    for key in set(Encoder(probe, encoder.dialect).events(text, changes, avro_long(0), b"").records()[::2]):
        value, rescued = read_avro(schema, key)["key"].values()
        found.update(value if isinstance(value, list) else [value], (rescued or {}).values())
    return found - {None}


def _root_ids(follower: Follower, oid: int) -> dict[int, int]:
    """The table's column id for each attnum of a heap. A leaf's differ from its root's."""
    ids = {column.name: column.id for column in follower.table.shape.columns}
    return {each.number: ids[each.name] for each in follower.heaps[oid].latest.columns if each.name in ids}


def _sends_key(relation: Relation, numbers: Numbers, shape: Shape, ids: dict[int, int]) -> bool:
    sent = {ids.get(n) for n, field in zip(numbers, relation.columns, strict=True) if field.in_identity}
    return sent >= set(shape.key) if relation.identity == "f" else bool(shape.key) and sent == set(shape.key)


def _event_encoder(follower: Follower, oid: int, route: _Route) -> Encoder:
    shape, ids = follower.table.shape, _root_ids(follower, oid)
    types = {column.id: column.type for column in shape.columns}
    fields = tuple(
        Column(ids[number], field.name, types[ids[number]]) if number in ids else Column(-place, field.name, STRING)
        for place, (field, number) in enumerate(zip(route.relation.columns, route.numbers, strict=True), 1)
    )
    # Under column rules, a field that the table does not have is private, or may have been.
    columns = tuple(field for field in fields if field.id > 0 or not follower.notes.names)
    key = shape.key if {column.id for column in columns} >= set(shape.key) else ()
    return Encoder(Shape(columns, key), follower.builder.dialect, fields)
