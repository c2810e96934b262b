"""The pipeline's tables, kept in step with the catalog."""

import logging
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from producer.catalog import Catalog
from producer.follower import FIRST_COPY, Follower
from producer.notes import HeapNotes, Notes
from producer.paths import free_path, path_moves
from producer.postgres import Connection, StoppingError, barrier, codec_of
from producer.publishing import Change, plan_changes
from producer.selection import Selection, matching, require_match
from producer.source import Listing, Name, Reading
from producer.topics import Topics, has_shrunk, table_config
from producer.vetting import Access, vet
from schemas.columns import Shape
from schemas.control import Cut, Position, Table
from schemas.control_state import ControlState, load_record
from schemas.errors import UsageError, did_you_mean
from schemas.kernel import Ints
from schemas.lsn import Lsn
from schemas.names import display_name, table_topic
from schemas.problems import Code, Problem
from schemas.settings import Settings

log = logging.getLogger(__name__)

# A change to a role moves no catalog row that the stamp covers.
_RECHECK_SECONDS = 15


class Registry:
    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        topics: Topics,
        state: ControlState,
        cut: Cut,
        stop: threading.Event,
    ) -> None:
        self._settings = settings
        self._connection = connection
        self._topics = topics
        self._stop = stop
        self._catalog = Catalog(connection, settings.publication_name)
        self._barrier: Lsn | None = None
        self._read_at = 0.0
        self.cut = cut
        self.codec = codec_of(connection)
        self.changes: list[Change] = []
        self.by_heap: dict[int, Follower] = {}

        stored = state.private
        self.selection = Selection.stored_in(state)
        heaps: dict[int, dict[int, HeapNotes]] = {oid: {} for oid in state.tables}
        for key, value in stored.items():
            if key.startswith("heap/"):
                notes = load_record(HeapNotes, value)
                heaps[notes.table][notes.latest.name.oid] = notes
        self.followers = {
            oid: Follower(
                settings, self, table, state.positions[oid], load_record(Notes, stored[f"notes/{oid}"]), heaps[oid]
            )
            for oid, table in state.tables.items()
        }
        topics.ensure([table.topic for table in state.tables.values()], settings.partitions, table_config(settings))
        self._configure(is_new=state.cut is None)

    @property
    def next_cut(self) -> int:
        return self.cut.number + 1

    def barrier(self) -> Lsn:
        self._barrier = self._barrier or barrier(self._connection)
        return self._barrier

    def fresh_barrier(self) -> Lsn:
        self._barrier = None
        return self.barrier()

    def records(self) -> dict[str, Any]:
        records: dict[str, Any] = {"selection": self.selection}
        for oid, follower in self.followers.items():
            records[f"table/{oid}"] = follower.table
            records[f"position/{oid}"] = follower.position
            records[f"notes/{oid}"] = follower.notes
            records |= {f"heap/{heap}": notes for heap, notes in follower.heaps.items()}
        return records

    def mend_gaps(self, gap: str | None) -> None:
        """At the start: copies the tables whose changes may be missing, in the stream or in their topic."""
        ends = self._topics.end_offsets([follower.table.topic for follower in self.followers.values()])
        for follower in self.followers.values():
            offsets = ends[follower.table.topic]
            if has_shrunk(follower.position.offsets, offsets):
                follower.position = replace(follower.position, offsets=offsets)
                follower.renew("its topic was made anew, or Kafka lost its newest events")
            elif gap:
                follower.renew(gap)

    def _configure(self, *, is_new: bool) -> None:
        before, listing = self.selection, self._catalog.listing()
        for pattern in set(self._settings.tables) - set(before.configured):
            require_match(pattern, listing)
        self.selection = replace(before.reconfigured(self._settings.tables), excluded=self._settings.exclude_tables)
        if is_new and self._settings.tables and listing.publication:
            # An adopted publication may hold tables that the user did not ask for.
            self.selection = replace(self.selection, seen_rows=frozenset(listing.publication.rows.values()))
        for name in self._names():
            if before.verdict(name) and not self.selection.verdict(name):
                self._leave(name.oid, "it is no longer in --tables")

    def _names(self) -> list[Name]:
        return [Name(oid, each.table.schema, each.table.name) for oid, each in self.followers.items()]

    def choose(self, patterns: Sequence[str], *, follow: bool) -> None:
        listing = self._catalog.listing()
        for pattern in patterns:
            if follow or pattern not in dict(self.selection.rules):
                require_match(pattern, listing)
            named = matching([pattern], listing.roots.values())
            if follow and named and named == matching(self.selection.excluded, named):
                raise UsageError(f"The pipeline's settings exclude {pattern}: change those first.")
        self.selection = self.selection.with_rules(patterns, follow)
        self._catalog.forget()

    def adopt(self, tables: Sequence[tuple[Table, Notes]], owner: str) -> None:
        """Takes tables over from another pipeline. Their new copies replace its lake tables."""
        self.choose([display_name(table.schema, table.name) for table, _ in tables], follow=True)
        for table, notes in tables:
            self.selection = self.selection.remembering(table.oid, notes.names)
        self.refresh(np.empty(0, np.int64))
        for table, _ in tables:
            follower = self.followers.get(table.oid)
            if follower and follower.table.heir_of != owner:
                is_taken = any(each.table.path == table.path for each in self.followers.values())
                follower.table = replace(
                    follower.table, heir_of=owner, path=follower.table.path if is_taken else table.path
                )
                follower.renew("it moved here from another pipeline", requested=True)

    def named(self, patterns: Sequence[str]) -> list[Follower]:
        for pattern in patterns:
            if not matching([pattern], self._names()):
                remedy = did_you_mean(pattern, map(str, self._names()), "`walbrook status` lists them.")
                raise UsageError(f"No table in the pipeline matches {pattern}: {remedy}")
        return [self.followers[name.oid] for name in matching(patterns, self._names())]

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
                self._observe(self._catalog.read(self._wanted))
                self._read_at = time.monotonic()
            assert self._catalog.snapshot is not None
            if self._catalog.snapshot.shows(xids):
                return
            if self._stop.wait(0.002):
                raise StoppingError

    def _wanted(self, listing: Listing) -> Collection[int]:
        self.selection = self.selection.with_publication(listing)
        verdicts = {oid: self.selection.verdict(name) for oid, name in listing.roots.items()}
        return [oid for oid, verdict in verdicts.items() if verdict or (verdict is None and oid in self.followers)]

    def _observe(self, reading: Reading) -> None:
        if reading.listing.publication is None:
            cause = f"The publication {self._settings.publication_name} was dropped"
            raise Problem(Code.STREAM_BROKEN, cause, "nothing; it is made again, and every table copied.").error()
        info = self._connection.info
        access = Access(info.user, info.server_version, reading.listing.publication)
        for oid in self.followers.keys() - reading.tables.keys():
            self._leave(
                oid, "it was removed" if oid in reading.listing.roots else "it was dropped, or became a partition"
            )
        self._join([table.root.name for oid, table in reading.tables.items() if oid not in self.followers])
        for oid, table in reading.tables.items():
            follower, verdict = self.followers[oid], vet(table, access)
            if not verdict.refusals and self._was_unpublished(follower, reading):
                self.selection = self.selection.with_rules([str(table.root.name)], False)
                self._leave(oid, "it was dropped from the publication")
            else:
                follower.observe(table, reading.types, verdict)
                self.selection = self.selection.remembering(oid, follower.notes.names)
        self._move_paths()
        self.by_heap = {heap: follower for follower in self.followers.values() for heap in follower.heaps}

        rows = reading.listing.publication.rows
        self.changes = plan_changes(reading.listing, self.followers, self.selection.published)
        added = {change.relation.oid for change in self.changes if change.relation and change.adds}
        self.selection = replace(self.selection, published=self.selection.published.intersection(rows) | added)

    def _was_unpublished(self, follower: Follower, reading: Reading) -> bool:
        publication, heaps = reading.listing.publication, reading.tables[follower.table.oid].heaps
        known = [(notes.latest, heaps[oid]) for oid, notes in follower.heaps.items() if oid in heaps]
        if not known or publication is None:
            return False
        same_publication = all((was.membership or "").startswith(f"{publication.oid}:") for was, _ in known)
        return same_publication and not any(now.membership for _, now in known)

    def _join(self, names: list[Name]) -> None:
        topics = [follower.table.topic for follower in self.followers.values()]
        paths = [follower.table.path for follower in self.followers.values()]
        for name in names:
            topics.append(table_topic(self._settings.table_topic_prefix, name.schema, name.name, name.oid, topics))
            paths.append(free_path(name.schema, name.name, paths))
        topics, paths = topics[len(self.followers) :], paths[len(self.followers) :]
        self._topics.ensure(topics, self._settings.partitions, table_config(self._settings))
        offsets = self._topics.end_offsets(topics)
        for name, topic, path in zip(names, topics, paths, strict=True):
            start = Position(self.cut.number, self.cut.lsn, offsets[topic])
            table = Table(
                name.oid, name.schema, name.name, path, topic, Shape((), ()), self.next_cut, start, FIRST_COPY
            )
            owed = self.selection.owed_copies
            notes = Notes(names=dict(self.selection.renamed.get(name.oid, {})), owes_copy=name.oid in owed)
            self.selection = replace(self.selection, owed_copies=owed - {name.oid})
            self.followers[name.oid] = Follower(self._settings, self, table, start, notes, {})

    def _leave(self, oid: int, reason: str) -> None:
        follower = self.followers.pop(oid)
        follower.cancel_copies()
        self.selection = self.selection.after_leaving(follower.table)
        log.info("%s left the pipeline, since %s; the lake is unchanged", follower, reason)

    def _move_paths(self) -> None:
        tables = {oid: follower.table for oid, follower in self.followers.items()}
        for oid, path in path_moves(tables, set(self.selection.left_paths)).items():
            follower = self.followers[oid]
            if not self.selection.verdict(follower.source.root.name):
                self._leave(oid, "another table took its name")
                continue
            self.selection = self.selection.after_leaving(follower.table)
            follower.table = replace(follower.table, path=path)
            follower.renew(f"tables swapped names, and it moves to {path}")
