"""The pipeline's tables, kept in step with the catalog."""

import logging
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from producer.bindings import Bindings
from producer.choosing import Chooser
from producer.early_requests import EarlyRequests, FindRequests
from producer.follower import Follower
from producer.holds import fault_of
from producer.legacies import legacies_after
from producer.postgres import Connection, StoppingError, barrier, codec_of
from producer.private_tables import PrivateTables
from producer.publishing import Change, plan_changes
from producer.roster import Roster
from producer.rulings import Judge, Ruling
from producer.selection import matching
from producer.source import Listing, Reading
from producer.spare_settings import keep_spare, spare_of
from producer.topics import Topics
from producer.triggers.catalog import catalog_for, plan_triggers
from schemas.control import Cut
from schemas.control_state import ControlState
from schemas.errors import UsageError
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.names import display_name
from schemas.problems import Code, Problem
from schemas.settings import Settings
from schemas.wording import did_you_mean

log = logging.getLogger(__name__)


# A change to a role moves no catalog row that the stamp covers.
_RECHECK_SECONDS = 15


class Registry(Roster):
    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        topics: Topics,
        state: ControlState,
        cut: Cut,
        stop: threading.Event,
        find_requests: FindRequests,
    ) -> None:
        super().__init__(settings, topics, state, cut)
        self.connection = connection
        self._stop = stop
        self._find_requests = find_requests
        self._catalog = catalog_for(settings, connection)
        self._barrier: Lsn | None = None
        self._read_at = 0.0
        self.codec = codec_of(connection)
        self.changes: list[Change] = []
        self.by_heap: dict[int, list[Follower]] = {}
        self.judge = Judge(settings, connection)
        self.chooser = Chooser(self, self._catalog, self.judge)
        self._early_requests = EarlyRequests(self, self._catalog, self.chooser)
        self._spared: object = None

        self.chooser.start(settings, is_new=state.cut is None)

    def barrier(self) -> Lsn:
        self._barrier = self._barrier or barrier(self.connection)
        return self._barrier

    def fresh_barrier(self) -> Lsn:
        self._barrier = None
        return self.barrier()

    def set_paused(self, patterns: Sequence[str], paused: bool) -> None:
        before, named = self.selection.paused, {follower.table.id for follower in self.named(patterns)}
        self.selection = replace(self.selection, paused=before | named if paused else before - named)
        self._keep_spare()

    def adopt(self, followers: Sequence[Follower], owner: str) -> None:
        """Takes tables over from another pipeline. Their new copies replace its lake tables."""
        tables = [follower.table for follower in followers]
        names = [display_name(table.schema, table.name) for table in tables]
        bindings = {follower.table.oid: follower.ruling.rules.bindings for follower in followers}
        selection = replace(self.selection, bindings=self.selection.bindings | bindings)
        rulings = self.judge.rule_on(
            self._catalog.read(lambda listing: listing.roots.keys() & bindings, remember=False), selection, {}
        )
        for follower in followers:
            _require_alike(follower.ruling, rulings.get(follower.table.id), self._settings.name)
        self.selection = selection
        self.chooser.add(names, {}, is_informed=False)
        self.refresh(np.empty(0, np.int64))
        for table in tables:
            if (heir := self.followers.get(table.id)) and heir.table.heir_of != owner:
                is_taken = any(each.table.path == table.path for each in self.followers.values())
                heir.table = replace(heir.table, heir_of=owner, path=heir.table.path if is_taken else table.path)
                heir.renew("it moved here from another pipeline", requested=True)

    def named(self, patterns: Sequence[str]) -> list[Follower]:
        names = self.names
        for pattern in patterns:
            if not matching([pattern], names.values()):
                for suspect in self.selection.suspects.values():
                    if matching([pattern], [suspect.name]):
                        raise UsageError(f"{suspect.name} stays out. {suspect.advice}")
                remedy = did_you_mean(pattern, map(str, names.values()), "`walbrook status` lists them.")
                raise UsageError(f"No table in the pipeline matches {pattern}: {remedy}")
        return [self.followers[key] for key, name in names.items() if matching(patterns, [name])]

    def look_again(self) -> None:
        self._catalog.forget()

    @property
    def is_recheck_due(self) -> bool:
        overdue = time.monotonic() > self._read_at + _RECHECK_SECONDS
        return overdue and any(follower.refusals for follower in self.followers.values())

    def cover(self, xids: Ints) -> None:
        """Makes sure that the catalog was read after these transactions."""
        if self._catalog.snapshot is None or not self._catalog.snapshot.shows(xids):
            self.refresh(xids)

    def refresh(self, xids: Ints) -> None:
        """Reads the catalog if it moved. A commit can be in the stream before it is visible, so this may wait."""
        self._barrier = None
        if self.is_recheck_due:
            self._catalog.forget()
        while True:
            if self._catalog.has_moved():
                self._barrier = None
                reading = self._catalog.read(self._wanted)
                if self._early_requests.take(self._find_requests(self.connection)):
                    continue
                self._observe(reading)
                self._read_at = time.monotonic()
            assert self._catalog.snapshot is not None
            if self._catalog.snapshot.shows(xids):
                return
            if self._stop.wait(0.002):
                raise StoppingError

    def _wanted(self, listing: Listing) -> Collection[int]:
        self.selection = self.selection.with_publication(listing)
        return self.selection.wanted(listing, self.followers) - self._early_requests.unwanted(listing)

    def _observe(self, reading: Reading) -> None:
        listing = reading.listing
        if listing.publication is None:
            what = "queue" if self._settings.by_triggers else f"publication {self._settings.publication_name}"
            cause = f"The {what} was dropped"
            raise Problem(Code.STREAM_BROKEN, cause, "nothing; it is made again, and every table copied.").error()
        rulings = self._rule_on(reading)
        for key in self.followers.keys() - rulings.keys():
            is_there = self.followers[key].table.oid in listing.roots
            self.leave(key, "it was removed" if is_there else "it was dropped, or became a partition")
        self._join({key: ruling for key, ruling in rulings.items() if key not in self.followers})
        self._bound_topics(rulings)
        unpublished = {
            ruling.source.root.name
            for key, ruling in rulings.items()
            if not self._settings.by_triggers and _was_unpublished(self.followers[key], ruling, listing)
        }
        self.selection = self.selection.with_rules(list(map(str, unpublished)), False)
        for key, ruling in rulings.items():
            if ruling.source.root.name in unpublished:
                self.leave(key, "it was dropped from the publication")
            else:
                self.followers[key].observe(ruling, reading.types)
        self._move_paths()
        self.by_heap = {}
        for follower in self.followers.values():
            for heap in follower.heaps:
                self.by_heap.setdefault(heap, []).append(follower)

        if self._settings.by_triggers:
            self.changes = plan_triggers(listing, self.followers.values())
        else:
            self.changes = plan_changes(listing, self.followers.values(), self.selection.published)
        added = {change.relation.oid for change in self.changes if change.relation and change.adds}
        published = self.selection.published.intersection(listing.publication.rows)
        self.selection = replace(self.selection, published=published | added)
        self.selection = self._private_tables(reading, rulings).noted(self.followers.values())
        self._keep_spare()

    def _rule_on(self, reading: Reading) -> dict[int, Ruling]:
        """Without the tables that must stay out."""
        legacies = legacies_after(reading, self.selection.bindings, self.selection.legacies)
        self.selection = replace(self.selection, legacies=legacies)
        rulings = self.judge.rule_on(reading, self.selection, self.places)
        suspects = self._private_tables(reading, rulings).suspects(self.followers.values())
        self.selection = replace(self.selection, suspects=suspects)
        rulings = {key: ruling for key, ruling in rulings.items() if ruling.source.root.name.oid not in suspects}
        self._keep_bindings(reading.listing, rulings.values())
        for key, ruling in rulings.items():
            if holds := [hold for hold in self.selection.holds if hold.oid == ruling.source.root.name.oid]:
                rulings[key] = ruling.refused(fault_of(holds, str(ruling)))
        return rulings

    def _private_tables(self, reading: Reading, rulings: dict[int, Ruling]) -> PrivateTables:
        return PrivateTables(self.selection, reading, rulings.values(), self._early_requests.removals)

    def _keep_spare(self) -> None:
        if (spare := spare_of(self.selection)) != self._spared:
            keep_spare(self._settings, spare)
            self._spared = spare

    def _keep_bindings(self, listing: Listing, rulings: Collection[Ruling]) -> None:
        bindings = self.selection.bindings | {each.source.root.name.oid: each.rules.bindings for each in rulings}
        bindings = {oid: each for oid, each in bindings.items() if oid in listing.root_of and each != Bindings()}
        holds = tuple(hold for hold in self.selection.holds if hold.oid in listing.root_of)
        self.selection = replace(self.selection, bindings=bindings, holds=holds)


def _was_unpublished(follower: Follower, ruling: Ruling, listing: Listing) -> bool:
    publication, heaps = listing.publication, ruling.source.heaps
    known = [(notes.latest, heaps[oid]) for oid, notes in follower.heaps.items() if oid in heaps]
    if not known or publication is None or ruling.verdict.refusals:
        return False
    same_publication = all((was.membership or "").startswith(f"{publication.oid}:") for was, _ in known)
    return same_publication and not any(now.membership for _, now in known)


def _require_alike(ours: Ruling, theirs: Ruling | None, heir: str) -> None:
    if ours.fault:
        raise UsageError(ours.fault)
    if theirs and (shown := ours.policy.hidden.keys() - theirs.policy.hidden.keys()):
        column = ours.policy.hidden[min(shown)]
        raise UsageError(f"{heir} would send the private column {column} of {ours}: exclude it there first.")
    if not theirs or (ours.settings, ours.builder.dialect.hash_key) != (
        theirs.settings,
        theirs.builder.dialect.hash_key,
    ):
        raise UsageError(f"{heir} has other settings or another hash_key for {ours}: give it the same ones first.")
