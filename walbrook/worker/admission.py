"""What a connector's config must pass, against the source, Kafka and the other pipelines, before it is stored."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from psycopg.conninfo import conninfo_to_dict

from producer.checks import Severity, check_source
from producer.postgres import connect
from producer.setup import identify_source, stored_state
from producer.slots import find_slot
from producer.teardown import own_topics
from producer.topics import Topics
from schemas import control
from schemas.errors import WalbrookError
from schemas.kafka import Cluster
from schemas.settings import Settings
from walbrook.worker.connector_config import Config, ConfigError, in_keys, settings_with_login
from walbrook.worker.pipeline import Pipeline

_KEYS_OF: dict[str | None, tuple[str, ...]] = {
    "tables": ("table.include.list", "tables", "schema.include.list"),
    "include_columns": ("column.include.list",),
    "exclude_columns": ("column.exclude.list",),
    "slot": ("slot.name", "name"),
}


def admit(config: Config, worker: Settings, kafka: Cluster, pipelines: Iterable[Pipeline]) -> None:
    settings = settings_with_login(config, worker)
    if settings.name == worker.name:
        raise ConfigError({"name": "It is the worker's own: choose another."})
    others = {each.name: each for each in pipelines}
    before = others.pop(settings.name).settings if settings.name in others else None
    accepted = (*before.tables, *before.include_columns, *before.exclude_columns) if before else ()
    accepted += tuple(
        f"table.{name}" for name, each in settings.table.items() if before and before.table.get(name) == each
    )
    stored = stored_state(kafka, settings.name)
    try:
        findings = [each for each in check_source(settings, accepted) if each.severity is Severity.ERROR]
        if findings:
            raise ConfigError({_key_of(each.setting, config): in_keys(each.message) for each in reversed(findings)})
        source = identify_source(settings, stored)
        with closing(connect(settings.dsn)) as connection:
            is_foreign = not (settings.by_triggers or stored.pipeline) and find_slot(connection, settings.slot_name)
    except ConfigError:
        raise
    except WalbrookError as error:
        raise ConfigError({_key_of(None, config): in_keys(str(error))}) from None
    if errors := dict(each for other in others.values() for each in _clashes(settings, source, other)):
        raise ConfigError(errors)
    if is_foreign and config.get("adopt_slot") != "true":
        cause = f"The slot {settings.slot_name} exists, and its reader would lose its changes"
        raise ConfigError({"slot.name": f"{cause}: choose another, or set adopt_slot to true."})
    prefix, ours = f"{settings.table_topic_prefix}.", own_topics(settings.name, stored)
    for topic in Topics(kafka).with_messages(prefix):
        if topic not in ours and "." in topic.removeprefix(prefix):
            cause = f"The topic {topic} holds another program's messages, whose readers would not know Walbrook's"
            raise ConfigError({"topic.prefix": f"{cause}: choose another prefix."})


def _key_of(setting: str | None, config: Config) -> str:
    keys = _KEYS_OF.get(setting) or [key for key in config if key.startswith(f"{setting}.")]
    return next((key for key in keys if key in config), "database.hostname")


def _clashes(ours: Settings, source: control.Pipeline, other: Pipeline) -> Iterator[tuple[str, str]]:
    """A server has many names, so they count only for a pipeline that has not run yet."""
    theirs, known = other.settings, other.control.pipeline
    here, there = (conninfo_to_dict(each.dsn) for each in (ours, theirs))
    is_same_server = all(here.get(part) == there.get(part) for part in ("host", "port"))
    if known:
        is_same_server = known.system_identifier == source.system_identifier
    is_same_database = is_same_server and source.database == (known.database if known else there.get("dbname"))
    taken = f"The pipeline {theirs.name} has it: choose another."
    if is_same_server and ours.slot_name == theirs.slot_name:
        yield "slot.name", taken
    if is_same_database and ours.publication_name == theirs.publication_name:
        yield "publication.name", taken
    if ours.table_topic_prefix == theirs.table_topic_prefix:
        yield "topic.prefix", taken
