"""What is compared, and how its source is reached."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from psycopg import sql

from producer.encoding.encoder import Dialect
from producer.postgres import Connection
from producer.source import Name, PgType, SourceTable
from schemas.columns import Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Subject:
    source: SourceTable
    types: Mapping[int, PgType]
    shape: Shape
    dialect: Dialect
    path: str
    version: int


class Scanner(Protocol):
    def scan(self, heap: Name, work: Callable[[Connection, sql.Composable], T]) -> Iterator[T]:
        """Calls `work` with the ctid condition of each page range, in any order, and perhaps on several threads.

        Every scan must see the same snapshot. A call may be cancelled and repeated, so `work` has no side effects.
        """
