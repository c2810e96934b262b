"""Keeps a wildcard from taking a private table's rows under another name.

That is the table after a rename, a partition after a detach, and a table with the same columns. The catalog shows no
more than those of a copy, of a table that is filled to be attached, or of a partition that came and went unseen.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from producer.follower import Follower
from producer.rulings import Ruling
from producer.selection import ALL_ROWS, Ground, Mould, Selection, Suspect, matching, names_one
from producer.source import Heap, Listing, Name, Reading
from schemas.control import Table
from schemas.table_settings import PRIVACY

log = logging.getLogger(__name__)


class PrivateTables:
    """As one reading of the catalog shows them. `removals` are patterns whose removal has been asked for."""

    def __init__(
        self, selection: Selection, reading: Reading, rulings: Collection[Ruling], removals: Collection[str]
    ) -> None:
        self._selection, self._reading = selection, reading
        self._removed = _removed(selection, reading.listing, removals)
        self._secrets = defaultdict[int, frozenset[str]](frozenset, dict.fromkeys(self._removed, ALL_ROWS))
        for ruling in rulings:
            self._secrets[ruling.source.root.name.oid] |= _secrets_of(ruling)
        # Not by its secrets: the rule on a column that was dropped still speaks for an older copy.
        self._ruled = {each.source.root.name.oid for each in rulings if each.is_private}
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
        # A copy may have been made before the table changed.
        last = (_last_mould(each.table) for each in followers if each.table.shape.columns)
        moulds = {*selection.moulds.values(), *self._moulds.values(), *(each for each in last if each.secrets)}
        opened = {oid for oid in followed & tables.keys() if oid not in self._ruled and not self._secrets[oid]}
        found = {oid: selection.suspects[oid] for oid in selection.suspects.keys() - tables.keys()}
        for oid in tables.keys() - followed:
            root = tables[oid].root
            if (root.name.schema, root.name.name) in replaced or matching(asked_for, [root.name]):
                continue
            grounds = {
                ground
                for ground in self._grounds(root, parents.get(oid), moulds)
                if not (ground.secrets <= self._secrets[oid] or ground.origin.oid in opened)
                and not (ground.is_guess and self._is_told_apart(root.name, ground.origin))
            }
            if grounds:
                found[oid] = Suspect(
                    root.name, tuple(sorted(grounds, key=lambda each: (str(each.origin), sorted(each.secrets))))
                )
                if oid not in selection.suspects:
                    log.warning("%s stays out. %s", root.name, found[oid].advice)
        roots = self._reading.listing.roots
        return {oid: replace(each, name=roots[oid]) for oid, each in found.items() if oid in roots}

    def _grounds(self, table: Heap, parent: int | None, moulds: Collection[Mould]) -> Iterator[Ground]:
        selection, name, columns = self._selection, table.name, _columns(table)
        if name.oid in selection.suspects:
            yield from selection.suspects[name.oid].grounds
        elif (origin := selection.kept_out.get(name.oid)) and origin != name:
            stored = selection.moulds.get(origin.oid)
            yield Ground(origin, stored.secrets if stored else ALL_ROWS, is_guess=False)
        if parent in self._moulds:
            yield Ground(self._moulds[parent].name, self._moulds[parent].secrets, is_guess=False)
        elif not parent and name.oid not in selection.suspects:
            fitting = (mould for mould in moulds if mould.name.oid != name.oid and self._fits(mould, name, columns))
            yield from (Ground(mould.name, mould.secrets, is_guess=True) for mould in fitting)

    def _fits(self, mould: Mould, name: Name, columns: frozenset[str]) -> bool:
        partitioned = self._reading.listing.partitioned
        # A partition may have left before or after its parent's columns changed.
        now = partitioned.get(mould.name.oid, mould.columns)
        if not mould.columns & now <= columns:
            return False
        others = columns - mould.columns - now
        if mould.hides_columns:
            return 2 * len(others) < len(mould.columns)
        has_partitions = mould.name.oid in partitioned or mould.name.oid in self._selection.moulds
        return has_partitions and not others and name.name != mould.name.name

    def _is_told_apart(self, name: Name, private: Name) -> bool:
        """By rules of its own. Once it is withheld, weaker ones may be an oversight, so only `exclude = []` counts."""
        is_new = name.oid not in self._selection.suspects
        return any(
            matching([pattern], [name, private]) == [name]
            for pattern, section in self._selection.sections
            if (is_new and section.keys() & PRIVACY) or not section.get("exclude", True)
        )

    def noted(self, followers: Collection[Follower]) -> Selection:
        """With what the next reading needs."""
        selection, listing = self._selection, self._reading.listing
        kept_out = {
            oid: listing.roots[root]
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
