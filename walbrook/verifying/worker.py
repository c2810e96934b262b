"""Compares tables in a process of its own, which takes neither the producer's time nor its memory."""

import os
import pickle
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql
from pydantic import BaseModel

from producer.diagnosis import diagnose
from producer.pins import Pinned
from producer.postgres import Connection, connect, is_about_a_row, without_values
from producer.ranges import LARGEST_RANGE, Extent
from producer.snapshots import GaveWayError, SnapshotReaders
from producer.source import Heap, Name
from producer.subject import Subject
from producer.triggers.catalog import catalog_for
from schemas.control import Range
from schemas.errors import WalbrookError
from schemas.names import S3_SCHEME
from schemas.settings import Settings
from spark_apply.s3 import S3
from spark_apply.table_folder import folder_at
from walbrook.comparison.result import Comparison


class Outcome(BaseModel):
    comparison: Comparison | None = None
    obstacle: str | None = None  # another attempt may get past it

    @property
    def is_equal(self) -> bool:
        return self.comparison is not None and self.comparison.is_equal


def compare_apart(settings: Settings, pinned: Pinned, most_named: int) -> Generator[Outcome | None]:
    """Gives each subject's outcome in turn, and None each second meanwhile."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-P", "-m", __name__], start_new_session=True, **pipes) as child:
        assert child.stdin and child.stdout
        try:
            with open(child.stdin.fileno(), "wb", closefd=False) as orders:
                pickle.dump((settings, pinned, most_named), orders)
            for _ in pinned.subjects:
                while not select.select([child.stdout], [], [], 1)[0]:
                    yield None
                if not (line := child.stdout.readline()):
                    raise WalbrookError(f"The comparison ended with status {child.wait()}: see the worker's log.")
                yield Outcome.model_validate_json(line)
        finally:
            child.kill()


class _Scanner:
    def __init__(self, settings: Settings, readers: SnapshotReaders, subject: Subject) -> None:
        self._threads = settings.copy_connections
        self._readers = readers
        self._heaps = subject.source.heaps

    def scan[T](self, heap: Name, work: Callable[[Connection, sql.Composable], T]) -> Iterator[T]:
        extent = self._patiently(heap, lambda connection: Extent.of(connection, self._heaps[heap.oid]))

        def read(part: Range) -> T:
            return self._patiently(heap, lambda connection: work(connection, extent.condition(part)))

        rest, running = [Range(heap.oid, 0)], set[Future[T]]()
        with ThreadPoolExecutor(self._threads) as pool:
            while rest or running:
                while rest and len(running) < self._threads:
                    part, *rest = extent.split_pages(rest[0], LARGEST_RANGE)
                    running.add(pool.submit(read, part))
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (each.result() for each in done)

    def _patiently[T](self, heap: Name, work: Callable[[Connection], T]) -> T:
        while True:
            with suppress(GaveWayError), self._readers.reading(heap) as connection:
                return work(connection)


def _layout(settings: Settings, connection: Connection, subject: Subject) -> list[Heap]:
    oid = subject.source.root.name.oid
    table = catalog_for(settings, connection).read(lambda listing: listing.roots.keys() & {oid}).tables.get(oid)
    return [replace(heap, estimated_rows=0) for heap in (table.root, *table.heaps.values())] if table else []


def _was_altered(settings: Settings, readers: SnapshotReaders, subject: Subject) -> bool:
    """An old snapshot sees a rewritten table as empty, and reads any table by its newest columns."""
    with readers.reading() as then, closing(connect(settings.dsn, settings.stall_timeout)) as now:
        return _layout(settings, then, subject) != _layout(settings, now, subject)


def _why_unseen(settings: Settings, path: str) -> str | None:
    unseen = f"The lake at {path} cannot be seen from the producer's machine."
    if not path.startswith(S3_SCHEME):
        return None if Path(path).parent.parent.exists() else unseen
    try:
        S3.of(settings).require_bucket(path)
    except WalbrookError as error:
        return f"{unseen} {error}"
    return None


def _judge(settings: Settings, readers: SnapshotReaders, subject: Subject, most_named: int) -> Outcome:
    from walbrook.comparison.compare import compare  # the parent has no use for Arrow

    if obstacle := _why_unseen(settings, subject.path):
        return Outcome(obstacle=obstacle)
    try:
        outcome = Outcome(comparison=compare(subject, _Scanner(settings, readers, subject), most_named, settings))
    except (psycopg.Error, WalbrookError) as error:
        outcome = Outcome(
            obstacle=f"A row cannot be read ({without_values(error)})."
            if is_about_a_row(error)
            else str(diagnose(error))
        )
    if outcome.is_equal and folder_at(subject.path, settings).was_changed_by_others(subject.version):
        return Outcome(obstacle="Someone else has changed the lake table since.")
    if not outcome.is_equal and _was_altered(settings, readers, subject):
        return Outcome(obstacle="It was altered or truncated meanwhile.")
    return outcome


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # a buffered read would hold a lock that Python needs to exit
    os._exit(1)


def main() -> None:
    settings, pinned, most_named = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    readers = cache(lambda: SnapshotReaders(settings, pinned.snapshot))
    for subject in pinned.subjects.values():
        try:
            outcome = _judge(settings, readers(), subject, most_named)
        except (psycopg.Error, WalbrookError, GaveWayError) as error:
            outcome = Outcome(obstacle=str(diagnose(error)))
        print(outcome.model_dump_json(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
