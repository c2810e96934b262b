"""Decodes the events of a chunk that count, into the table's present columns."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa

from schemas.arrow_rows import Rows, stored_schema
from schemas.columns import Column, Shape
from schemas.decoding import DamagedRecordError, Mask, Records
from schemas.events import UNCHANGED_SCHEMA, Layout, read_avro
from schemas.kernel import Ints
from spark_apply.added_columns import TRUNCATE, Facts, facts_of
from spark_apply.ordering import FACTS, Span, bodies
from spark_apply.rows import concat, conform


@dataclass(frozen=True)
class Events:
    """Events go by their place in the chunk."""

    parts: Ints
    operations: Ints
    lsns: Ints
    ordinals: Ints
    xids: Ints
    times: Ints
    old: Rows  # the identities that deletes and changes of key name
    old_events: Ints
    new: Rows
    new_events: Ints
    unchanged: dict[int, Mask]  # by column id, the events that leave its value out

    def facts(self, chosen: Ints, operations: Ints | None = None) -> Facts:
        numbers = (each[chosen] for each in (self.lsns, self.ordinals, self.xids, self.times))
        return facts_of(self.operations[chosen] if operations is None else operations, *numbers)


def decode(chunk: pa.Table, span: Span, layouts: Mapping[str, Layout], columns: tuple[Column, ...]) -> Events | None:
    """None if no event counts. New rows get these columns."""
    shape, layout_of = span.table.shape, chunk["layout"].to_numpy()
    live = counts(chunk, span) & (chunk["op"].to_numpy() < TRUNCATE)
    values = chunk["value"].combine_chunks()
    unchanged = defaultdict[int, Mask](lambda: np.zeros(len(chunk), np.bool_))
    sides = []
    for place in np.unique(layout_of[live]):
        written, chosen = layouts[span.headers[place]].shape, np.flatnonzero(live & (layout_of == place))
        records, ends = bodies(values)
        records.cursors = records.cursors[chosen]
        records.longs(len(FACTS))
        has_old, old = records.optional_rows(stored_schema(written.identity))
        has_new, new = records.optional_rows(stored_schema(written.columns))
        for column_id, events in _left_out(records, written).items():
            unchanged[column_id][chosen[events]] = True
        if (records.cursors != ends[chosen]).any():
            raise DamagedRecordError
        old, new = conform(old, written.identity, shape.identity), conform(new, written.columns, columns)
        sides.append((old, chosen[has_old], new, chosen[has_new]))
    if not sides:
        return None
    olds, old_events, news, new_events = zip(*sides, strict=True)
    parts, operations, lsns, ordinals, xids, times = (chunk[name].to_numpy() for name in FACTS[1:])
    old_side, new_side = (concat(olds), np.concatenate(old_events)), (concat(news), np.concatenate(new_events))
    return Events(parts, operations, lsns, ordinals, xids, times, *old_side, *new_side, dict(unchanged))


def counts(chunk: pa.Table, span: Span) -> Mask:
    """Events before a part's floor are in its copy or were truncated, and a part that is gone needs none."""
    parts, lsns, ordinals = (chunk[name].to_numpy() for name in ("part", "lsn", "ordinal"))
    oids, places = np.unique(parts, return_inverse=True)

    def floor_of(oid: int) -> tuple[int, int]:
        part = span.table.parts.get(oid)
        if oid in span.unbroken:
            return 0, 0
        if part is None:
            return span.end.lsn, 0
        return part.floor if part.floor and part.since > span.start.cut else (0, 0)

    first_lsns, first_ordinals = np.array(list(map(floor_of, oids.tolist())))[places].T
    is_late: Mask = (lsns > first_lsns) | (lsns == first_lsns) & (ordinals >= first_ordinals)
    return is_late


def _left_out(records: Records, written: Shape) -> dict[int, list[int]]:
    """By column id, the records that name it as unchanged."""
    ids, found = {column.name: column.id for column in written.columns}, defaultdict(list)
    names_in = cache(lambda stored: read_avro(UNCHANGED_SCHEMA, stored))
    places, lists = records.texts()
    for place, stored in zip(places.tolist(), lists, strict=True):
        for name in names_in(stored):
            found[ids[name]].append(place)
    return found
