"""Keeps a wildcard from taking a private table under another name, or its partitions as tables of their own."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from producer.rulings import Ruling
from producer.selection import Mould, Selection, matching, names_one
from producer.source import Listing, Name, Reading, SourceTable

log = logging.getLogger(__name__)

_EVERYTHING = "everything"

type _Columns = defaultdict[str, dict[Name, set[str]]]  # by schema and table


def without_moved(selection: Selection, listing: Listing, followed: Iterable[Name]) -> Selection:
    """Leaves out what was kept out, and has since been renamed or detached."""
    moved = {
        name: f"comes from {root}"
        for oid, root in selection.kept_out.items()
        if (name := listing.roots.get(oid)) and str(name) != root
    }
    return _leaving_out(selection, moved, followed)


def without_lookalikes(
    selection: Selection, reading: Reading, rulings: Iterable[Ruling], followed: Collection[Name]
) -> Selection:
    """Leaves out the new tables that may have been partitions of a private one, or be about to become that.

    The catalog keeps no trace of a partition that was made and detached between two readings, except its columns.
    """
    listing, secrets, known = reading.listing, _secrets_by_table(rulings), {name.oid for name in followed}
    new = _by_schema(table for oid, table in reading.tables.items() if oid not in known)
    schemas, alike = _schemas_by_table(listing), {}
    for oid, mould in selection.moulds.items():
        # The private table may have changed before the detach, or after it.
        columns = mould.columns & listing.partitioned.get(oid, mould.columns)
        for name in _having(columns, mould.schemas | schemas[oid], new):
            if name.oid not in mould.known and not mould.secrets <= secrets[name.oid]:
                alike[name] = f"has the columns of {mould.name}"
    return _leaving_out(selection, alike, followed)


def noting_private(selection: Selection, reading: Reading, rulings: Collection[Ruling]) -> Selection:
    """Notes what the next reading must keep out."""
    listing, secrets = reading.listing, _secrets_by_table(rulings)
    patterns = (*selection.excluded, *(text for text, follow in selection.rules if not follow))
    named = matching(filter(names_one, patterns), listing.roots.values())
    removed = {name.oid for name in named if not selection.verdict(name)}
    for oid in removed.union(each.source.root.name.oid for each in rulings if each.fault):
        secrets[oid].add(_EVERYTHING)
    kept_out = {
        oid: str(listing.roots[root])
        for oid, root in listing.root_of.items()
        if root in removed or (secrets[root] and oid != root)
    }
    members = defaultdict(list)
    for oid, root in listing.root_of.items():
        members[root].append(oid)
    schemas, tables, moulds = _schemas_by_table(listing), _by_schema(reading.tables.values()), {}
    for oid, columns in listing.partitioned.items():
        if own := frozenset(secrets[oid]):
            alike = (name.oid for name in _having(columns, schemas[oid], tables) if not own <= secrets[name.oid])
            known = frozenset({oid}).union(*(members[root] for root in alike))
            moulds[oid] = Mould(str(listing.roots[oid]), frozenset(schemas[oid]), columns, own, known)
    return replace(selection, kept_out=kept_out, moulds=moulds)


def _leaving_out(selection: Selection, suspects: Mapping[Name, str], followed: Iterable[Name]) -> Selection:
    """One that takes the name of a followed table is meant to replace that."""
    asked_for = [text for text, follow in selection.rules if follow and names_one(text)]
    replaced = set(map(str, followed))
    for name, reason in suspects.items():
        if selection.verdict(name) and str(name) not in replaced and not matching(asked_for, [name]):
            log.warning("%s stays out, since it %s and may be private: `tables add` takes it.", name, reason)
            selection = selection.with_rules([str(name)], False)
    return selection


def _secrets_by_table(rulings: Iterable[Ruling]) -> defaultdict[int, set[str]]:
    secrets = defaultdict[int, set[str]](set)
    for ruling in rulings:
        own = ruling.settings
        secrets[ruling.source.root.name.oid].update(
            (f"exclude {name}" for name in ruling.policy.hidden.values()),
            (f"hash {name}" for name in own.hash),
            [f"where {own.where}"] if own.where else [],
        )
    return secrets


def _schemas_by_table(listing: Listing) -> defaultdict[int, set[str]]:
    """Of each partitioned table and its partitions."""
    schemas = defaultdict(set, {oid: {listing.roots[oid].schema} for oid in listing.partitioned})
    for partition, root in listing.partitions.items():
        schemas[root.oid].add(partition.schema)
    return schemas


def _by_schema(tables: Iterable[SourceTable]) -> _Columns:
    found: _Columns = defaultdict(dict)
    for root in (table.root for table in tables):
        found[root.name.schema][root.name] = {attribute.name for attribute in root.attributes}
    return found


def _having(columns: frozenset[str], schemas: Iterable[str], tables: _Columns) -> Iterator[Name]:
    return (name for schema in schemas for name, own in tables[schema].items() if columns <= own)
