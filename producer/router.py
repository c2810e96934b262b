"""Turns the stream's messages into events on each table's topic."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
import psycopg

from producer.encoding.encoder import Encoded, Encoder, avro_long
from producer.filtering import DROPPED
from producer.follower import Follower
from producer.history import commit_of
from producer.layouts import Layouts
from producer.limits import RowTooLargeError, check_event_sizes
from producer.open_keys import MOST_OPEN_KEYS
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
from producer.postgres import is_outage, without_values
from producer.registry import Registry
from producer.routes import Route, Writer
from producer.sink import EventSinks, into_pieces
from producer.topics import Topics
from schemas.events import MAX_MESSAGE_BYTES, write_avro
from schemas.kernel import Ints

_LARGE_EVENT_BYTES = 2000

type _Written = tuple[Ints, Encoded]  # one heap's changes


class Router:
    def __init__(self, registry: Registry, sinks: EventSinks, topics: Topics, layouts: Layouts, epoch: int) -> None:
        self._registry = registry
        self._sinks = sinks
        self._topics = topics
        self._epoch = epoch
        self._relations: dict[int, tuple[Relation, dict[int, Route]]] = {}  # the routes go by the table's id
        self._layouts = layouts
        self.has_uncut_changes = False
        self.last_commit = registry.cut.last_commit

    def send(self, messages: Messages, rows: Ints) -> None:
        """The catalog must have been read after the transactions of these rows."""
        if len(rows):
            self.has_uncut_changes, self.last_commit = True, commit_of(rows[-1])
        start = 0
        for index in np.flatnonzero((rows[:, KIND] == RELATION) | (rows[:, KIND] == TRUNCATE)).tolist():
            self._send_changes(messages.text, rows[start:index])
            row, start = rows[index], index + 1
            if row[KIND] == RELATION:
                self._relations[int(row[OID])] = parse_relation(messages.body(row), self._registry.codec or "utf-8"), {}
            else:
                for oid in parse_truncate(messages.body(row)):
                    for route in self._routes(oid):
                        route.writer(self._layouts, int(row[LSN]))  # its Relation message counts, rows or none
                        self.send_truncate(route.follower, oid, row)
        self._send_changes(messages.text, rows[start:])

    def send_read_rows(self, follower: Follower, encoder: Encoder, text: bytearray, lines: Ints, kinds: Ints) -> None:
        """Lines of COPY, each as an update or a delete."""
        writer, heaps = Writer(encoder, self._layouts.of(follower.table.topic, encoder.shape)), []
        for oid in np.unique(lines[:, OID]).tolist():
            chosen = lines[:, OID] == oid
            heaps += self._encode(follower, writer, text, lines[chosen], kinds[chosen])
        self._produce(follower, heaps)

    def send_marker(self, follower: Follower, operation: str, facts: Ints) -> None:
        self._send_to_all(follower, operation, follower.table.oid, facts)

    def send_truncate(self, follower: Follower, oid: int, facts: Ints) -> None:
        """The cut carries it for a mirror. The event tells the other modes, and other consumers."""
        follower.truncate(oid, (int(facts[LSN]), int(facts[ORDINAL])))
        self._send_to_all(follower, "truncate", oid, facts)

    def _routes(self, oid: int) -> Iterator[Route]:
        for follower in self._registry.by_heap.get(oid, ()):
            if follower.notes.stop:
                continue
            if oid not in self._relations:
                raise ProtocolError(f"A pgoutput change came before the Relation message of OID {oid}.")
            relation, routes = self._relations[oid]
            if (route := routes.get(follower.table.id)) is None or route.follower is not follower:
                route = routes[follower.table.id] = Route(relation, follower, oid)
            yield route

    def _send_changes(self, text: bytearray, rows: Ints) -> None:
        if not len(rows):
            return
        rows = rows[np.argsort(rows[:, OID], kind="stable")]
        by_table = defaultdict[Follower, list[_Written]](list)
        for changes in np.split(rows, np.flatnonzero(np.diff(rows[:, OID])) + 1):
            for route in self._routes(int(changes[0, OID])):
                by_table[route.follower] += self._follow(route, text, changes)
        for follower, heaps in by_table.items():
            self._produce(follower, heaps)

    def _follow(self, route: Route, text: bytearray, changes: Ints) -> list[_Written]:
        follower, oid, last_lsn = route.follower, int(changes[0, OID]), int(changes[-1, LSN])
        writer = route.writer(self._layouts, last_lsn)
        if last_lsn >= follower.heaps[oid].since:
            if follower.matchers[oid].in_doubt and last_lsn >= follower.notes.held_until:
                follower.matchers[oid].confirm(follower.heaps[oid].latest.attributes)
            if column := route.doubtful_enum(writer.encoder, text, changes):
                follower.renew(
                    f"column {column} has an enum type whose new labels may have been renamed", unbroken=True
                )
        if writer.filter is None:
            return self._encode(follower, writer, text, changes, None)
        kinds = self._filter(follower, writer, text, changes)
        return self._encode(follower, writer, text, changes[kinds != DROPPED], kinds[kinds != DROPPED])

    def _filter(self, follower: Follower, writer: Writer, text: bytearray, changes: Ints) -> Ints:
        """Changes that cannot be tested are not sent. A new copy makes up for them, or stops at the row at fault."""
        assert writer.filter
        oid, cause = int(changes[0, OID]), "its columns cannot be found"
        try:
            if not writer.is_blind:
                kinds, keys = writer.filter.apply(self._registry.connection, text, changes)
                follower.open_keys.update((oid, key) for key in keys)
                if len(follower.open_keys) > MOST_OPEN_KEYS:
                    follower.renew("too many rows may have entered its `where` without their large values")
                return kinds
        except psycopg.Error as error:
            if is_outage(error):
                raise
            cause = without_values(error)
            self._registry.judge.forget()
            self._registry.look_again()
        follower.break_events()
        if changes[-1, LSN] >= follower.heaps[oid].since:
            follower.renew(f"its `where` failed on a change ({cause})")
        return np.full(len(changes), DROPPED)

    def _encode(
        self, follower: Follower, writer: Writer, text: bytearray, changes: Ints, kinds: Ints | None
    ) -> list[_Written]:
        if not len(changes):
            return []
        oid, layout = int(changes[0, OID]), writer.layout
        value_head = bytes.fromhex(layout.header) + avro_long(self._epoch) + avro_long(oid)
        key_head = bytes.fromhex(layout.key_header) + avro_long(follower.table.oid)
        encoded = writer.encoder.events(text, changes, key_head, value_head, kinds)
        counts = changes[-1, LSN] >= follower.heaps[oid].since
        if counts and (too_large := list(filter(follower.builder.can_widen, encoded.too_large))):
            follower.widen(too_large)
        try:
            check_event_sizes(encoded, writer.encoder.shape, len(layout.key_header) // 2)
        except RowTooLargeError as error:
            follower.break_events()
            if counts:
                follower.stop_at_row(error)
            return []

        tally = follower.tally
        tally.count(len(changes), layout.header, int(changes[0, COMMIT_TIME]))
        tally.size += len(encoded.data)
        tally.rescued += encoded.rescued
        tally.largest_row = max(tally.largest_row, encoded.largest)
        return [(changes, encoded)]

    def _produce(self, follower: Follower, heaps: list[_Written]) -> None:
        if not heaps:
            return
        records = list(chain.from_iterable(encoded.records() for _, encoded in heaps))
        keys, values, topic = records[::2], records[1::2], follower.table.topic
        if len(heaps) > 1:  # the apply job counts on each Kafka partition being in the order of the source
            changes = np.concatenate([changes for changes, _ in heaps])
            order = np.lexsort((changes[:, ORDINAL], changes[:, LSN])).tolist()
            keys, values = [keys[n] for n in order], [values[n] for n in order]
        are_large = sum(len(encoded.data) for _, encoded in heaps) >= _LARGE_EVENT_BYTES * len(keys)
        sink = self._sinks.for_topic(topic, are_large=are_large and self._topics.takes_large_batches(topic))
        if all(encoded.largest <= MAX_MESSAGE_BYTES for _, encoded in heaps):
            sink.send_all(topic, keys, values)
            return
        for key, value in zip(keys, values, strict=True):
            for piece in into_pieces(value):
                sink.send(topic, key, piece)

    def _send_to_all(self, follower: Follower, operation: str, oid: int, facts: Ints) -> None:
        """An event with no row, on every partition."""
        layout = self._layouts.of(follower.table.topic, follower.table.shape)
        lsn, ordinal, xid, commit_time = facts[[LSN, ORDINAL, XID, COMMIT_TIME]].tolist()
        event = {"epoch": self._epoch, "relation_oid": oid, "op": operation, "lsn": lsn, "ordinal": ordinal}
        event |= {"xid": xid, "commit_time": commit_time, "old": None, "new": None, "unchanged": []}
        key = write_avro(layout.key_schema, {"table_oid": follower.table.oid, "key": {}})
        key, value = (
            bytes.fromhex(layout.key_header) + key,
            bytes.fromhex(layout.header) + write_avro(layout.value_schema, event),
        )
        topic = follower.table.topic
        for partition in range(self._topics.partitions(topic)):
            self._sinks.for_topic(topic).send(topic, key, value, partition)
            follower.tally.count(1, layout.header, commit_time)
