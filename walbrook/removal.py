"""Everything that `drop` removes: what the producer made, and the local Kafka node's data."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from infra.kafka_node import KafkaNode, node_folder
from producer.postgres import public_dsn
from producer.teardown import Removal, plan_removals
from schemas.connectors import stored_connectors
from schemas.errors import UsageError
from schemas.kafka import Cluster
from schemas.settings import Settings


class DropPlan(BaseModel):
    name: str
    source: str
    state: Path
    removals: list[str]

    @classmethod
    def of(cls, settings: Settings, removals: list[Removal]) -> DropPlan:
        described = [removal.description for removal in removals]
        return cls(name=settings.name, source=public_dsn(settings.dsn), state=settings.state_folder, removals=described)


def all_removals(settings: Settings, kafka: Cluster | None, node: KafkaNode | None = None) -> list[Removal]:
    if kafka and (others := stored_connectors(kafka, settings.name).keys() - {settings.name}):
        raise UsageError(
            f"The worker {settings.name} also has the pipelines {', '.join(sorted(others))}, whose slots nothing would "
            "free: while it runs, drop each with --pipeline first."
        )
    removals = plan_removals(settings, kafka)
    if node:
        folder = node_folder(settings.state_folder)

        def remove_node() -> None:
            node.close()
            shutil.rmtree(folder)

        removals.append(Removal(f"the local Kafka node's data in {folder}", remove_node))
    return removals
