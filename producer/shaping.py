"""The shape that a source table has in the lake."""

from collections.abc import Collection, Mapping, Sequence

from producer.encoding.encoder import Dialect, encode_value
from producer.encoding.hashing import key_fingerprint
from producer.source import Heap, PgType, SourceTable
from producer.typemap import map_type
from schemas.columns import INTEGERS, STRING, Column, ColumnType, Fill, Kind, Shape

_NARROWER_THAN_POSTGRES = (Kind.DECIMAL, Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMP_NTZ)


def _keeps_values_apart(source: ColumnType, target: ColumnType) -> bool:
    """Whether two keys that differ in the source differ in the lake, by value or by rescued text."""
    if source.array or target.array:
        return target == STRING
    from_integer = source.kind in INTEGERS and target.kind is Kind.DECIMAL
    return from_integer or target.kind in (Kind.STRING, source.kind, *INTEGERS)


class ShapeBuilder:
    def __init__(
        self,
        table: SourceTable,
        types: Mapping[int, PgType],
        key: Collection[str],
        overrides: Mapping[str, str],
        hidden: Collection[int] = (),
        hashed: Collection[int] = (),
        hash_key: bytes = b"",
    ) -> None:
        self._root = table.root
        self._key = key
        self._hidden = hidden
        self._hashed = dict.fromkeys(hashed, key_fingerprint(hash_key))
        self._overrides = overrides
        self._mapped = {column.number: map_type(column, types) for column in table.root.columns}
        converted, always_rescued = set(), set()
        for column in (column for column in table.root.columns if column.name in overrides):
            mapped, wanted = self._mapped[column.number].type, ColumnType.parse(overrides[column.name])
            if wanted != mapped:
                converted.add(column.number)
                if column.name in key and not _keeps_values_apart(mapped, wanted):
                    always_rescued.add(column.number)
        delimiters = {number: mapped.delimiter for number, mapped in self._mapped.items()}
        self.dialect = Dialect(delimiters, frozenset(converted), frozenset(always_rescued), table.codec, hash_key)

    def can_widen(self, column: Column) -> bool:
        """Whether the column turns into a string, rather than clamp a number. An override is the user's choice."""
        return column.type.kind is Kind.DECIMAL and column.name not in self._overrides

    def build(self, widened: Collection[int], fills: Mapping[int, Fill | None]) -> Shape:
        columns = []
        for attribute in (each for each in self._root.columns if each.number not in self._hidden):
            kind, overridden = self._mapped[attribute.number].type, attribute.name in self._overrides
            if overridden:
                kind = ColumnType.parse(self._overrides[attribute.name])
            elif attribute.number in widened and kind.kind is Kind.DECIMAL:
                kind = ColumnType(Kind.STRING, array=kind.array)
            can_rescue = kind.array or kind.kind in _NARROWER_THAN_POSTGRES or overridden
            can_rescue |= kind.kind is Kind.STRING and self.dialect.codec is not None
            if hashed := self._hashed.get(attribute.number, ""):
                kind, can_rescue = STRING, False
            fill = fills.get(attribute.number)
            columns.append(Column(attribute.number, attribute.name, kind, fill, can_rescue, overridden, hashed))
        return Shape(tuple(columns), tuple(c.id for c in columns if c.name in self._key), self._root.kind == "p")

    def rebuild(self, widened: Collection[int], earlier: Sequence[Column]) -> Shape:
        """With those of the earlier fills that still stand."""
        types = {column.id: column.type for column in self.build(widened, {}).columns if not column.hashed}
        return self.build(widened, {c.id: c.fill for c in earlier if c.fill and c.fill.type == types.get(c.id)})

    def fill(self, column: Column, heaps: Sequence[Heap]) -> Fill | str | None:
        """What older rows hold in a new column, or the reason why only a copy can tell."""
        values = {each.missing for heap in heaps for each in heap.columns if each.name == column.name}
        if len(values) > 1:
            return f"its partitions have different defaults for the new column {column.name}"
        if not values or (text := values.pop()) is None:
            return None
        encoded = encode_value(column, text, self.dialect)
        if encoded.too_large and self.can_widen(column):
            return f"the default of the new column {column.name} is too large for {column.type}"
        return Fill(column.type, encoded.data.hex())
