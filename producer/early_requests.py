"""Heeds requests that wait in the source, ahead of their turn.

A migration may add a private column or table together with its rule, which must hold before a value is sent.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from producer.catalog import Catalog
from producer.choosing import Chooser
from producer.holds import Hold
from producer.postgres import Connection
from producer.roster import Roster
from producer.selection import matching
from producer.source import Listing
from schemas.errors import UsageError
from schemas.table_settings import parse_section


@dataclass(frozen=True)
class Requests:
    """Those that may keep something private."""

    settings: dict[int, tuple[list[str], Any]] = field(default_factory=dict)  # with their patterns, by the request's id
    removals: set[str] = field(default_factory=set)


type FindRequests = Callable[[Connection], Requests]


class EarlyRequests:
    def __init__(self, roster: Roster, catalog: Catalog, chooser: Chooser) -> None:
        self._roster = roster
        self._catalog = catalog
        self._chooser = chooser
        self._taken: set[int] = set()
        self.removals: set[str] = set()

    def unwanted(self, listing: Listing) -> set[int]:
        """The tables that must not join, since their removal waits."""
        return {name.oid for name in matching(self.removals, listing.roots.values())} - self._roster.followers.keys()

    def take(self, requests: Requests) -> bool:
        """Whether the catalog must be read again."""
        if requests.removals != self.removals:
            self.removals = requests.removals
            self._catalog.forget()
            return True
        earlier, self._taken = self._taken, self._taken.intersection(requests.settings)
        for key, (patterns, settings) in requests.settings.items():
            try:
                if key not in earlier:
                    self._chooser.configure(patterns, parse_section(settings).given, (), releases=False)
                    self._taken.add(key)
            except UsageError as error:
                for pattern in patterns:
                    self._hold_new_columns(pattern, str(error))
        return not earlier.issuperset(self._taken)

    def _hold_new_columns(self, pattern: str, fault: str) -> None:
        def named(listing: Listing) -> set[int]:
            return {name.oid for name in matching([pattern], listing.roots.values())}

        roster = self._roster
        for oid, source in self._catalog.read(named, remember=False).tables.items():
            table, holds = roster.followers[oid].table if oid in roster.followers else None, roster.selection.holds
            known = {*table.policy.hidden, *(column.id for column in table.shape.columns)} if table else set()
            held = {name for hold in holds if hold.oid == oid for name in hold.columns}
            if new := tuple(c.name for c in source.root.columns if c.number not in known and c.name not in held):
                roster.selection = replace(roster.selection, holds=(*holds, Hold(oid, new, pattern, fault)))
