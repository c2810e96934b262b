"""What it takes to compare one version of a lake table with its source."""

from collections.abc import Mapping
from dataclasses import dataclass

from producer.encoding.encoder import Dialect
from producer.source import PgType, SourceTable
from schemas.columns import Shape


@dataclass(frozen=True)
class Subject:
    source: SourceTable
    types: Mapping[int, PgType]
    shape: Shape
    dialect: Dialect
    path: str
    version: int
