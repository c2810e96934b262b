"""What a connector's config must pass, against the source, Kafka and the other pipelines, before it is stored."""

from collections.abc import Iterator, Sequence

from psycopg.conninfo import conninfo_to_dict

from producer.checks import Severity, check_source
from producer.setup import require_same_source, stored_state
from producer.teardown import own_topics
from producer.topics import Topics
from schemas.errors import WalbrookError
from schemas.kafka import Cluster
from schemas.settings import Settings
from walbrook.worker.connector_config import Config, ConfigError, settings_with_login


def admit(config: Config, worker: Settings, kafka: Cluster, others: Sequence[Settings]) -> None:
    settings = settings_with_login(config, worker)
    if settings.name == worker.name:
        raise ConfigError({"name": "It is the worker's own: choose another."})
    if errors := dict(each for other in others for each in _clashes(settings, other)):
        raise ConfigError(errors)
    stored = stored_state(kafka, settings.name)
    prefix = f"{settings.topic_prefix or settings.name}."
    ours = own_topics(settings.name, stored)
    if taken := [
        each for each in Topics(kafka).with_messages(prefix) if each not in ours and "." in each[len(prefix) :]
    ]:
        cause = f"The topic {taken[0]} holds another program's messages, whose readers would not know Walbrook's"
        raise ConfigError({"topic.prefix": f"{cause}: choose another prefix."})
    try:
        findings = [each.message for each in check_source(settings) if each.severity is Severity.ERROR]
        if not findings:
            require_same_source(settings, stored)
    except WalbrookError as error:
        findings = [str(error).replace("--source", "the database.* keys")]
    if findings:
        raise ConfigError({"database.hostname": " ".join(findings)})


def _clashes(ours: Settings, theirs: Settings) -> Iterator[tuple[str, str]]:
    def place(settings: Settings) -> tuple[object, object, object]:
        parts = conninfo_to_dict(settings.dsn)
        return parts.get("host"), parts.get("port") or "5432", parts.get("dbname")

    taken = f"The pipeline {theirs.name} has it: choose another."
    if place(ours)[:2] == place(theirs)[:2] and ours.slot_name == theirs.slot_name:
        yield "slot.name", taken
    if place(ours) == place(theirs) and ours.publication_name == theirs.publication_name:
        yield "publication.name", taken
    if (ours.topic_prefix or ours.name) == (theirs.topic_prefix or theirs.name):
        yield "topic.prefix", taken
