"""The cheap pass: each side sums the digests of its rows by range, and no row leaves the server.

Equal sums prove a range equal. Unequal ones only make it suspect, as does any value that SQL cannot mirror.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import sql

from producer.conditions import condition_sql
from producer.postgres import Connection
from producer.source import Name
from producer.subject import Subject
from schemas.arrow_rows import Rows
from schemas.decoding import Mask
from schemas.kernel import Ints
from schemas.names import RESCUED_COLUMN
from walbrook.comparison.canonical import digests, plain_columns
from walbrook.comparison.canonical_sql import row_digest
from walbrook.comparison.lake import Lake
from walbrook.comparison.ranges import RANGES, Ranges
from walbrook.comparison.scanner import Scanner

_SUMS = "select {}, count(*), (sum({}) % 18446744073709551616)::text from only {} t where {} and {} group by 1"


def screen(subject: Subject, scanner: Scanner, lake: Lake, ranges: Ranges) -> tuple[Ints, Ints, Mask]:
    """By range: the source's rows, the lake's rows, and whether it is suspect."""
    source_rows, lake_rows, balance = np.zeros((3, RANGES), np.int64)
    suspect = np.zeros(RANGES, np.bool_)
    for rows in lake.rows():
        numbers = ranges.in_arrow(rows)
        np.add.at(lake_rows, numbers, 1)
        np.subtract.at(balance, numbers, digests(plain_columns(rows), len(rows)))
        suspect[numbers[_proves_nothing(rows, subject.dialect.codec)]] = True

    digest = row_digest(subject)

    def sums(heap: Name, connection: Connection, pages: sql.Composable) -> Ints:
        found = connection.execute(
            sql.SQL(_SUMS).format(ranges.in_sql, digest, heap.identifier, pages, condition_sql(subject.condition))
        ).fetchall()
        wrapped = [(number, count, int(total) % 2**64) for number, count, total in found]
        return np.array(wrapped, np.uint64).view(np.int64).reshape(-1, 3).T

    for heap in subject.source.heaps.values():
        for numbers, counts, totals in scanner.scan(heap.name, partial(sums, heap.name)):
            source_rows[numbers] += counts
            balance[numbers] += totals
    return source_rows, lake_rows, suspect | (balance != 0) | (source_rows != lake_rows)


def _proves_nothing(rows: Rows, codec: str | None) -> Mask:
    """The rows that may differ from a source row with the same digest."""
    doubtful: Mask = rows[RESCUED_COLUMN].is_valid().to_numpy(zero_copy_only=False)
    if codec not in (None, "utf-8"):
        # The source hashes its text as it is stored, and beyond ASCII the same bytes mean other characters.
        for column in rows.columns:
            is_list = pa.types.is_list(column.type)
            values = column.flatten() if is_list else column
            if pa.types.is_large_string(values.type):
                foreign = pc.indices_nonzero(pc.invert(pc.string_is_ascii(values))).to_numpy()
                doubtful[pc.list_parent_indices(column).to_numpy()[foreign] if is_list else foreign] = True
    return doubtful
