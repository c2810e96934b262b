"""Changes the publication or the triggers, and replica identities where the user asked for that. These may wait for
locks, so they run beside the stream, which learns of the outcome from the catalog."""

import logging
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import psycopg
from psycopg import errors

from producer.follower import Follower
from producer.postgres import LOCK_TIMEOUT, Connection, connect, first_line, one_row
from producer.source import Listing, Name
from producer.vetting import incomplete_publication, statement
from schemas.errors import WalbrookError
from schemas.problems import Code, Problem
from schemas.settings import Settings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


@dataclass(frozen=True)
class Change:
    relation: Name | None  # None unless it names a table
    sql: str
    adds: bool = False


def plan_changes(listing: Listing, followers: Collection[Follower], published: frozenset[int]) -> list[Change]:
    publication = listing.publication
    if publication is None:
        return []
    if publication.needs_mending:
        return [Change(None, incomplete_publication(publication)[1])]
    changes = []
    names = {name.oid: name for name in (*listing.roots.values(), *listing.partitions)}
    needed = {oid for follower in followers for oid in follower.source.heaps if oid not in follower.refusals}
    # A partitioned table in the publication publishes every leaf below it.
    whole = {follower.table.oid for follower in followers if not follower.refusals}
    for oid in publication.rows:
        if (
            (publication.is_ours or oid in published)
            and oid in names
            and oid not in needed
            and listing.root_of[oid] not in whole
        ):
            drop = statement("ALTER PUBLICATION {} DROP TABLE ONLY {}", publication.name, names[oid].identifier)
            changes.append(Change(names[oid], drop))
    for follower in followers:
        for oid, heap in follower.source.heaps.items():
            if refusal := follower.refusals.get(oid):
                if refusal.fix and follower.will_fix(oid):
                    changes.append(Change(heap.name, refusal.fix))
            elif not heap.membership:
                add = statement("ALTER PUBLICATION {} ADD TABLE ONLY {}", publication.name, heap.name.identifier)
                changes.append(Change(heap.name, add, adds=True))
    return changes


class Publisher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pool = ThreadPoolExecutor(1, "publisher")
        self._running: Future[None] | None = None
        self._tried: dict[Change, float] = {}
        self.problems: dict[int, Problem] = {}  # by relation

    def pursue(self, changes: Iterable[Change]) -> None:
        """Starts the changes that were not tried just now, unless earlier ones are still under way."""
        if self._running and not self._running.done():
            return
        now = time.monotonic()
        self._tried = {change: self._tried.get(change, 0.0) for change in changes}
        if due := [change for change, when in self._tried.items() if not when or now > when + _RETRY_SECONDS]:
            self._running = self._pool.submit(self._run_all, due)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _run_all(self, changes: list[Change]) -> None:
        try:
            with closing(connect(self._settings.dsn, self._settings.stall_timeout)) as connection:
                connection.execute("select set_config('lock_timeout', %s, false)", [LOCK_TIMEOUT])
                for change in changes:
                    self._run(connection, change)
        except (WalbrookError, psycopg.OperationalError) as error:
            log.warning("Cannot change the publication yet: %s", first_line(error))
        finally:
            self._tried |= dict.fromkeys(changes, time.monotonic())

    def _run(self, connection: Connection, change: Change) -> None:
        relation = change.relation
        if relation is None:
            with suppress(errors.LockNotAvailable):
                connection.execute(change.sql.encode())
            return
        earlier = self.problems.pop(relation.oid, None)
        try:
            with connection.transaction():
                connection.execute(change.sql.encode())
                # The name may have passed to another table since the catalog was read.
                if (
                    one_row(connection, "select %s::regclass::oid", [relation.identifier.as_string()])[0]
                    != relation.oid
                ):
                    raise psycopg.Rollback
        except errors.LockNotAvailable, errors.DuplicateObject, errors.UndefinedObject, errors.UndefinedTable:
            pass
        except psycopg.OperationalError:
            raise
        except psycopg.Error as error:
            cause, remedy = f"PostgreSQL refuses ({first_line(error)})", f"have its owner run {change.sql};"
            if self._settings.by_triggers:
                remedy = "let the role make triggers on the table."
            failures = earlier.failures + 1 if earlier else 1
            retry_at = time.time() + _RETRY_SECONDS
            self.problems[relation.oid] = Problem(Code.PUBLISHING_REFUSED, cause, remedy, failures, retry_at)
