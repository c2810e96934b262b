"""Removes what a pipeline made in PostgreSQL and Kafka."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from producer.catalog import Catalog
from producer.postgres import connect
from producer.selection import Selection
from producer.setup import identify, stored_state
from producer.slots import find_slot, idle_slot
from producer.topics import Topics
from producer.vetting import statement
from schemas.control_state import ControlState
from schemas.kafka import list_topics
from schemas.names import control_topic, copy_topic
from schemas.settings import Settings


@dataclass(frozen=True)
class Removal:
    description: str
    carry_out: Callable[[], None]


def plan_removals(settings: Settings, kafka: str | None) -> list[Removal]:
    """Without `kafka`, only what is in PostgreSQL."""
    state = stored_state(kafka, settings.name) if kafka else ControlState()
    if state.pipeline:
        settings = settings.model_copy(update={"slot": state.pipeline.slot, "publication": state.pipeline.publication})
        with closing(connect(settings.dsn, replication=True)) as replication:
            identify(settings, replication, state.pipeline)
    removals = _in_source(settings, state)
    # By record, never by prefix: another program's topics may start with the same name.
    made = {control_topic(settings.name), copy_topic(settings.name), *(table.topic for table in state.tables.values())}
    made.update(Selection.stored_in(state).left_topics)
    if kafka and (own := sorted(made & list_topics(kafka))):
        removals.append(Removal(f"the Kafka topics {', '.join(own)}", lambda: Topics(kafka).delete(own)))
    return removals


def _in_source(settings: Settings, state: ControlState) -> list[Removal]:
    removals = []
    with closing(connect(settings.dsn)) as connection:
        slot = find_slot(connection, settings.slot_name)
        if slot and (slot.plugin, slot.database) == ("pgoutput", connection.info.dbname):
            removals.append(Removal(f"the replication slot {settings.slot_name}", partial(_drop_slot, settings)))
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
