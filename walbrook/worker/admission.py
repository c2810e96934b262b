"""What a connector's config must pass, against the source, Kafka and the other pipelines, before it is stored."""

from collections.abc import Iterable, Iterator

from psycopg.conninfo import conninfo_to_dict

from producer.checks import Severity, check_source
from producer.setup import identify_source, stored_state
from producer.teardown import own_topics
from producer.topics import Topics
from schemas import control
from schemas.errors import UsageError, WalbrookError
from schemas.kafka import Cluster
from schemas.settings import Settings
from walbrook.worker.connector_config import Config, ConfigError, settings_with_login
from walbrook.worker.pipeline import Pipeline


def admit(config: Config, worker: Settings, kafka: Cluster, pipelines: Iterable[Pipeline]) -> None:
    settings = settings_with_login(config, worker)
    if settings.name == worker.name:
        raise ConfigError({"name": "It is the worker's own: choose another."})
    others = {each.name: each for each in pipelines}
    before = others.pop(settings.name).settings if settings.name in others else None
    accepted = (*before.tables, *before.include_columns, *before.exclude_columns) if before else ()
    stored = stored_state(kafka, settings.name)
    try:
        if findings := [each.message for each in check_source(settings, accepted) if each.severity is Severity.ERROR]:
            raise UsageError(" ".join(findings))
        source = identify_source(settings, stored)
    except WalbrookError as error:
        raise ConfigError({"database.hostname": str(error).replace("--source", "the database.* keys")}) from None
    if errors := dict(each for other in others.values() for each in _clashes(settings, source, other)):
        raise ConfigError(errors)
    prefix, ours = f"{settings.table_topic_prefix}.", own_topics(settings.name, stored)
    for topic in Topics(kafka).with_messages(prefix):
        if topic not in ours and "." in topic.removeprefix(prefix):
            cause = f"The topic {topic} holds another program's messages, whose readers would not know Walbrook's"
            raise ConfigError({"topic.prefix": f"{cause}: choose another prefix."})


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
