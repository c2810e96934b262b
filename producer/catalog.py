"""Reads the catalog under one snapshot, and tells cheaply whether it has moved since."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from producer import catalog_sql
from producer.postgres import Connection, codec_of, one_row
from producer.source import Attribute, Heap, Listing, Name, PgType, Publication, Reading, SourceTable, UniqueIndex
from schemas.kernel import Ints


@dataclass(frozen=True)
class Snapshot:
    first_unassigned: int
    running: list[int]

    @classmethod
    def parse(cls, text: str) -> Snapshot:
        _, end, running = text.split(":")
        return cls(int(end), [int(xid) & 0xFFFFFFFF for xid in running.split(",") if xid])

    def shows(self, xids: Ints) -> bool:
        return not self.hides(xids).any()

    def hides(self, xids: Ints) -> NDArray[np.bool_]:
        """Which of these committed transactions, whose ids wrap at 32 bits, are not visible."""
        is_later: NDArray[np.bool_] = ((xids - self.first_unassigned) & 0x80000000) == 0
        return is_later | np.isin(xids, self.running)


@dataclass(frozen=True)
class _Listed:
    name: Name
    kind: str
    schema_oid: int
    parent: int | None
    attached_by: str | None
    columns: list[str] | None  # of a partitioned root


class Catalog:
    _also_stamped: tuple[str, ...] = ()

    def __init__(self, connection: Connection, publication: str) -> None:
        self._connection = connection
        self._publication = publication
        self._watched: list[int] = []
        self._stamp: str | None = None
        self.snapshot: Snapshot | None = None

    def has_moved(self) -> bool:
        """Since the last reading. Either way `snapshot` is new afterwards."""
        return self._take_stamp() != self._stamp

    def forget(self) -> None:
        self._stamp = None

    def listing(self) -> Listing:
        return self.read(lambda _: (), remember=False).listing

    def read(self, choose: Callable[[Listing], Collection[int]], *, remember: bool = True) -> Reading:
        with self._connection.transaction():
            self._connection.execute("set transaction isolation level repeatable read, read only")
            listed = {
                oid: _Listed(Name(oid, schema, name), *facts)
                for oid, schema, name, *facts in self._rows(catalog_sql.LISTING)
            }
            lines = {oid: _lineage(listed, oid) for oid in listed}
            listing = Listing(
                {oid: each.name for oid, each in listed.items() if each.parent is None and each.kind != "f"},
                {oid: line[-1].name.oid for oid, line in lines.items()},
                {line[0].name: line[-1].name for line in lines.values() if len(line) > 1},
                {oid: frozenset(each.columns) for oid, each in listed.items() if each.columns},
                [name for (name,) in self._rows(catalog_sql.SCHEMAS)],
                self._read_publication(),
            )
            roots = set(choose(listing))
            members = [oid for oid, root in listing.root_of.items() if root in roots]
            heaps, types = self._read_heaps({oid: lines[oid] for oid in members}, listing.publication)
            heaps = {oid: self._as_captured(heap, listing.publication) for oid, heap in heaps.items()}
            if remember:
                self._watched = [*members, *types.composite_relations]
                self._stamp = self._take_stamp()
        tables = {oid: SourceTable(heaps[oid], {}, codec_of(self._connection)) for oid in sorted(roots)}
        for oid, heap in heaps.items():
            if heap.kind != "p":
                tables[listing.root_of[oid]].heaps[oid] = heap
        return Reading(listing, tables, types.by_oid)

    def _as_captured(self, heap: Heap, publication: Publication | None) -> Heap:
        return heap

    def _rows(self, query: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self._connection.execute(query.encode(), parameters or None).fetchall()

    def _take_stamp(self) -> str:
        query = catalog_sql.stamp(self._connection.info.server_version, self._also_stamped)
        snapshot, stamp = one_row(self._connection, query, {"watched": self._watched})
        self.snapshot = Snapshot.parse(snapshot)
        return str(stamp)

    def _read_publication(self) -> Publication | None:
        found = self._rows(catalog_sql.PUBLICATION, self._publication)
        if not found:
            return None
        oid, stamp, comment, is_owned, sends_everything, sends_generated, has_all_tables = found[0]
        rows = self._rows(catalog_sql.PUBLICATION_ROWS, oid)
        has_schemas = self._connection.info.server_version >= 150000
        return Publication(
            oid,
            self._publication,
            stamp,
            comment == catalog_sql.OUR_COMMENT,
            is_owned,
            sends_everything,
            sends_generated,
            has_all_tables,
            rows={table: row for table, row, _ in rows},
            filtered=frozenset(table for table, _, is_filtered in rows if is_filtered),
            schemas=dict(self._rows(catalog_sql.PUBLICATION_SCHEMAS, oid)) if has_schemas else {},
        )

    def _read_heaps(
        self, lines: dict[int, list[_Listed]], publication: Publication | None
    ) -> tuple[dict[int, Heap], _Types]:
        oids = list(lines)
        # A publication that is yet to be made will send them where the server can.
        sends_stored = publication.sends_generated if publication else self._connection.info.server_version >= 180000
        attribute_rows = self._rows(catalog_sql.ATTRIBUTES, oids)
        types = _Types(lambda wanted: self._rows(catalog_sql.TYPES, wanted), {row[3] for row in attribute_rows})
        attributes: defaultdict[int, list[Attribute]] = defaultdict(list)
        for oid, number, name, type_oid, modifier, length, xmin, dropped, generated, missing, default in attribute_rows:
            published = not dropped and (not generated or (generated == "s" and sends_stored))
            attribute = Attribute(
                number, name, type_oid, modifier, length, xmin, dropped, bool(generated), published, default, missing
            )
            attributes[oid].append(types.with_nested_facts(attribute))
        indexes: defaultdict[int, list[UniqueIndex]] = defaultdict(list)
        for oid, name, columns, *facts in self._rows(catalog_sql.INDEXES, oids):
            indexes[oid].append(UniqueIndex(name, tuple(columns), *facts))

        heaps = {}
        for oid, filenode, logged, identity, *access in self._rows(catalog_sql.HEAPS, oids):
            line = lines[oid]
            heaps[oid] = Heap(
                line[0].name,
                line[0].kind,
                filenode,
                logged,
                identity,
                tuple(attributes[oid]),
                tuple(indexes[oid]),
                " ".join(each.attached_by or "" for each in line),
                _membership(line, publication),
                bool(publication and publication.filtered.intersection(each.name.oid for each in line)),
                *access,
            )
        return heaps, types


def _lineage(listed: dict[int, _Listed], oid: int) -> list[_Listed]:
    """The table and its ancestors, root last."""
    line = [listed[oid]]
    while line[-1].parent is not None:
        line.append(listed[line[-1].parent])
    return line


def _membership(line: list[_Listed], publication: Publication | None) -> str | None:
    if publication is None:
        return None
    if publication.has_all_tables:
        return publication.stamp
    for each in line:
        if row := publication.rows.get(each.name.oid) or publication.schemas.get(each.schema_oid):
            return f"{publication.stamp}:{row}"
    return None


class _Types:
    """Some types, and all that are nested in them."""

    def __init__(self, fetch: Callable[[list[int]], Iterable[tuple[Any, ...]]], wanted: set[int]) -> None:
        self.by_oid: dict[int, PgType] = {}
        self.composite_relations: list[int] = []
        self._nested: dict[int, list[int]] = {}
        self._fields: dict[int, list[int]] = {}
        self._labels: dict[int, dict[int, tuple[str, int]]] = {}
        while wanted:
            found = set()
            for *facts, relation, fields, subtypes, labels in fetch(list(wanted)):
                kind = self.by_oid[facts[0]] = PgType(*facts)
                self._nested[kind.oid] = [oid for oid in (kind.base, kind.element, *fields, *subtypes) if oid]
                self._labels[kind.oid] = {int(oid): (text, xmin) for oid, (text, xmin) in (labels or {}).items()}
                found.update(self._nested[kind.oid])
                if relation:
                    self._fields[kind.oid] = fields
                    self.composite_relations.append(relation)
            wanted = found - self.by_oid.keys()

    def with_nested_facts(self, attribute: Attribute) -> Attribute:
        closure = [] if attribute.dropped else [attribute.type_oid]
        for oid in closure:
            closure.extend(self._nested[oid])
        composites = " ".join(f"{oid}{self._fields[oid]}" for oid in closure if oid in self._fields)
        labels = {oid: label for kind in closure for oid, label in self._labels[kind].items()}
        return replace(attribute, composites=composites, labels=labels) if composites or labels else attribute
