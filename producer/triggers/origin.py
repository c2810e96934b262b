"""Makes or adopts the queue. Two marks beside it do what a slot's position does: tell of a restore, or of lost cuts."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from producer.history import sign_of_shorter_wal
from producer.postgres import Connection, barrier, one_row
from producer.slots import BUSY_REMEDY
from producer.triggers import objects
from producer.triggers.catalog import catalog_for
from producer.triggers.queue import flushed_position
from producer.vetting import statement
from schemas.control import Cut, Pipeline, Server
from schemas.control_state import ControlState
from schemas.lsn import Lsn, format_lsn, parse_lsn
from schemas.problems import Code, Problem
from schemas.settings import Settings

_RELEASE_SECONDS = 3


def claim_queue(connection: Connection, schema: str) -> None:
    """For as long as the connection lasts. The server takes a moment to notice that a reader has gone."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while not one_row(connection, "select pg_try_advisory_lock(hashtextextended(%s, 0))", [schema])[0]:
        if time.monotonic() > deadline:
            raise Problem(Code.SLOT_BUSY, f"The queue {schema} is in use", BUSY_REMEDY).error()
        time.sleep(0.1)


class QueueOrigin:
    def __init__(self, settings: Settings, connection: Connection) -> None:
        self.connection = connection
        self._settings = settings
        self._schema = settings.queue_schema

    @contextmanager
    def claim(self) -> Iterator[bool]:
        claim_queue(self.connection, self._schema)
        self._queue = catalog_for(self._settings, self.connection).listing().publication
        if self._queue and not self._queue.is_owned:
            cause = f"The schema {self._schema} belongs to another role"
            raise Problem(Code.SOURCE_REFUSES, cause, "log in as that, or give this pipeline another --name.").error()
        yield bool(self._queue)
        # So that a producer which has frozen lets go of its claim.
        timeout = f"{round(2000 * max(self._settings.stall_timeout, self._settings.cut_interval))}"
        self.connection.execute("select set_config('idle_session_timeout', %s, false)", [timeout])

    def server(self) -> Server:
        (oid,) = one_row(self.connection, "select oid from pg_database where datname = current_database()")
        return Server(oid, 0, "")

    def _marks(self, pipeline: Pipeline) -> tuple[Lsn, Lsn] | None:
        """Up to where keys were sent, and cleared."""
        query = statement("select sent::text, cleared::text from {}.marks where pipeline = %s", self._schema)
        found = self.connection.execute(query.encode(), [pipeline.id]).fetchone() if self._queue else None
        return (parse_lsn(found[0]), parse_lsn(found[1])) if found else None

    def sign_of_restore(self, state: ControlState) -> str | None:
        assert state.pipeline and state.cut
        if state.pipeline.server != self.server():
            return "the database was dropped and made again"
        if (marks := self._marks(state.pipeline)) and state.cut.last_commit and marks[0] < state.cut.last_commit[0]:
            return "it lacks changes that the pipeline has read"
        return sign_of_shorter_wal(self.connection, state)

    def make(self, pipeline: Pipeline, cut: Cut | None, undo: ExitStack) -> tuple[Lsn, str | None]:
        marks = self._marks(pipeline)
        if cut and marks and marks[1] <= cut.lsn:
            return marks[1], None
        if not self._queue:
            objects.drop_all(self.connection, self._schema)  # what is left of it
            objects.create_schema(self.connection, self._schema)
            undo.callback(objects.drop_all, self.connection, self._schema)
        barrier(self.connection)
        position = flushed_position(self.connection)
        mark = "with gone as (delete from {0}.marks where pipeline <> %(id)s) insert into {0}.marks "
        mark += "values (%(id)s, %(at)s, %(at)s) on conflict (pipeline) do update set sent = %(at)s, cleared = %(at)s"
        self.connection.execute(statement(mark, self._schema).encode(), {"id": pipeline.id, "at": format_lsn(position)})
        return position, "the queue was dropped, another pipeline has read it, or Kafka lost cuts"
