"""Gets a snapshot and the lake versions that match it, and has them compared."""

import math
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing

from producer.pins import Pinned
from producer.service import Producer
from schemas.errors import UnreachableError, WalbrookError
from schemas.lsn import format_lsn
from schemas.status import TableState, TableStatus
from walbrook.reports import TableReport, TableVersion, Update, Verdict, Versions
from walbrook.verifying.worker import Outcome, compare_apart
from walbrook.waiting import describe_tables

_MOST_ATTEMPTS = 5
_STORE_SECONDS = 30
_STOPPED = (TableState.ERRORED, TableState.PAUSED)


class Coordinator:
    """Serves one call. `timeout` bounds the waiting for the lake, and not the comparing."""

    def __init__(self, producer: Producer, patterns: Sequence[str], timeout: float | None) -> None:
        self._settings = producer.settings
        self._producer = producer
        self._patterns = patterns
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._tables: dict[int, TableStatus] = {}  # those that are still to be done

    def versions(self) -> Generator[Update]:
        yield from self._choose()
        while True:
            yield from self._await_copies()
            if behind := [table for table in self._tables.values() if table.state is not TableState.STREAMING]:
                raise WalbrookError(f"No versions agree. {describe_tables(behind)}")
            with self._producer.pin(self._tables) as outcome:
                pinned = yield from self._await_pins(outcome)
            if pinned.subjects.keys() == self._tables.keys():
                tables = [
                    TableVersion(
                        schema=table.schema_name,
                        table=table.table,
                        branch=table.branch,
                        path=subject.path,
                        version=subject.version,
                    )
                    for oid, table in self._tables.items()
                    for subject in [pinned.subjects[oid]]
                ]
                yield Update(versions=Versions(lsn=format_lsn(pinned.lsn), tables=tables))
                return
            self._check_time("The tables kept changing their shape.")

    def verify(self, most_named: int) -> Generator[Update]:
        yield from self._choose()
        attempts = Counter[int]()
        while self._tables:
            yield from self._await_copies()
            for oid, table in list(self._tables.items()):
                if table.state is not TableState.STREAMING:
                    yield self._conclude(oid, Verdict.UNVERIFIED, reason=describe_tables([table]))
                elif not table.copies:
                    yield self._conclude(oid, Verdict.SKIPPED, reason="It was never copied, since `copy` is false.")
            if self._tables:
                yield from self._compare(most_named, attempts)

    def _compare(self, most_named: int, attempts: Counter[int]) -> Iterator[Update]:
        with self._producer.pin(self._tables) as outcome:
            pinned = yield from self._await_pins(outcome)
            generations = self._generations()
            if not pinned.subjects:
                self._check_time("The tables kept changing their shape.")
                return
            began, waiting = time.monotonic(), list(pinned.subjects)
            with closing(compare_apart(self._settings, pinned, most_named)) as outcomes:
                for result in outcomes:
                    if result is None:
                        yield Update(doing=f"Comparing {self._tables[waiting[0]]}" if waiting else None)
                        continue
                    oid = waiting.pop(0)
                    attempts[oid] += 1
                    if not result.is_equal and self._generations().get(oid) != generations.get(oid):
                        result = Outcome(obstacle="It was copied again meanwhile.")
                    if result.comparison or attempts[oid] == _MOST_ATTEMPTS:
                        yield self._conclude_compared(oid, pinned, result)
            self._deadline += time.monotonic() - began

    def _conclude_compared(self, oid: int, pinned: Pinned, result: Outcome) -> Update:
        verdict = Verdict.EQUAL if result.is_equal else Verdict.DIFFERENT if result.comparison else Verdict.UNVERIFIED
        facts = {"version": pinned.subjects[oid].version, "lsn": format_lsn(pinned.lsn)}
        return self._conclude(oid, verdict, reason=result.obstacle, comparison=result.comparison, **facts)

    def _conclude(self, oid: int, verdict: Verdict, **facts: object) -> Update:
        table = self._tables.pop(oid)
        names = {
            "schema": table.schema_name,
            "table": table.table,
            "branch": table.branch,
            "path": table.path,
            "version": None,
        }
        return Update(table=TableReport.model_validate(names | facts | {"verdict": verdict}))

    def _generations(self) -> dict[int, int]:
        return {oid: table.generation for oid, table in self._producer.control.tables.items()}

    def _choose(self) -> Iterator[Update]:
        """Tables that were made before the call count too."""
        found = self._producer.find(self._patterns)
        while not wait([found], 1).done:
            yield self._note_delay("The producer is inside a large transaction.")
        self._tables = self._producer.statuses(self._producer.once_stored(found, _STORE_SECONDS))
        yield Update()  # the request was sound, whatever fails from here on

    def _await_copies(self) -> Iterator[Update]:
        """Returns once every table flows or has stopped, or the time is up."""
        while True:
            self._tables = self._producer.statuses(self._tables)
            moving = [each for each in self._tables.values() if each.state not in (TableState.STREAMING, *_STOPPED)]
            if not moving or time.monotonic() > self._deadline or self._producer.ended.done():
                return
            yield Update(doing=describe_tables(moving))
            time.sleep(0.2)

    def _await_pins(self, outcome: Future[Pinned]) -> Generator[Update, None, Pinned]:
        while not wait([outcome], 1).done:
            yield self._note_delay("The lake has not reached the present yet: see `walbrook status`.")
        return outcome.result()

    def _note_delay(self, likeliest: str) -> Update:
        held = [table for table in self._producer.statuses(self._tables).values() if table.waiting]
        delay = str(self._producer.waiting or self._producer.problem or describe_tables(held) or likeliest)
        self._check_time(delay)
        return Update(doing=delay)

    def _check_time(self, delay: str) -> None:
        if self._producer.ended.done():
            raise UnreachableError("The pipeline stopped before it was done: start it, and try again.")
        if time.monotonic() > self._deadline:
            raise (UnreachableError if self._producer.problem else WalbrookError)(f"The time is up. {delay}")
