"""The shape that a source table has in the lake."""

from collections.abc import Collection, Mapping, Sequence

from producer.encoding.encoder import encode_value
from producer.source import Heap, PgType
from producer.typemap import map_type
from schemas.columns import Column, ColumnType, Fill, Kind, Shape

_NARROWER_THAN_POSTGRES = (Kind.DECIMAL, Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMP_NTZ)


class ShapeBuilder:
    def __init__(self, root: Heap, types: Mapping[int, PgType], overrides: Mapping[str, str]) -> None:
        self._root = root
        self._overrides = overrides
        self._mapped = {column.number: map_type(column, types) for column in root.columns}
        self.delimiters = {number: mapped.delimiter for number, mapped in self._mapped.items()}

    def can_widen(self, column: Column) -> bool:
        """Whether the column turns into a string, rather than clamp a number. An override is the user's choice."""
        return column.type.kind is Kind.DECIMAL and column.name not in self._overrides

    def build(self, key: Collection[str], widened: Collection[int], fills: Mapping[int, Fill | None]) -> Shape:
        columns = []
        for attribute in self._root.columns:
            kind = self._mapped[attribute.number].type
            if attribute.name in self._overrides:
                kind = ColumnType.parse(self._overrides[attribute.name])
            elif attribute.number in widened and kind.kind is Kind.DECIMAL:
                kind = ColumnType(Kind.STRING, array=kind.array)
            can_rescue = kind.array or kind.kind in _NARROWER_THAN_POSTGRES or attribute.name in self._overrides
            columns.append(Column(attribute.number, attribute.name, kind, fills.get(attribute.number), can_rescue))
        return Shape(tuple(columns), tuple(c.id for c in columns if c.name in key), self._root.kind == "p")

    def fill(self, column: Column, heaps: Sequence[Heap]) -> Fill | str | None:
        """What older rows hold in a new column, or the reason why only a copy can tell."""
        values = {each.missing for heap in heaps for each in heap.columns if each.name == column.name}
        if len(values) > 1:
            return f"its partitions have different defaults for the new column {column.name}"
        if not values or (text := values.pop()) is None:
            return None
        encoded = encode_value(column, text, self.delimiters[column.id])
        if encoded.too_large and self.can_widen(column):
            return f"the default of the new column {column.name} is too large for {column.type}"
        return Fill(column.type, encoded.data.hex())
