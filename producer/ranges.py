"""Cuts a heap into ranges that take a moment to read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from psycopg import sql

from producer.postgres import Connection
from producer.source import Heap
from schemas.control import Range

LARGEST_RANGE = 8 << 20

_SIZES = """
select pg_relation_size(oid) / current_setting('block_size')::int, pg_table_size(oid),
       reltoastrelid <> 0 and pg_relation_size(reltoastrelid) > 0
from pg_class where oid = %s::oid
"""
_GUESSED_ROWS_PER_PAGE = 50


@dataclass(frozen=True)
class Extent:
    """A heap's size, taken after the snapshot so that it covers every row there."""

    heap: Heap
    pages: int
    size: int  # in bytes, with its large values
    has_large_values: bool

    @classmethod
    def of(cls, connection: Connection, heap: Heap) -> Extent:
        pages, size, has_large_values = connection.execute(_SIZES, [heap.name.oid]).fetchone() or (0, 0, False)
        return cls(heap, pages or 0, size or 0, bool(has_large_values))

    @property
    def _key(self) -> list[sql.Identifier]:
        assert self.heap.key_index is not None
        return [sql.Identifier(self.heap.attributes[number - 1].name) for number in self.heap.key_index.columns]

    def split_pages(self, whole: Range, size: int) -> Sequence[Range]:
        """A first range of about `size` bytes, and the rest if there is any."""
        assert isinstance(whole.low, int) and not isinstance(whole.high, tuple)
        border = whole.low + self._share(self.pages, size)
        return _divided(whole, border) if border < (whole.high or self.pages) else [whole]

    def split_keys(self, connection: Connection, whole: Range, size: int) -> Sequence[Range]:
        rows = self._share(self.heap.estimated_rows or self.pages * _GUESSED_ROWS_PER_PAGE, size)
        query = sql.SQL("select {texts} from (select {key} from only {} where {} order by {key} offset {} limit 1) k")
        texts = sql.SQL(", ").join(sql.SQL("concat({})").format(column) for column in self._key)
        border = connection.execute(
            query.format(
                self.heap.name.identifier, self.condition(whole), rows, key=sql.SQL(", ").join(self._key), texts=texts
            )
        ).fetchone()
        return _divided(whole, border) if border else [whole]

    def condition(self, part: Range) -> sql.Composable:
        tests: list[sql.Composable] = [sql.SQL("true")]
        for operator, bound in ((">=", part.low), ("<", part.high)):
            if isinstance(bound, int):
                tests.append(sql.SQL("ctid {} {}::tid").format(sql.SQL(operator), f"({bound},0)"))
            elif bound:
                key, values = sql.SQL(", ").join(self._key), sql.SQL(", ").join(map(sql.Literal, bound))
                tests.append(sql.SQL("({}) {} ({})").format(key, sql.SQL(operator), values))
        return sql.SQL(" and ").join(tests)

    def _share(self, amount: int, size: int) -> int:
        return max(1, amount * size // max(self.size, 1))


def _divided(whole: Range, border: int | tuple[str, ...]) -> list[Range]:
    return [replace(whole, high=border), replace(whole, low=border)]
