"""Starts copies for the tables that wait, and frees the copy topic behind the lake."""

import time
from collections.abc import Callable, Collection

from producer.copier import CopyRound, Throttle
from producer.copy_job import CopyJob
from producer.follower import Follower
from producer.topics import Topics
from schemas.control import Ack
from schemas.kafka import Cluster
from schemas.lsn import Lsn
from schemas.names import copy_topic
from schemas.settings import Settings

# A second round lets a table join while a long copy runs. Each needs a slot for a moment.
_MOST_ROUNDS = 2
_MOST_UNSTAGED_BYTES = 1 << 30
_TRIM_SECONDS = 5


class CopyRounds:
    def __init__(self, settings: Settings, kafka: Cluster, topics: Topics, ack_of: Callable[[int], Ack | None]) -> None:
        self._settings = settings
        self._kafka = kafka
        self._topics = topics
        self._ack_of = ack_of
        self._topic = copy_topic(settings.name)
        self._throttle = Throttle(settings.max_copy_rate)
        self._rounds: list[CopyRound] = []
        self._trim_at: float | None = 0.0

    def start_waiting(self, followers: Collection[Follower], lsn: Lsn) -> None:
        """Call just before the cut at `lsn` is stored."""
        for each in self._rounds:
            if all(job.is_over for job in each.jobs):
                each.stop.set()
        self._rounds = [each for each in self._rounds if each.is_alive()]
        waiting = [follower for follower in followers if follower.copies.is_due]
        # One snapshot at a time: it would wait for the same transactions.
        exporting = any(job.point is None for each in self._rounds for job in each.jobs)
        if not waiting or exporting or len(self._rounds) >= _MOST_ROUNDS:
            return
        first_offset = self._end_offset()
        jobs = [follower.copies.begin(first_offset) for follower in waiting]
        tables = {job.id: follower.table.id for job, follower in zip(jobs, waiting, strict=True)}
        self._rounds.append(
            CopyRound(
                self._settings, self._kafka, jobs, lsn, self._throttle, lambda job: self._is_ahead(job, tables[job.id])
            )
        )
        self._rounds[-1].start()
        self._trim_at = time.monotonic() + _TRIM_SECONDS

    def _is_ahead(self, job: CopyJob, oid: int) -> bool:
        ack = self._ack_of(oid)
        if ack and ack.problem and ack.problem.is_stopping:
            return False  # waiting for a table that is stuck would hold the snapshot open for ever
        staged = ack.staged.get(job.id) if ack else None
        return job.progress.size - (staged.size if staged else 0) > _MOST_UNSTAGED_BYTES

    @property
    def is_trim_due(self) -> bool:
        return self._trim_at is not None and time.monotonic() > self._trim_at

    def trim(self, followers: Collection[Follower]) -> None:
        """Call after a cut, when the followers' records are the stored ones."""
        if not self.is_trim_due:
            return
        needed = []
        for follower in followers:
            ack = self._ack_of(follower.table.id)
            for key, copy in follower.table.live_copies.items():
                needed.append(ack.staged[key].end_offset if ack and key in ack.staged else copy.first_offset)
        self._topics.trim(self._topic, min([*needed, self._end_offset()]))
        self._trim_at = time.monotonic() + _TRIM_SECONDS if needed or self._rounds else None

    def _end_offset(self) -> int:
        return self._topics.end_offsets([self._topic])[self._topic][0]

    def close(self) -> None:
        for each in self._rounds:
            each.stop.set()
        for each in self._rounds:
            each.join(10)
