"""The limit on the size of one row."""

import numpy as np

from producer.encoding.encoder import Encoded
from schemas.columns import Shape
from schemas.events import MAX_ROW_BYTES, key_schema, read_avro, row_schema
from schemas.names import avro_field_names

# An event is a row, a few numbers and perhaps an old key.
_ALLOWANCE = 1 << 20


class RowTooLargeError(Exception):
    """Its text names the row."""


def check_row_sizes(encoded: Encoded, shape: Shape, *, key_header: int | None = None) -> None:
    """Events come with the size of their keys' header, and copied rows without."""
    events = key_header is not None
    sizes = np.diff(encoded.ends)
    largest = int(sizes.argmax())
    # The update of a table with no key carries the row twice.
    if sizes[largest] <= MAX_ROW_BYTES * (2 if events and not shape.key else 1) + _ALLOWANCE:
        return
    if events:
        columns = shape.key_columns
        row = read_avro(key_schema(shape), encoded.record(largest - 1)[key_header:])["key"]
    else:
        columns = shape.columns
        row = read_avro(row_schema(columns), encoded.record(largest))
    fields = zip(columns, avro_field_names([column.name for column in columns]), strict=True)
    key = ", ".join(f"{column.name} = {str(row[field])[:100]}" for column, field in fields if column.id in shape.key)
    raise RowTooLargeError(
        f"{f'The row with {key}' if key else 'A row'} takes {sizes[largest] >> 20} MiB, "
        f"over the limit of {MAX_ROW_BYTES >> 20} MiB"
    )
