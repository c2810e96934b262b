"""How the rows under one Relation message are written for one table: which column each field is, and which flow."""

from dataclasses import dataclass, replace
from typing import Any

from producer.encoding.encoder import Encoder, avro_long
from producer.filtering import Filter
from producer.follower import Follower
from producer.layouts import Layouts
from producer.matching import Numbers, guess
from producer.pgoutput import Relation
from producer.typemap import prints_alike
from schemas.columns import STRING, Column, ColumnType, Kind, Shape
from schemas.events import Layout, key_schema, read_avro
from schemas.kernel import Ints
from schemas.lsn import Lsn


@dataclass(frozen=True)
class Writer:
    encoder: Encoder
    layout: Layout
    filter: Filter | None = None
    is_blind: bool = False  # a column of its `where` cannot be found among the fields


class Route:
    def __init__(self, relation: Relation, follower: Follower, oid: int) -> None:
        self.follower = follower
        self._relation = relation
        self._oid = oid
        self._numbers: Numbers = ()
        self._proved_since: Lsn | None = None  # the `HeapNotes.since` under which `_numbers` was matched
        self._built: tuple[tuple[object, ...], Writer] | None = None

    def writer(self, layouts: Layouts, lsn: Lsn) -> Writer:
        follower = self.follower
        if self._proved_since != follower.heaps[self._oid].since:
            self._match(lsn)
        inputs = (self._numbers, follower.table.topic, follower.table.shape, follower.ruling.condition)
        inputs_now = (*inputs, follower.heaps[self._oid].latest.attributes, follower.ruling.is_private)
        if self._built is None or self._built[0] != inputs_now:
            encoder = self._encoder()
            self._built = (
                inputs_now,
                self._with_filter(Writer(encoder, layouts.of(follower.table.topic, encoder.shape))),
            )
        return self._built[1]

    def _match(self, lsn: Lsn) -> None:
        follower, notes = self.follower, self.follower.heaps[self._oid]
        if lsn >= notes.since:
            numbers = follower.matchers[self._oid].match(self._relation, notes.latest.attributes, follower.types)
            if numbers is None:
                follower.renew("its columns changed in a way that the stream cannot follow")
            elif not self._sends_identity(numbers):
                follower.renew("its key or replica identity changed for a while")
            else:
                self._numbers, self._proved_since = numbers, notes.since
                return
        if self._proved_since is None:
            self._numbers = guess(self._relation, notes.earlier, notes.latest.attributes)
        if not self._sends_identity(self._numbers):
            follower.break_events()

    def _root_ids(self) -> dict[int, int]:
        """The table's column id for each attnum of the heap. A leaf's differ from its root's."""
        ids = {column.name: column.number for column in self.follower.source.root.columns}
        columns = self.follower.heaps[self._oid].latest.columns
        return {each.number: ids[each.name] for each in columns if each.name in ids}

    def _sends_identity(self, numbers: Numbers) -> bool:
        table, ids, relation = self.follower.table, self._root_ids(), self._relation
        sent = {ids.get(n) for n, field in zip(numbers, relation.columns, strict=True) if field.in_identity}
        if relation.identity == "f":
            return sent >= set(table.shape.key)
        needs_old_rows = self.follower.ruling.condition and table.policy.mode.keeps_every_change
        return bool(table.shape.key) and sent == set(table.shape.key) and not needs_old_rows

    def _encoder(self) -> Encoder:
        follower, ids = self.follower, self._root_ids()
        present, fields = {column.id: column for column in follower.table.shape.columns}, list[Column]()
        for place, (field, number) in enumerate(zip(self._relation.columns, self._numbers, strict=True), 1):
            now = present.get(ids.get(number, 0))
            column = self._former_column(number, field.type_oid, now) or now or Column(-place, field.name, STRING)
            fields.append(Column(column.id, field.name, column.type, hashed=column.hashed))
        # Under column rules, a field that the table does not have is private, or may have been.
        columns = tuple(field for field in fields if field.id > 0 or not follower.ruling.is_private)
        key = follower.table.shape.key if {column.id for column in columns} >= set(follower.table.shape.key) else ()
        return Encoder(Shape(columns, key), follower.builder.dialect, tuple(fields))

    def _former_column(self, number: int, type_oid: int, now: Column | None) -> Column | None:
        """A history keeps the last values of a column that has since been dropped, or given another type."""
        follower, notes = self.follower, self.follower.heaps[self._oid]
        earlier = notes.earlier or notes.settled
        if not 0 < number <= len(earlier):
            return None
        latest = notes.latest.attributes[number - 1]
        if not latest.dropped and (now is None or prints_alike(type_oid, latest.type_oid)):
            return None
        column = next((each for each in follower.notes.former_columns if each.name == earlier[number - 1].name), None)
        is_safe = column and column.id not in follower.table.policy.hidden and column.hashed == (now or column).hashed
        return column if is_safe else None

    def _with_filter(self, writer: Writer) -> Writer:
        follower, ids = self.follower, self._root_ids()
        if (condition := follower.ruling.condition) is None:
            return writer
        places = {ids[number]: place for place, number in enumerate(self._numbers) if number in ids}
        missing = {each.name: each.missing for each in follower.source.heaps[self._oid].columns}
        codec = writer.encoder.dialect.codec or "utf-8"
        defaults = {
            number: None if (text := missing.get(name)) is None else text.encode(codec)
            for number, (name, _) in condition.casts.items()
            if number not in places
        }
        is_blind = bool(defaults) and 0 in self._numbers
        has_old_rows = self._relation.identity == "f"
        return replace(
            writer,
            filter=Filter(condition, writer.encoder, places, defaults, has_old_rows),
            is_blind=is_blind or not places.keys() >= set(writer.encoder.shape.key),
        )

    def doubtful_enum(self, encoder: Encoder, text: bytearray, changes: Ints) -> str | None:
        """A label that is new to us may have been added, used and renamed. Then its old text is in these rows.

        With one new label, knowing every text in the rows rules that out. Two could have swapped names.
        """
        notes, condition, ids = self.follower.heaps[self._oid], self.follower.ruling.condition, self._root_ids
        if notes.settled is notes.latest.attributes:
            return None
        for field, number in zip(encoder.fields, self._numbers, strict=True):
            now = notes.latest.attributes[number - 1]
            known = notes.settled[number - 1].labels if number <= len(notes.settled) else self.follower.known_labels
            new = now.labels.keys() - known.keys()
            if new and (field.id > 0 or (condition and ids().get(number) in condition.casts)):
                safe = {label for key, (label, _) in now.labels.items() if len(new) == 1 or key not in new}
                if not safe.issuperset(_texts(encoder, field, text, changes)):
                    return field.name
        return None


def _texts(encoder: Encoder, column: Column, text: bytearray, changes: Ints) -> set[str]:
    """The distinct values or array elements of one column, found by writing it as the key."""
    as_text = replace(column, type=ColumnType(Kind.STRING, array=column.type.array), hashed="")
    probe = Shape(tuple(as_text if each is column else each for each in encoder.fields), (column.id,))
    schema, found = key_schema(probe), set[Any]()
    for key in set(Encoder(probe, encoder.dialect).events(text, changes, avro_long(0), b"").records()[::2]):
        value, rescued = read_avro(schema, key)["key"].values()
        found.update(value if isinstance(value, list) else [value], (rescued or {}).values())
    return found - {None}
