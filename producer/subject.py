"""What it takes to compare one version of a lake table with its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from producer.conditions import Condition
from producer.encoding.encoder import Dialect
from producer.source import PgType, SourceTable
from schemas.columns import Shape
from schemas.policy import Policy


@dataclass(frozen=True)
class Subject:
    source: SourceTable
    types: Mapping[int, PgType]
    shape: Shape
    dialect: Dialect
    path: str = ""
    version: int = 0
    policy: Policy = field(default_factory=Policy)
    condition: Condition | None = None
