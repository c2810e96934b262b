"""The tables that a pipeline follows now: how each joins and leaves, and which topic and lake table it has."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from confluent_kafka import KafkaException

from producer.follower import FIRST_COPY, Follower
from producer.notes import HeapNotes, Notes
from producer.paths import free_path, path_moves
from producer.rulings import Place, Ruling
from producer.selection import Selection
from producer.source import Name
from producer.topics import Topics, has_shrunk, table_config
from schemas.columns import Shape
from schemas.control import Cut, Position, Table
from schemas.control_state import ControlState, load_record
from schemas.lsn import Lsn
from schemas.names import copy_topic, feed_id, lake_path, split_name, table_topic
from schemas.settings import Settings

log = logging.getLogger(__name__)


class Roster(ABC):
    def __init__(self, settings: Settings, topics: Topics, state: ControlState, cut: Cut) -> None:
        self._settings = settings
        self._topics = topics
        self.cut = cut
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

    @property
    def next_cut(self) -> int:
        return self.cut.number + 1

    @abstractmethod
    def barrier(self) -> Lsn: ...

    def records(self) -> dict[str, Any]:
        records: dict[str, Any] = {"selection": self.selection}
        for oid, follower in self.followers.items():
            records[f"table/{oid}"] = follower.table
            records[f"position/{oid}"] = follower.position
            records[f"notes/{oid}"] = follower.notes
            records |= {f"heap/{feed_id(heap, follower.table.branch)}": notes for heap, notes in follower.heaps.items()}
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
            elif follower.notes.open_keys is None:
                follower.renew("rows that entered its `where` were not yet read whole when the producer stopped")

    @property
    def names(self) -> dict[int, Name]:
        return {key: Name(each.table.oid, each.table.schema, each.table.name) for key, each in self.followers.items()}

    @property
    def places(self) -> dict[int, Place]:
        return {
            key: (each.table.path, each.table.policy.shard, each.notes.has_target)
            for key, each in self.followers.items()
        }

    def _bound_topics(self, rulings: dict[int, Ruling]) -> None:
        """A table whose topic cannot be given the retention of its `erase_within` is refused."""
        wanted = {self.followers[key].table.topic: each.settings.erase_within for key, each in rulings.items()}
        wanted[copies := copy_topic(self._settings.name)] = min(filter(None, wanted.values()), default=None)
        bounded = self.selection.bounded_topics.intersection(wanted).union(topic for topic in wanted if wanted[topic])
        for topic in bounded:
            try:
                self._topics.erase_within(topic, wanted[topic])
            except KafkaException as error:
                if "AUTHORIZATION" not in error.args[0].name() and "POLICY" not in error.args[0].name():
                    raise
                fault = f"Kafka refuses to shorten the retention of {topic} for erase_within: grant AlterConfigs on it."
                for key, ruling in rulings.items():
                    if ruling.settings.erase_within and topic in (copies, self.followers[key].table.topic):
                        rulings[key] = ruling.refused(fault)
        self.selection = replace(self.selection, bounded_topics=frozenset(topic for topic in bounded if wanted[topic]))

    def _join(self, rulings: Mapping[int, Ruling]) -> None:
        topics = [follower.table.topic for follower in self.followers.values()]
        paths = [follower.table.path for follower in self.followers.values()]
        for key, ruling in rulings.items():
            name = ruling.source.root.name
            parts = (name.schema, name.name, *(split_name(ruling.branch) if ruling.branch else ()))
            topics.append(table_topic(self._settings.table_topic_prefix, parts, key, topics))
            # One that is refused must not be taken for the writer of another's lake table.
            home = f"{lake_path(name.schema, name.name)}-{key}" if ruling.fault else ruling.target_path
            paths.append(home or free_path(name.schema, name.name, paths))
        topics, paths = topics[len(self.followers) :], paths[len(self.followers) :]
        self._topics.ensure(topics, self._settings.partitions, table_config(self._settings))
        offsets = self._topics.end_offsets(topics)
        for (key, ruling), topic, path in zip(rulings.items(), topics, paths, strict=True):
            start, name = Position(self.cut.number, self.cut.lsn, offsets[topic]), ruling.source.root.name
            table = Table(
                name.oid, name.schema, name.name, path, topic, Shape((), ()), self.next_cut, start, FIRST_COPY
            )
            table = replace(table, branch=ruling.branch, policy=table.policy if ruling.fault else ruling.policy)
            owed, heirs = self.selection.owed_copies, dict(self.selection.heirs)
            table = replace(table, heir_of=heirs.pop(key, None))
            notes = Notes(owes_copy=key in owed, has_target=bool(ruling.fault or ruling.target_path))
            self.selection = replace(self.selection, owed_copies=owed - {key}, heirs=heirs)
            self.followers[key] = Follower(self._settings, self, table, start, notes, {})

    def leave(self, key: int, reason: str) -> None:
        follower = self.followers.pop(key)
        follower.copies.cancel_all()
        self.selection = replace(self.selection.after_leaving(follower.table), paused=self.selection.paused - {key})
        log.info("%s left the pipeline, since %s; the lake is unchanged", follower, reason)

    def _move_paths(self) -> None:
        for key, follower in list(self.followers.items()):
            table, target = follower.table, follower.ruling.target_path
            if not follower.ruling.fault and (target or follower.notes.has_target):
                follower.notes = replace(follower.notes, has_target=bool(target))
                taken = (each.table.path for each in self.followers.values() if each is not follower)
                if (path := target or free_path(table.schema, table.name, list(taken))) != table.path:
                    self._move(key, path, is_displaced=follower.ruling.rules.has_lost_name and not target)
        by_name = {key: each.table for key, each in self.followers.items() if not each.notes.has_target}
        targets = {each.table.path for each in self.followers.values() if each.notes.has_target}
        for key, path in path_moves(by_name, set(self.selection.left_paths)).items():
            if path not in targets:
                self._move(key, path, is_displaced=True)

    def _move(self, key: int, path: str, *, is_displaced: bool) -> None:
        follower = self.followers[key]
        if is_displaced and not self.selection.verdict(follower.source.root.name):
            self.leave(key, "another table took its name")
            return
        self.selection = self.selection.after_leaving(follower.table)
        follower.table = replace(follower.table, path=path)
        cause = "tables swapped names" if is_displaced else "its `target` changed"
        follower.renew(f"{cause}, and it moves to {path}", requested=not (is_displaced or follower.notes.is_new))
