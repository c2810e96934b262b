"""Rows as the job holds them, and the SQL that brings rows of any origin and age into that form.

Column `n` of the source is `c<n>`, `rescued` maps source names to exact texts, and `part` is the OID of the heap.
Users' names reach SQL only through `text` and as Delta field names, which hold no backtick.
"""

import json
from collections.abc import Callable, Mapping, Sequence

from schemas.columns import Column, Fill, Kind, Shape
from schemas.events import AvroSchema, row_schema
from schemas.names import RESCUED_COLUMN, avro_field_names

NO_RESCUED = "cast(null as map<string, string>)"
_LONGEST_PLAIN = 256


def text(value: str) -> str:
    """A string literal that neither quotes nor Spark's ${...} substitution can alter."""
    return f"cast(x'{value.encode().hex()}' as string)"


def from_avro(body: str, schema: AvroSchema) -> str:
    """Fails on a bad record. It takes no options, since Spark's threads race to evaluate their map."""
    return f"from_avro({body}, {text(json.dumps(schema))})"


def row_columns(shape: Shape) -> list[str]:
    return [*(f"c{column.id}" for column in shape.columns), "rescued", "part"]


def rescued_map(entries: Mapping[str, str]) -> str:
    """From an expression for each source name. NULL if all are."""
    if not entries:
        return NO_RESCUED
    pairs = ", ".join(f"{text(name)}, {value}" for name, value in entries.items())
    present = f"coalesce({', '.join(entries.values())}) is not null"
    return f"if({present}, map_filter(map({pairs}), (name, value) -> value is not null), null)"


def conform(
    have: Sequence[Column], want: Sequence[Column], field: Callable[[int], str], rescued: str, prefix: str = ""
) -> list[str]:
    """`want`'s values and rescued texts from a row of `have`, whose nth field is `field(n)`."""
    places = {column.id: place for place, column in enumerate(have)}
    values, texts = [], {}
    for column in want:
        value = "null"
        if (place := places.get(column.id)) is not None:
            # A type that does not convert belongs to an event from before the table's copy.
            value = field(place) if column.type.holds(have[place].type) else value
            texts[column.name] = f"{rescued}[{text(have[place].name)}]"
        elif column.fill:
            value, texts[column.name] = _fill(column.fill)
        values.append(f"cast({value} as {column.type}) as {prefix}c{column.id}")
    if [(column.id, column.name) for column in have] != [(column.id, column.name) for column in want]:
        rescued = rescued_map(
            {column.name: texts[column.name] for column in want if column.can_rescue and column.name in texts}
        )
    return [*values, f"{rescued} as {prefix}rescued"]


def conform_avro(have: Sequence[Column], want: Sequence[Column], record: str, prefix: str = "") -> list[str]:
    fields = avro_field_names([column.name for column in have])
    return conform(have, want, lambda place: f"{record}.`{fields[place]}`", f"{record}.{RESCUED_COLUMN}", prefix)


def _fill(fill: Fill) -> tuple[str, str]:
    row = from_avro(f"x'{fill.row}'", row_schema([Column(0, "value", fill.type)]))
    return f"{row}.value", f"try_element_at(map_values({row}.{RESCUED_COLUMN}), 1)"


def identity(shape: Shape) -> list[str]:
    """Expressions that are equal just where two rows have the same key in the source."""
    parts = ["part"] if shape.partitioned else []
    for column in shape.identity:
        value, kind = f"c{column.id}", column.type.kind
        if kind in (Kind.FLOAT, Kind.DOUBLE):
            value = f"cast({value} as string)"  # Spark takes -0.0 for 0.0
        elif kind in (Kind.STRING, Kind.BINARY) and not column.type.array and not shape.key:
            # Sorts and joins copy their keys often. Padding keeps a digest apart from every short value.
            digest = f"cast(rpad(sha2({value}, 256), {_LONGEST_PLAIN + 1}) as {kind})"
            value = f"if(octet_length({value}) > {_LONGEST_PLAIN}, {digest}, {value})"
        parts.append(value)
        if column.can_rescue:  # two values that were clamped alike differ only in their text
            parts.append(f"rescued[{text(column.name)}]")
    return parts or ["part * 0"]
