"""Makes or adopts the pipeline's own topics, and finds where the stream resumes."""

import time
import uuid
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Protocol

from confluent_kafka import KafkaException

from producer.postgres import Connection, connect, one_row
from producer.selection import Selection
from producer.sink import ControlWriter
from producer.spare_settings import read_spare
from producer.topics import COMPACTED_CONFIG, COPY_CONFIG, Topics
from schemas.control import Cut, Epoch, Pipeline, Server
from schemas.control_state import ControlState, dump_record
from schemas.errors import WalbrookError
from schemas.kafka import Cluster, ControlReader, list_topics
from schemas.lsn import Lsn, format_lsn
from schemas.names import control_topic, copy_topic
from schemas.problems import Code, Problem
from schemas.settings import Settings

# Older events can no longer be told from orphans, which costs a table that far behind a new copy.
_REMEMBERED_EPOCHS = 1000


class Origin(Protocol):
    """Where changes wait in the source: a slot, or a queue."""

    connection: Connection

    def claim(self) -> AbstractContextManager[bool]:
        """Raises an error if another reads it. Tells whether it exists. The rest is for use within this."""

    def server(self) -> Server: ...

    def sign_of_restore(self, state: ControlState) -> str | None: ...

    def make(self, pipeline: Pipeline, cut: Cut | None, undo: ExitStack) -> tuple[Lsn, str | None]:
        """Or adopts it. Gives the position up to which it was cleared, and why changes before that may be missing."""


@dataclass(frozen=True)
class Start:
    pipeline: Pipeline
    state: ControlState
    cut: Cut  # stands for the last one, at the position from which the stream resumes
    confirmed: Lsn
    writer: ControlWriter
    gap: str | None  # why changes may be missing before that position


def stored_state(kafka: Cluster, name: str) -> ControlState:
    if control_topic(name) not in list_topics(kafka):
        return ControlState()
    with closing(ControlReader(kafka, name)) as reader:
        return reader.catch_up()


def identify_source(settings: Settings, state: ControlState) -> Pipeline:
    """Raises an error if it is not the one that the pipeline was made with."""
    stored = state.pipeline
    if stored and stored.capture != settings.capture:
        cause = f"The pipeline {stored.name} was made with --capture {stored.capture}"
        raise Problem(Code.OTHER_DATABASE, cause, "give that, or `walbrook drop` it first.").error()
    query = "select system_identifier::text, 0, 0, current_database() from pg_control_system()"
    with closing(connect(settings.dsn, settings.stall_timeout, replication=not settings.by_triggers)) as connection:
        system, _, _, database = one_row(connection, query if settings.by_triggers else "IDENTIFY_SYSTEM")
    if stored is None:
        names = settings.slot_name, settings.publication_name
        return Pipeline(uuid.uuid4().hex, settings.name, system, database, *names, capture=settings.capture)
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


def store_without_cut(
    writer: ControlWriter, state: ControlState, selection: Selection, pipeline: Pipeline | None
) -> None:
    """Leaves the control topic with no tables and no position."""
    layouts = {f"layout/{header}": layout for header, layout in state.layouts.items()}
    writer.commit({"selection": selection, **layouts} | ({"pipeline": pipeline} if pipeline else {}), None)


def prepare(settings: Settings, kafka: Cluster, topics: Topics, origin: Origin) -> Start:
    if one_row(origin.connection, "select pg_is_in_recovery()")[0]:
        remedy = "promote it, or point --source at the primary."
        raise Problem(Code.SOURCE_UNREACHABLE, "The source is a standby", remedy).error()
    # Both checks come before the fence, so that a mistaken start cannot hurt a producer that is running.
    new = identify_source(settings, stored_state(kafka, settings.name))
    with origin.claim() as has_run, ExitStack() as undo:
        settings.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        own_topics = control_topic(settings.name), copy_topic(settings.name)
        undo.callback(_remove_topics, topics, set(own_topics) - list_topics(kafka))
        topics.ensure(own_topics[:1], 1, COMPACTED_CONFIG)
        topics.ensure(own_topics[1:], 1, COPY_CONFIG)
        writer = ControlWriter(kafka, settings.name)
        state = stored_state(kafka, settings.name)
        writer.assume(state.checksums)
        if _is_restored(settings, origin, state) or not state.is_whole:
            state = _without_tables(state)
        pipeline = replace(state.pipeline or new, server=origin.server())
        if state.pipeline is None:  # so that the slot is known to be ours, whatever fails from here on
            selection = _first_selection(settings, state, pipeline, has_run=has_run)
            state.private["selection"] = dump_record(selection)
            store_without_cut(writer, state, selection, pipeline)
        confirmed, gap = origin.make(pipeline, state.cut, undo)
        undo.pop_all()

    last = state.cut or Cut(0, 0)
    resume = max(last.lsn, confirmed)
    epoch = Epoch(max(last.number + 1, time.time_ns() // 10**6), resume, last.number)
    pipeline = replace(pipeline, epochs=(*pipeline.epochs[-_REMEMBERED_EPOCHS:], epoch))
    cut = Cut(epoch.number - 1, resume, (None if gap else last.last_commit) or (resume, 0, 0))
    return Start(pipeline, state, cut, confirmed, writer, gap)


def _first_selection(settings: Settings, state: ControlState, pipeline: Pipeline, *, has_run: bool) -> Selection:
    if "selection" in state.private:
        earlier = Selection.stored_in(state)
    else:
        earlier = read_spare(settings) if has_run else read_spare(settings).after_drop()
    is_elsewhere = not has_run and earlier.owner != pipeline.owner
    return replace(earlier.without_oids() if is_elsewhere else earlier, owner=pipeline.owner)


def _is_restored(settings: Settings, origin: Origin, state: ControlState) -> bool:
    """Raises an error unless the user has accepted that."""
    if state.pipeline is None or state.cut is None:
        return False
    sign, position = origin.sign_of_restore(state), format_lsn(state.cut.lsn)
    if sign and settings.accept_restored != position:
        raise Problem(
            Code.RESTORED_DATABASE,
            f"The source seems to be restored, since {sign}. The lake may be newer, and is left as it is",
            f"correct --source, or replace every lake table by starting once with --accept-restored {position}",
        ).error()
    return bool(sign)


def _without_tables(state: ControlState) -> ControlState:
    """Only the choice of tables stays, so that each starts as in a new pipeline."""
    pipeline = state.pipeline and replace(state.pipeline, id=uuid.uuid4().hex, epochs=())
    kept = {key: value for key, value in state.private.items() if key == "selection"}
    return ControlState(pipeline, layouts=state.layouts, private=kept)


def _remove_topics(topics: Topics, names: Collection[str]) -> None:
    with suppress(KafkaException, WalbrookError):
        topics.delete(names)
