"""Makes or adopts the publication, the slot and the pipeline's own topics, and finds where the stream resumes."""

import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import psycopg
from confluent_kafka import KafkaException

from producer.catalog import PUBLICATION_COMMENT, Catalog
from producer.history import identify_server, replays_alike, sign_of_restore
from producer.postgres import Connection, connect, one_row
from producer.selection import Selection
from producer.sink import ControlWriter
from producer.slots import Slot, allow_failover, create_slot, idle_slot
from producer.spare_settings import read_spare
from producer.topics import COMPACTED_CONFIG, COPY_CONFIG, Topics
from producer.vetting import statement
from schemas.control import Cut, Epoch, Pipeline
from schemas.control_state import ControlState, dump_record
from schemas.errors import WalbrookError
from schemas.kafka import Cluster, ControlReader, list_topics
from schemas.lsn import Lsn, format_lsn, parse_lsn
from schemas.names import control_topic, copy_topic
from schemas.problems import Code, Problem
from schemas.settings import Settings

# Older events can no longer be told from orphans, which costs a table that far behind a new copy.
_REMEMBERED_EPOCHS = 1000


def stored_state(kafka: Cluster, name: str) -> ControlState:
    if control_topic(name) not in list_topics(kafka):
        return ControlState()
    with closing(ControlReader(kafka, name)) as reader:
        return reader.catch_up()


def identify(settings: Settings, replication: Connection, stored: Pipeline | None) -> Pipeline:
    system, _, _, database = one_row(replication, "IDENTIFY_SYSTEM")
    if stored is None:
        return Pipeline(
            uuid.uuid4().hex, settings.name, system, database, settings.slot_name, settings.publication_name
        )
    if (stored.system_identifier, stored.database) != (system, database):
        raise Problem(
            Code.OTHER_DATABASE,
            f"The pipeline {stored.name} follows the database {stored.database} of system {stored.system_identifier}, "
            f"and --source is {database} of system {system}",
            "correct --source, or start a new pipeline with another --name and --lake.",
        ).error()
    if (stored.slot, stored.publication) != (settings.slot_name, settings.publication_name):
        raise Problem(
            Code.OTHER_DATABASE,
            f"The pipeline {stored.name} was made with --slot {stored.slot} and --publication {stored.publication}",
            "give those, or `walbrook drop` it first.",
        ).error()
    return stored


def identify_source(settings: Settings, state: ControlState) -> Pipeline:
    """Raises an error if it is not the one that the pipeline was made with."""
    with closing(connect(settings.dsn, replication=True)) as replication:
        return identify(settings, replication, state.pipeline)


def store_without_cut(
    writer: ControlWriter, state: ControlState, selection: Selection, pipeline: Pipeline | None
) -> None:
    """Leaves the control topic with no tables and no position."""
    layouts = {f"layout/{header}": layout for header, layout in state.layouts.items()}
    writer.commit({"selection": selection, **layouts} | ({"pipeline": pipeline} if pipeline else {}), None)


@dataclass(frozen=True)
class Start:
    pipeline: Pipeline
    state: ControlState
    cut: Cut  # stands for the last one, at the position from which the stream resumes
    confirmed: Lsn
    writer: ControlWriter
    gap: str | None  # why changes may be missing before that position


class Setup:
    def __init__(
        self,
        settings: Settings,
        kafka: Cluster,
        stop: threading.Event,
        on_wait: Callable[[str], None],
        *,
        skips_wal: bool,
    ) -> None:
        self._settings = settings
        self._kafka = kafka
        self._stop = stop
        self._on_wait = on_wait
        self._skips_wal = skips_wal

    def prepare(self, topics: Topics, connection: Connection) -> Start:
        settings = self._settings
        if one_row(connection, "select pg_is_in_recovery()")[0]:
            remedy = "promote it, or point --source at the primary."
            raise Problem(Code.SOURCE_UNREACHABLE, "The source is a standby", remedy).error()
        with (
            closing(connect(settings.dsn, settings.stall_timeout, replication=True)) as replication,
            ExitStack() as undo,
        ):
            # Both checks come before the fence, so that a mistaken start cannot hurt a producer that is running.
            identify(settings, replication, stored_state(self._kafka, settings.name).pipeline)
            slot = idle_slot(connection, settings.slot_name)

            settings.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            own_topics = control_topic(settings.name), copy_topic(settings.name)
            undo.callback(_remove_topics, topics, set(own_topics) - list_topics(self._kafka))
            topics.ensure(own_topics[:1], 1, COMPACTED_CONFIG)
            topics.ensure(own_topics[1:], 1, COPY_CONFIG)
            writer = ControlWriter(self._kafka, settings.name)
            state = stored_state(self._kafka, settings.name)
            writer.assume(state.checksums)
            if self._is_restored(connection, replication, state, slot) or not state.is_whole:
                state = _without_tables(state)
            pipeline = replace(identify(settings, replication, state.pipeline), server=identify_server(replication))
            if state.pipeline is None:  # so that the slot is known to be ours, whatever fails from here on
                if "selection" not in state.private and slot:
                    state.private["selection"] = dump_record(read_spare(settings))
                store_without_cut(writer, state, Selection.stored_in(state), pipeline)
            confirmed, gap = self._make_stream(connection, replication, state.cut, slot, undo)
            undo.pop_all()

        last = state.cut or Cut(0, 0)
        resume = max(last.lsn, confirmed)
        epoch = Epoch(max(last.number + 1, time.time_ns() // 10**6), resume, last.number)
        pipeline = replace(pipeline, epochs=(*pipeline.epochs[-_REMEMBERED_EPOCHS:], epoch))
        cut = Cut(epoch.number - 1, resume, (None if gap else last.last_commit) or (resume, 0, 0))
        return Start(pipeline, state, cut, confirmed, writer, gap)

    def _is_restored(
        self, connection: Connection, replication: Connection, state: ControlState, slot: Slot | None
    ) -> bool:
        """Raises an error unless the user has accepted that."""
        if state.pipeline is None or state.cut is None:
            return False
        sign = sign_of_restore(replication, state, slot)
        has_restarted = state.pipeline.server != identify_server(replication)
        if slot and not (sign or slot.is_lost or self._skips_wal) and has_restarted:
            if not replays_alike(self._settings, connection, state.cut, slot, self._stop):
                sign = "its WAL holds other transactions than the pipeline has read"
            idle_slot(connection, self._settings.slot_name)
        position = format_lsn(state.cut.lsn)
        if sign and self._settings.accept_restored != position:
            raise Problem(
                Code.RESTORED_DATABASE,
                f"The source seems to be restored, since {sign}. The lake may be newer, and is left as it is",
                f"correct --source, or replace every lake table by starting once with --accept-restored {position}",
            ).error()
        return bool(sign)

    def _make_stream(
        self, connection: Connection, replication: Connection, cut: Cut | None, slot: Slot | None, undo: ExitStack
    ) -> tuple[Lsn, str | None]:
        """Gives the slot's position, and the reason why changes before it may be missing."""
        name, publication = self._settings.slot_name, self._settings.publication_name
        gap = "the publication was dropped" if self._skips_wal else None
        if Catalog(connection, publication).listing().publication is None:
            _create_publication(connection, publication)
            undo.callback(_remove_publication, connection, publication)
            gap = "the publication was dropped"
        if slot and slot.is_lost:
            connection.execute("select pg_drop_replication_slot(%s)", [name])
        if slot is None or slot.is_lost:
            point, _ = create_slot(self._settings, replication, None, self._stop, self._on_wait)
            return point, "the slot was dropped or invalidated"
        allow_failover(replication, name, slot)
        if gap or cut is None:
            # Decoding fails on WAL from before the publication, and the copies make that WAL needless.
            advance = "select end_lsn::text from pg_replication_slot_advance(%s, pg_current_wal_flush_lsn())"
            return parse_lsn(one_row(connection, advance, [name])[0]), gap
        moved = "the slot is past the last cut: someone moved it, or Kafka lost cuts"
        return slot.confirmed, moved if slot.confirmed > cut.lsn else None


def _without_tables(state: ControlState) -> ControlState:
    """Only the choice of tables stays, so that each starts as in a new pipeline."""
    pipeline = state.pipeline and replace(state.pipeline, id=uuid.uuid4().hex, epochs=())
    kept = {key: value for key, value in state.private.items() if key == "selection"}
    return ControlState(pipeline, layouts=state.layouts, private=kept)


def _create_publication(connection: Connection, name: str) -> None:
    options = " WITH (publish_generated_columns = stored)" if connection.info.server_version >= 180000 else ""
    template = f"CREATE PUBLICATION {{0}}{options}; COMMENT ON PUBLICATION {{0}} IS '{PUBLICATION_COMMENT}'"
    connection.execute(statement(template, name).encode())


def _remove_publication(connection: Connection, name: str) -> None:
    with suppress(psycopg.OperationalError):
        connection.execute(statement("DROP PUBLICATION {}", name).encode())


def _remove_topics(topics: Topics, names: Collection[str]) -> None:
    with suppress(KafkaException, WalbrookError):
        topics.delete(names)
