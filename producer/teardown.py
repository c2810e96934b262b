"""Removes what a pipeline made in PostgreSQL and Kafka."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce

from producer.catalog import Catalog
from producer.postgres import barrier, connect
from producer.selection import Selection
from producer.setup import identify_source, store_without_cut, stored_state
from producer.sink import ControlWriter
from producer.slots import find_slot, idle_slot
from producer.topics import Topics
from producer.triggers.objects import drop_all, has_schema
from producer.triggers.origin import claim_queue
from producer.vetting import statement
from schemas.control_state import ControlState
from schemas.errors import UsageError
from schemas.kafka import Cluster, list_topics
from schemas.lsn import Lsn, format_lsn
from schemas.names import connectors_topic, control_topic, copy_topic, leader_topic
from schemas.settings import Settings


@dataclass(frozen=True)
class Removal:
    description: str
    carry_out: Callable[[], None]


def own_topics(name: str, state: ControlState) -> set[str]:
    """By record, never by prefix: another program's topics may start with the same name."""
    fixed = (topic(name) for topic in (control_topic, copy_topic, connectors_topic, leader_topic))
    return {*fixed, *(table.topic for table in state.tables.values()), *Selection.stored_in(state).left_topics}


def plan_removals(settings: Settings, kafka: Cluster | None, *, if_claimed: bool = False) -> list[Removal]:
    """Without `kafka`, only what is in PostgreSQL. With `if_claimed`, only what the control topic calls ours."""
    state = stored_state(kafka, settings.name) if kafka else ControlState()
    if if_claimed or state.pipeline:
        removals = _claimed_removals(settings, state, unpublishes=True)
    else:
        removals = _slot_removals(settings) + _publishing_removals(settings, state) + _queue_removals(settings)
    if kafka and (own := sorted(own_topics(settings.name, state) & list_topics(kafka))):
        removals.append(Removal(f"the Kafka topics {', '.join(own)}", lambda: Topics(kafka).delete(own)))
    return removals


def _has_claims(state: ControlState) -> bool:
    return bool(state.pipeline or Selection.stored_in(state).published)


def reset(name: str, log_in: Callable[[], Settings], kafka: Cluster, *, for_good: bool) -> None:
    """Frees the slot and forgets the position, so that a later start copies every table. The topics stay.

    `for_good` also undoes the publishing. One that never ran needs no login.
    """
    state = stored_state(kafka, name)
    if not _has_claims(state):
        return
    settings = log_in()
    for removal in _claimed_removals(settings, state, unpublishes=for_good):
        removal.carry_out()
    selection = reduce(Selection.after_leaving, state.tables.values(), Selection.stored_in(state))
    selection = replace(selection, left_paths=(), owed_copies=selection.owed_copies.union(state.tables))
    heirs = {key: table.heir_of for key, table in state.tables.items() if table.heir_of}
    selection = replace(selection, heirs=selection.heirs | heirs)
    if for_good:
        selection = selection.after_drop()
    writer = ControlWriter(kafka, settings.name)
    writer.assume(state.checksums)
    store_without_cut(writer, state, selection, None)


def _claimed_removals(settings: Settings, state: ControlState, *, unpublishes: bool) -> list[Removal]:
    settings = _as_stored(settings, state)
    if settings.by_triggers:
        return _queue_removals(settings) if state.pipeline else []
    removals = _slot_removals(settings) if state.pipeline else []
    return removals + (_publishing_removals(settings, state) if unpublishes and _has_claims(state) else [])


def skip_to(settings: Settings, kafka: Cluster, lsn: Lsn) -> None:
    """Moves the slot forward. The next start finds it past the last cut, and so copies every table."""
    state = stored_state(kafka, settings.name)
    if state.cut is None:
        raise UsageError("The pipeline has no position yet: let it run first.")
    if settings.by_triggers:
        raise UsageError("A queue has no positions to skip to: reset the pipeline to copy everything again.")
    if lsn < state.cut.lsn:
        raise UsageError(f"The pipeline is at {state.cut.lsn}, and cannot go back: reset it to copy everything again.")
    settings = _as_stored(settings, state)
    with closing(connect(settings.dsn)) as connection:
        if lsn > barrier(connection):
            raise UsageError(f"The source has not reached {lsn}: give an earlier position.")
        if lsn > state.cut.lsn and idle_slot(connection, settings.slot_name):
            connection.execute("select pg_replication_slot_advance(%s, %s)", [settings.slot_name, format_lsn(lsn)])


def _as_stored(settings: Settings, state: ControlState) -> Settings:
    """Raises an error if the source is not the pipeline's."""
    if state.pipeline:
        settings = settings.model_copy(
            update={name: getattr(state.pipeline, name) for name in ("slot", "publication", "capture")}
        )
        identify_source(settings, state)
    return settings


def _slot_removals(settings: Settings) -> list[Removal]:
    with closing(connect(settings.dsn)) as connection:
        slot = find_slot(connection, settings.slot_name)
        if slot and (slot.plugin, slot.database) == ("pgoutput", connection.info.dbname):
            return [Removal(f"the replication slot {settings.slot_name}", partial(_drop_slot, settings))]
    return []


def _queue_removals(settings: Settings) -> list[Removal]:
    with closing(connect(settings.dsn)) as connection:
        is_there = has_schema(connection, settings.queue_schema)
    described = f"the schema {settings.queue_schema}, with its queue and the triggers that fill it"
    return [Removal(described, partial(_drop_queue, settings))] if is_there else []


def _drop_queue(settings: Settings) -> None:
    with closing(connect(settings.dsn)) as connection:
        claim_queue(connection, settings.queue_schema)
        drop_all(connection, settings.queue_schema)


def _publishing_removals(settings: Settings, state: ControlState) -> list[Removal]:
    removals = []
    with closing(connect(settings.dsn)) as connection:
        listing = Catalog(connection, settings.publication_name).listing()
    publication = listing.publication
    if publication and publication.is_ours:
        drop = statement("DROP PUBLICATION IF EXISTS {}", publication.name)
        removals.append(Removal(f"the publication {publication.name}", partial(_execute, settings, drop)))
    elif publication:
        added = Selection.stored_in(state).published.intersection(publication.rows)
        for name in (name for name in (*listing.roots.values(), *listing.partitions) if name.oid in added):
            drop = statement("ALTER PUBLICATION {} DROP TABLE ONLY {}", publication.name, name.identifier)
            removals.append(
                Removal(f"{name} from the publication {publication.name}", partial(_execute, settings, drop))
            )
    return removals


def _drop_slot(settings: Settings) -> None:
    with closing(connect(settings.dsn)) as connection:
        if idle_slot(connection, settings.slot_name):
            connection.execute("select pg_drop_replication_slot(%s)", [settings.slot_name])


def _execute(settings: Settings, sql: str) -> None:
    with closing(connect(settings.dsn)) as connection:
        connection.execute(sql.encode())
