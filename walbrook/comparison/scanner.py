"""How a comparison reaches the source."""

from collections.abc import Callable, Iterator
from typing import Protocol

from psycopg import sql

from producer.postgres import Connection
from producer.source import Name


class Scanner(Protocol):
    def scan[T](self, heap: Name, work: Callable[[Connection, sql.Composable], T]) -> Iterator[T]:
        """Calls `work` with the ctid condition of each page range, in any order, and perhaps on several threads.

        Every scan must see the same snapshot. A call may be cancelled and repeated, so `work` has no side effects.
        """
