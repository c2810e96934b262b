"""The limit on the size of one row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from producer.encoding.encoder import Encoded
from schemas.columns import Column, Shape
from schemas.events import MAX_ROW_BYTES, key_schema, read_avro, row_schema
from schemas.names import avro_field_names

# An event is a row, a few numbers and perhaps an old key.
_ALLOWANCE = 1 << 20


class RowTooLargeError(Exception):
    """Its text names the row."""


def check_row_sizes(rows: Encoded, shape: Shape) -> None:
    _check(rows, shape, 1, shape.columns, lambda place: read_avro(row_schema(shape.columns), rows.record(place)))


def check_event_sizes(events: Encoded, shape: Shape, key_header: int) -> None:
    def key_before(place: int) -> Any:
        return read_avro(key_schema(shape), events.record(place - 1)[key_header:])["key"]

    # The update of a table with no key carries the row twice.
    _check(events, shape, 1 if shape.key else 2, shape.key_columns, key_before)


def _check(encoded: Encoded, shape: Shape, rows: int, columns: tuple[Column, ...], read: Callable[[int], Any]) -> None:
    """`read` gives these columns of the record at a place."""
    sizes = np.diff(encoded.ends)
    largest = int(sizes.argmax())
    if sizes[largest] <= MAX_ROW_BYTES * rows + _ALLOWANCE:
        return
    row = read(largest)
    fields = zip(columns, avro_field_names([column.name for column in columns]), strict=True)
    key = ", ".join(f"{column.name} = {str(row[field])[:100]}" for column, field in fields if column.id in shape.key)
    raise RowTooLargeError(
        f"{f'The row with {key}' if key else 'A row'} takes {sizes[largest] >> 20} MiB, "
        f"over the limit of {MAX_ROW_BYTES >> 20} MiB"
    )
