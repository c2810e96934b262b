"""Makes or adopts the publication and the slot."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg

from producer.catalog import Catalog
from producer.catalog_sql import OUR_COMMENT
from producer.history import identify_server, replays_alike, sign_of_restore
from producer.postgres import Connection, connect, one_row
from producer.slots import allow_failover, create_slot, idle_slot
from producer.vetting import statement
from schemas.control import Cut, Pipeline, Server
from schemas.control_state import ControlState
from schemas.lsn import Lsn, parse_lsn
from schemas.settings import Settings


class SlotOrigin:
    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        stop: threading.Event,
        on_wait: Callable[[str], None],
        *,
        skips_wal: bool,
    ) -> None:
        self.connection = connection
        self._settings = settings
        self._stop = stop
        self._on_wait = on_wait
        self._skips_wal = skips_wal

    @contextmanager
    def claim(self) -> Iterator[bool]:
        settings = self._settings
        self._slot = idle_slot(self.connection, settings.slot_name)
        with closing(connect(settings.dsn, settings.stall_timeout, replication=True)) as self._replication:
            yield bool(self._slot or Catalog(self.connection, settings.publication_name).listing().publication)

    def server(self) -> Server:
        return identify_server(self._replication)

    def sign_of_restore(self, state: ControlState) -> str | None:
        assert state.pipeline and state.cut
        sign, slot = sign_of_restore(self._replication, state, self._slot), self._slot
        if slot and not (sign or slot.is_lost or self._skips_wal) and state.pipeline.server != self.server():
            if not replays_alike(self._settings, self.connection, state.cut, slot, self._stop):
                sign = "its WAL holds other transactions than the pipeline has read"
            idle_slot(self.connection, self._settings.slot_name)
        return sign

    def make(self, pipeline: Pipeline, cut: Cut | None, undo: ExitStack) -> tuple[Lsn, str | None]:
        connection, slot, name, publication = self.connection, self._slot, pipeline.slot, pipeline.publication
        gap = "the publication was dropped" if self._skips_wal else None
        if Catalog(connection, publication).listing().publication is None:
            _create_publication(connection, publication)
            undo.callback(_remove_publication, connection, publication)
            gap = "the publication was dropped"
        if slot and slot.is_lost:
            connection.execute("select pg_drop_replication_slot(%s)", [name])
        if slot is None or slot.is_lost:
            point, _ = create_slot(self._settings, self._replication, None, self._stop, self._on_wait)
            return point, "the slot was dropped or invalidated"
        allow_failover(self._replication, name, slot)
        if gap or cut is None:
            # Decoding fails on WAL from before the publication, and the copies make that WAL needless.
            advance = "select end_lsn::text from pg_replication_slot_advance(%s, pg_current_wal_flush_lsn())"
            return parse_lsn(one_row(connection, advance, [name])[0]), gap
        moved = "the slot is past the last cut: someone moved it, or Kafka lost cuts"
        return slot.confirmed, moved if slot.confirmed > cut.lsn else None


def _create_publication(connection: Connection, name: str) -> None:
    options = " WITH (publish_generated_columns = stored)" if connection.info.server_version >= 180000 else ""
    template = f"CREATE PUBLICATION {{0}}{options}; COMMENT ON PUBLICATION {{0}} IS '{OUR_COMMENT}'"
    connection.execute(statement(template, name).encode())


def _remove_publication(connection: Connection, name: str) -> None:
    with suppress(psycopg.OperationalError):
        connection.execute(statement("DROP PUBLICATION {}", name).encode())
