"""Keeps a wildcard from taking a private table's rows under another name.

That is the table after a rename, a partition after a detach, and a table with the same columns. The catalog shows no
more than those of a copy, of a table that is filled to be attached, or of a partition that came and went unseen.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from producer.follower import Follower
from producer.rulings import Ruling
from producer.selection import Mould, Selection, Suspect, matching, names_one
from producer.source import Heap, Listing, Name, Reading
from schemas.control import Table
from schemas.table_settings import PRIVACY

log = logging.getLogger(__name__)

_ALL_ROWS = frozenset({"where false"})


class PrivateTables:
    """As one reading of the catalog shows them. `removals` are patterns whose removal has been asked for."""

    def __init__(
        self, selection: Selection, reading: Reading, rulings: Iterable[Ruling], removals: Collection[str]
    ) -> None:
        self._selection, self._reading = selection, reading
        self._names = {(name.schema, name.name) for name in reading.listing.roots.values()}
        self._removed = _removed(selection, reading.listing, removals)
        self._secrets = defaultdict[int, frozenset[str]](frozenset, dict.fromkeys(self._removed, _ALL_ROWS))
        for ruling in rulings:
            self._secrets[ruling.source.root.name.oid] |= _secrets_of(ruling)
        for hold in selection.holds:
            self._secrets[hold.oid] |= {f"exclude {name}" for name in hold.columns}
        columns = {oid: _columns(table.root) for oid, table in reading.tables.items()} | reading.listing.partitioned
        self._moulds = {
            oid: Mould(reading.listing.roots[oid], own, self._secrets[oid])
            for oid, own in columns.items()
            if self._secrets[oid]
        }

    def suspects(self, followers: Collection[Follower]) -> dict[int, Suspect]:
        """By OID, the tables that stay out. One that takes the name of a followed table is meant to replace that."""
        selection, tables = self._selection, self._reading.tables
        followed = selection.followed.union(each.table.oid for each in followers)
        replaced = {(each.table.schema, each.table.name) for each in followers}
        asked_for = [text for text, follow in selection.rules if follow and names_one(text)]
        parents = {heap: each.table.oid for each in followers for heap in each.heaps}
        gone = (_last_mould(each.table) for each in followers if each.table.oid not in tables)
        moulds = [*selection.moulds.values(), *self._moulds.values(), *(each for each in gone if each.secrets)]
        found = {oid: selection.suspects[oid] for oid in selection.suspects.keys() - tables.keys()}
        for oid in tables.keys() - followed:
            root = tables[oid].root
            if (root.name.schema, root.name.name) in replaced or matching(asked_for, [root.name]):
                continue
            grounds = self._grounds(root, parents.get(oid), moulds)
            if suspect := next((each for each in grounds if not each.secrets <= self._secrets[oid]), None):
                found[oid] = suspect
                if oid not in selection.suspects:
                    log.warning("%s stays out. %s", root.name, suspect.advice)
        roots = self._reading.listing.roots
        return {oid: replace(each, name=str(roots[oid])) for oid, each in found.items() if oid in roots}

    def _grounds(self, table: Heap, parent: int | None, moulds: Collection[Mould]) -> Iterator[Suspect]:
        selection, name, columns = self._selection, table.name, _columns(table)
        if name.oid in selection.suspects:
            yield selection.suspects[name.oid]
        if (origin := selection.kept_out.get(name.oid)) and origin != str(name):
            stored = (mould.secrets for mould in selection.moulds.values() if str(mould.name) == origin)
            yield Suspect(str(name), f"comes from {origin}", next(stored, _ALL_ROWS))
        if parent in self._moulds:
            yield Suspect(str(name), f"comes from {self._moulds[parent].name}", self._moulds[parent].secrets)
        elif not parent and not any(each.name.name == name.name and each.name.schema != name.schema for each in moulds):
            for mould in moulds:
                if mould.name.oid != name.oid and self._fits(mould, columns) and not self._is_apart(name, mould.name):
                    yield Suspect(str(name), f"has the columns of {mould.name}", mould.secrets)

    def _fits(self, mould: Mould, columns: frozenset[str]) -> bool:
        partitioned = self._reading.listing.partitioned
        # A partition may have left before or after its parent's columns changed.
        now = partitioned.get(mould.name.oid, mould.columns)
        if mould.hides_columns:
            return mould.columns & now <= columns
        has_partitions = mould.name.oid in partitioned or mould.name.oid in self._selection.moulds
        return has_partitions and mould.columns & now <= columns <= mould.columns | now

    def _is_apart(self, name: Name, private: Name) -> bool:
        """Whether it has rules of its own, or belongs to another tenant."""
        patterns = (text for text, section in self._selection.sections if section.keys() & PRIVACY)
        is_tenant = name.schema != private.schema and (name.schema, private.name) in self._names
        return is_tenant or any(matching([text], [name, private]) == [name] for text in patterns)

    def noted(self, followers: Collection[Follower]) -> Selection:
        """With what the next reading needs."""
        selection, listing = self._selection, self._reading.listing
        kept_out = {
            oid: str(listing.roots[root])
            for oid, root in listing.root_of.items()
            if root in self._removed or (oid != root and (self._secrets[root] or root in selection.suspects))
        }
        moulds = {oid: mould for oid, mould in selection.moulds.items() if oid in selection.suspects}
        moulds |= {oid: mould for oid, mould in self._moulds.items() if oid in listing.partitioned}
        followed = frozenset(each.table.oid for each in followers)
        return replace(selection, kept_out=kept_out, moulds=moulds, followed=followed)


def _removed(selection: Selection, listing: Listing, removals: Collection[str]) -> set[int]:
    """The tables that are left out by their own names."""
    patterns = (*selection.excluded, *(text for text, follow in selection.rules if not follow))
    named = matching(filter(names_one, patterns), listing.roots.values())
    leaving = matching(filter(names_one, removals), listing.roots.values())
    return {name.oid for name in named if not selection.verdict(name)} | {name.oid for name in leaving}


def _columns(table: Heap) -> frozenset[str]:
    return frozenset(attribute.name for attribute in table.attributes if not attribute.dropped)


def _last_mould(table: Table) -> Mould:
    hidden, shown = table.policy.hidden.values(), table.shape.columns
    secrets = (*(f"exclude {name}" for name in hidden), *(f"hash {column.name}" for column in shown if column.hashed))
    columns = frozenset((*hidden, *(column.name for column in shown)))
    return Mould(Name(table.oid, table.schema, table.name), columns, frozenset(secrets))


def _secrets_of(ruling: Ruling) -> set[str]:
    own, rules = ruling.settings, ruling.rules
    hashed = rules.all_named(own.hash)
    misspelt = rules.required - rules.bindings.columns.keys()
    return {
        *(f"exclude {name}" for name in (*ruling.policy.hidden.values(), *misspelt)),
        *(f"hash {column.name}" for column in rules.root.columns if column.number in hashed),
        *([f"where {own.where}"] if own.where else []),
    }
