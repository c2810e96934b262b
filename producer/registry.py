"""The pipeline's tables, kept in step with the catalog."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from producer.follower import Follower
from producer.holds import Hold, fault_of
from producer.postgres import Connection, StoppingError, barrier, codec_of
from producer.publishing import Change, plan_changes
from producer.roster import Roster
from producer.rules import Bindings
from producer.rulings import Judge, Ruling, require_sound
from producer.selection import Selection, matching, require_match
from producer.source import Listing, Name, Reading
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
from schemas.table_settings import Section, parse_section
from schemas.wording import did_you_mean

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Requests:
    """What waits in the source to be carried out, and may keep something private."""

    settings: dict[int, tuple[list[str], Any]] = field(default_factory=dict)  # with their patterns, by the request's id
    removals: set[str] = field(default_factory=set)


type FindRequests = Callable[[Connection], Requests]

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
        self._taken_requests: set[int] = set()
        self._removals: set[str] = set()
        self._catalog = catalog_for(settings, connection)
        self._barrier: Lsn | None = None
        self._read_at = 0.0
        self.codec = codec_of(connection)
        self.changes: list[Change] = []
        self.by_heap: dict[int, list[Follower]] = {}
        self.judge = Judge(settings, connection)
        self._spared: object = None

        self._configure(is_new=state.cut is None)

    def barrier(self) -> Lsn:
        self._barrier = self._barrier or barrier(self.connection)
        return self._barrier

    def fresh_barrier(self) -> Lsn:
        self._barrier = None
        return self.barrier()

    def _configure(self, *, is_new: bool) -> None:
        before, listing = self.selection, self._catalog.listing()
        for pattern in set(self._settings.tables) - set(before.configured):
            require_match(pattern, listing)
        self.selection = replace(
            before.reconfigured(self._settings.tables),
            excluded=self._settings.exclude_tables,
            column_rules=(*self._settings.include_columns, *self._settings.exclude_columns),
        )
        if is_new and self._settings.tables and listing.publication:
            # An adopted publication may hold tables that the user did not ask for.
            self.selection = replace(self.selection, seen_rows=frozenset(listing.publication.rows.values()))
        for key, name in self._names().items():
            if before.verdict(name) and not self.selection.verdict(name):
                self._leave(key, "it is no longer in --tables")
        sections = {pattern: section.given for pattern, section in self._settings.table.items()}
        edited = [
            pattern for pattern, section in sections.items() if before.configured_sections.get(pattern) != section
        ]
        self._take_if_sound(self.selection.with_sections(sections), edited)

    def _take_if_sound(self, selection: Selection, patterns: Sequence[str]) -> None:
        """The settings under these patterns must hold for the tables that they match."""

        def chosen(listing: Listing) -> set[int]:
            wanted = self._wanted_by(selection.with_publication(listing), listing)
            named = [{name.oid for name in matching([pattern], listing.roots.values())} for pattern in patterns]
            return wanted.union(*(oids for oids in named if not oids & wanted))

        if patterns:
            reading = self._catalog.read(chosen, remember=False)
            rulings = self.judge.rule_on(reading, selection, self._places).values()
            for pattern in patterns:
                require_sound(pattern, selection, reading, rulings)
        self.selection = selection
        self._catalog.forget()

    def _names(self) -> dict[int, Name]:
        return {key: Name(each.table.oid, each.table.schema, each.table.name) for key, each in self.followers.items()}

    def configure(self, patterns: Sequence[str], section: Section, unset: Collection[str]) -> None:
        for pattern, name in product(patterns, unset):
            configured, changed = self.selection.configured_sections, self.selection.changed_sections
            if name in configured.get(pattern, ()) and name not in changed.get(pattern, ()):
                raise UsageError(f"The {name} of {pattern} is from walbrook.toml or a config: remove it there.")
        listing = self._catalog.listing()
        selection = self.selection.with_settings(patterns, section, unset)
        is_clean_up = not section and all(pattern in self.selection.changed_sections for pattern in patterns)
        checked = [each for each in patterns if not is_clean_up or matching([each], listing.roots.values())]
        self._take_if_sound(selection, checked)

    def choose(self, patterns: Sequence[str], section: Section, *, follow: bool) -> None:
        listing = self._catalog.listing()
        for pattern in patterns:
            if follow or pattern not in dict(self.selection.rules):
                require_match(pattern, listing)
            named = matching([pattern], listing.roots.values())
            if follow and named and named == matching(self.selection.excluded, named):
                raise UsageError(f"The pipeline's settings exclude {pattern}: change those first.")
        selection = self.selection.with_rules(patterns, follow).with_settings(patterns, section, ())
        self._take_if_sound(selection, patterns if section else ())

    def release(self, patterns: Sequence[str], section: Section, *, is_informed: bool) -> None:
        """Ends the holds that these settings answer. Call it once they are taken."""
        roots = self._catalog.listing().roots if self.selection.holds else {}
        holds = tuple(
            hold
            for hold in self.selection.holds
            if hold.oid not in roots
            or not hold.is_answered_by(patterns, roots[hold.oid], section, is_informed=is_informed)
        )
        self.selection = replace(self.selection, holds=holds)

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
        self.choose(names, {}, follow=True)
        self.refresh(np.empty(0, np.int64))
        for table in tables:
            if (heir := self.followers.get(table.id)) and heir.table.heir_of != owner:
                is_taken = any(each.table.path == table.path for each in self.followers.values())
                heir.table = replace(heir.table, heir_of=owner, path=heir.table.path if is_taken else table.path)
                heir.renew("it moved here from another pipeline", requested=True)

    def named(self, patterns: Sequence[str]) -> list[Follower]:
        names = self._names()
        for pattern in patterns:
            if not matching([pattern], names.values()):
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
                if self._take_requests():
                    continue
                self._observe(reading)
                self._read_at = time.monotonic()
            assert self._catalog.snapshot is not None
            if self._catalog.snapshot.shows(xids):
                return
            if self._stop.wait(0.002):
                raise StoppingError

    def _take_requests(self) -> bool:
        """A migration may add a private column or table together with its rule, which must hold before a value is sent.

        Whether the catalog must be read again.
        """
        requests, taken = self._find_requests(self.connection), self._taken_requests
        if requests.removals != self._removals:
            self._removals = requests.removals
            self._catalog.forget()
            return True
        self._taken_requests = taken.intersection(requests.settings)
        for key, (patterns, settings) in requests.settings.items():
            try:
                if key not in taken:
                    self.configure(patterns, parse_section(settings).given, ())
                    self._taken_requests.add(key)
            except UsageError as error:
                for pattern in patterns:
                    self._hold_new_columns(pattern, str(error))
        return not taken.issuperset(self._taken_requests)

    def _hold_new_columns(self, pattern: str, fault: str) -> None:
        def named(listing: Listing) -> set[int]:
            return {name.oid for name in matching([pattern], listing.roots.values())}

        for oid, source in self._catalog.read(named, remember=False).tables.items():
            table, holds = self.followers[oid].table if oid in self.followers else None, self.selection.holds
            known = {*table.policy.hidden, *(column.id for column in table.shape.columns)} if table else set()
            held = {name for hold in holds if hold.oid == oid for name in hold.columns}
            if new := tuple(c.name for c in source.root.columns if c.number not in known and c.name not in held):
                self.selection = replace(self.selection, holds=(*holds, Hold(oid, new, pattern, fault)))

    def _wanted(self, listing: Listing) -> Collection[int]:
        for name in self.selection.slipping_in(listing, self._names().values()):
            origin = self.selection.kept_out[name.oid]
            log.warning("%s stays out, since it comes from %s and may be private: `tables add` takes it.", name, origin)
            self.selection = self.selection.with_rules([str(name)], False)
        self.selection = self.selection.with_publication(listing)
        unwanted = {name.oid for name in matching(self._removals, listing.roots.values())} - self.followers.keys()
        return self._wanted_by(self.selection, listing) - unwanted

    def _wanted_by(self, selection: Selection, listing: Listing) -> set[int]:
        verdicts = {oid: selection.verdict(name) for oid, name in listing.roots.items()}
        return {oid for oid, verdict in verdicts.items() if verdict or (verdict is None and oid in self.followers)}

    def _observe(self, reading: Reading) -> None:
        listing = reading.listing
        if listing.publication is None:
            what = "queue" if self._settings.by_triggers else f"publication {self._settings.publication_name}"
            cause = f"The {what} was dropped"
            raise Problem(Code.STREAM_BROKEN, cause, "nothing; it is made again, and every table copied.").error()
        rulings = self.judge.rule_on(reading, self.selection, self._places)
        self._keep_bindings(listing, rulings.values())
        for key, ruling in rulings.items():
            if holds := [hold for hold in self.selection.holds if hold.oid == ruling.source.root.name.oid]:
                rulings[key] = ruling.refused(fault_of(holds, str(ruling)))
        for key in self.followers.keys() - rulings.keys():
            is_there = self.followers[key].table.oid in listing.roots
            self._leave(key, "it was removed" if is_there else "it was dropped, or became a partition")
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
                self._leave(key, "it was dropped from the publication")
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
        private = {each.source.root.name.oid for each in rulings.values() if _keeps_something_back(each)}
        self.selection = replace(self.selection, published=published | added).keeping_out(listing, private)
        self._keep_spare()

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


def _keeps_something_back(ruling: Ruling) -> bool:
    return bool(ruling.policy.hidden or ruling.settings.hash or ruling.settings.where or ruling.fault)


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
