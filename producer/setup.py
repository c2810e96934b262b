"""Makes or adopts the publication, the slot and the pipeline's own topics, and finds where the stream resumes."""

import logging
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import psycopg
from confluent_kafka import KafkaException

from producer.catalog import PUBLICATION_COMMENT, Catalog
from producer.postgres import Connection, one_row
from producer.replication import create_slot
from producer.sink import ControlWriter
from producer.topics import CONTROL_CONFIG, DATA_CONFIG, Topics
from producer.vetting import statement
from schemas.control import Cut, Epoch, Pipeline
from schemas.control_state import ControlState
from schemas.errors import UsageError, WalbrookError
from schemas.kafka import ControlReader, list_topics
from schemas.lsn import Lsn, format_lsn, parse_lsn
from schemas.names import control_topic, copy_topic
from schemas.settings import Settings

log = logging.getLogger(__name__)

# Older events can no longer be told from orphans, which costs a table that far behind a new copy.
_REMEMBERED_EPOCHS = 1000
_RELEASE_SECONDS = 3


class SlotBusyError(UsageError):
    pass


@dataclass(frozen=True)
class Slot:
    plugin: str | None
    database: str | None
    reader_pid: int | None
    is_lost: bool
    confirmed: Lsn


def find_slot(connection: Connection, name: str) -> Slot | None:
    row = connection.execute(
        """select plugin, database, active_pid, coalesce(wal_status = 'lost', false)
                  or to_jsonb(s) ->> 'invalidation_reason' is not null, coalesce(confirmed_flush_lsn, '0/0')::text
           from pg_replication_slots s where slot_name = %s""",
        [name],
    ).fetchone()
    return Slot(row[0], row[1], row[2], row[3], parse_lsn(row[4])) if row else None


def idle_slot(connection: Connection, name: str) -> Slot | None:
    """The server takes a moment to notice that a reader has gone."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (slot := find_slot(connection, name)) and slot.reader_pid:
        if time.monotonic() > deadline:
            raise SlotBusyError(
                f"The slot {name} is in use by PostgreSQL process {slot.reader_pid}: "
                "stop its reader, or give this pipeline another --name."
            )
        time.sleep(0.1)
    return slot


def stored_state(kafka: str, name: str) -> ControlState:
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
        raise UsageError(
            f"The pipeline {stored.name} follows the database {stored.database} of system {stored.system_identifier}, "
            f"and --source is {database} of system {system}: correct --source, or start a new pipeline with another "
            "--name and --lake."
        )
    if (stored.slot, stored.publication) != (settings.slot_name, settings.publication_name):
        raise UsageError(
            f"The pipeline {stored.name} was made with --slot {stored.slot} and --publication {stored.publication}: "
            "give those, or `walbrook drop` it first."
        )
    return stored


@dataclass(frozen=True)
class Start:
    pipeline: Pipeline
    state: ControlState
    cut: Cut  # the last one, at the position from which the stream resumes
    confirmed: Lsn
    writer: ControlWriter
    gap: str | None  # why changes may be missing before that position


def prepare(
    settings: Settings,
    kafka: str,
    topics: Topics,
    connection: Connection,
    replication: Connection,
    stop: threading.Event,
) -> Start:
    # Both checks come before the fence, so that a mistaken start cannot hurt a producer that is running.
    identify(settings, replication, stored_state(kafka, settings.name).pipeline)
    slot = idle_slot(connection, settings.slot_name)

    with ExitStack() as undo:
        own_topics = control_topic(settings.name), copy_topic(settings.name)
        undo.callback(_remove_topics, topics, set(own_topics) - list_topics(kafka))
        topics.ensure(own_topics[:1], 1, CONTROL_CONFIG)
        topics.ensure(own_topics[1:], 1, DATA_CONFIG)
        writer = ControlWriter(kafka, settings.name)
        state = stored_state(kafka, settings.name)
        pipeline = identify(settings, replication, state.pipeline)

        gap = None
        if Catalog(connection, pipeline.publication).listing().publication is None:
            _create_publication(connection, pipeline.publication)
            undo.callback(_remove_publication, connection, pipeline.publication)
            gap = "the publication was dropped"
        if slot and slot.is_lost:
            connection.execute("select pg_drop_replication_slot(%s)", [pipeline.slot])
        if slot is None or slot.is_lost:
            log.info("Making the slot %s, which waits for open transactions to end", pipeline.slot)
            confirmed, _ = create_slot(replication, pipeline.slot, stop, for_snapshot=False)
            gap = "the slot was dropped or invalidated"
        elif gap or state.cut is None:
            # Decoding fails on WAL from before the publication, and the copies make that WAL needless.
            advance = "select end_lsn::text from pg_replication_slot_advance(%s, pg_current_wal_flush_lsn())"
            confirmed = parse_lsn(one_row(connection, advance, [pipeline.slot])[0])
        else:
            confirmed = slot.confirmed
            gap = "someone else moved the slot" if confirmed > state.cut.lsn else None
        last = state.cut or Cut(0, 0)
        _require_wal_up_to(connection, last.lsn)
        undo.pop_all()

    resume = max(last.lsn, confirmed)
    return Start(_with_new_epoch(pipeline, resume), state, Cut(last.number, resume), confirmed, writer, gap)


def _require_wal_up_to(connection: Connection, lsn: Lsn) -> None:
    end = parse_lsn(one_row(connection, "select pg_current_wal_insert_lsn()::text")[0])
    if end < lsn:
        raise UsageError(
            f"The source's WAL ends at {format_lsn(end)}, before the pipeline's {format_lsn(lsn)}, so it was restored "
            "or replaced: `walbrook drop` the pipeline and run it again, which copies every table anew."
        )


def _with_new_epoch(pipeline: Pipeline, start: Lsn) -> Pipeline:
    number = pipeline.epochs[-1].number + 1 if pipeline.epochs else 1
    earlier = [epoch for epoch in pipeline.epochs if epoch.start < start]
    return replace(pipeline, epochs=(*earlier[-_REMEMBERED_EPOCHS:], Epoch(number, start)))


def _create_publication(connection: Connection, name: str) -> None:
    options = " WITH (publish_generated_columns = stored)" if connection.info.server_version >= 180000 else ""
    template = f"CREATE PUBLICATION {{0}}{options}; COMMENT ON PUBLICATION {{0}} IS '{PUBLICATION_COMMENT}'"
    connection.execute(statement(template, name).encode())


def _remove_publication(connection: Connection, name: str) -> None:
    with suppress(psycopg.OperationalError):
        connection.execute(statement("DROP PUBLICATION {}", name).encode())


def _remove_topics(topics: Topics, names: set[str]) -> None:
    with suppress(KafkaException, WalbrookError):
        topics.delete(names)
