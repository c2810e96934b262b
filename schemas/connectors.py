"""The pipelines that a worker was given through its API. They lie in a topic, which the apply job reads too."""

from contextlib import closing
from dataclasses import dataclass, field
from enum import StrEnum

from schemas.control_state import load_record
from schemas.kafka import Cluster, TopicReader, list_topics
from schemas.names import connectors_topic


class Target(StrEnum):
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"  # capture goes on, and the lake waits
    STOPPED = "STOPPED"


@dataclass(frozen=True)
class Connector:
    name: str
    config: dict[str, str] = field(default_factory=dict)  # none for the pipeline of the worker's own settings
    target: Target = Target.RUNNING

    @property
    def lake_folder(self) -> str | None:
        return self.config.get("lake_folder") or None


def stored_connectors(kafka: Cluster, worker: str) -> dict[str, Connector]:
    records: dict[str, bytes | None] = {}
    if connectors_topic(worker) in list_topics(kafka):
        with closing(TopicReader(kafka, worker, connectors_topic(worker), records.__setitem__)) as reader:
            reader.read_to_end()
    return {name: load_record(Connector, stored) for name, stored in records.items() if stored}
