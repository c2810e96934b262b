"""Everything that `drop` removes: what the producer made, and the local Kafka node's data."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from infra.kafka_node import KafkaNode, node_folder
from producer.postgres import public_dsn
from producer.setup import stored_state
from producer.spare_settings import spare_path
from producer.teardown import Removal, plan_removals
from schemas.connectors import stored_connectors
from schemas.errors import UsageError
from schemas.kafka import Cluster, list_topics
from schemas.settings import Settings
from walbrook.sql_control.schema import forget_pipeline, is_listed


class DropPlan(BaseModel):
    name: str
    source: str
    state: Path
    choices: Path  # the file that a later pipeline takes them from
    removals: list[str]

    @classmethod
    def of(cls, settings: Settings, removals: list[Removal]) -> DropPlan:
        described = [removal.description for removal in removals]
        source, state = public_dsn(settings.dsn), settings.state_folder
        return cls(name=settings.name, source=source, state=state, choices=spare_path(settings), removals=described)


def all_removals(settings: Settings, kafka: Cluster | None, node: KafkaNode | None = None) -> list[Removal]:
    if kafka and (others := stored_connectors(kafka, settings.name).keys() - {settings.name}):
        raise UsageError(
            f"The worker {settings.name} also has the pipelines {', '.join(sorted(others))}, whose slots nothing would "
            "free: while it runs, drop each with --pipeline first."
        )
    guests = _guests_of_node(kafka, settings.name) if kafka and node else {}
    if worker := guests.get(settings.name):
        raise UsageError(f"{settings.name} is a connector of the worker {worker}: start that, and give --pipeline.")
    removals = plan_removals(settings, kafka)
    if is_listed(settings):
        removals.append(Removal("its rows in the views of the schema walbrook", lambda: forget_pipeline(settings)))
    if node and not guests:
        folder = node_folder(settings.state_folder)

        def remove_node() -> None:
            node.close()
            shutil.rmtree(folder)

        removals.append(Removal(f"the local Kafka node's data in {folder}", remove_node))
    return removals


def _guests_of_node(kafka: Cluster, name: str) -> dict[str, str | None]:
    """What else needs the node's data: pipelines, each with its worker if it is a connector."""
    guests: dict[str, str | None] = {}
    others = {topic.partition(".")[0] for topic in list_topics(kafka)} - {name}
    for other in others:
        guests |= {each: other for each in stored_connectors(kafka, other) if each != other}
    return {other: None for other in others if stored_state(kafka, other).pipeline} | guests
