"""The lake's column types, and the shape of a table."""

import re
from dataclasses import dataclass
from enum import StrEnum

MAX_PRECISION = 38


class Kind(StrEnum):
    """Delta's own names for its types."""

    BOOLEAN = "boolean"
    SHORT = "short"
    INTEGER = "integer"
    LONG = "long"
    FLOAT = "float"
    DOUBLE = "double"
    DECIMAL = "decimal"
    DATE = "date"
    TIMESTAMP_NTZ = "timestamp_ntz"
    TIMESTAMP = "timestamp"
    BINARY = "binary"
    STRING = "string"


INTEGERS = {Kind.SHORT: 5, Kind.INTEGER: 10, Kind.LONG: 19}  # with their digits


@dataclass(frozen=True)
class ColumnType:
    kind: Kind
    precision: int = 0
    scale: int = 0
    array: bool = False

    @classmethod
    def parse(cls, text: str) -> ColumnType:
        name = text.lower().replace(" ", "")
        if array := re.fullmatch(r"array<(.+)>", name):
            name = array[1]
        if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", name):
            precision, scale = int(decimal[1]), int(decimal[2])
            if max(1, scale) <= precision <= MAX_PRECISION:
                return cls(Kind.DECIMAL, precision, scale, bool(array))
        elif name in set(Kind) - {Kind.DECIMAL}:
            return cls(Kind(name), array=bool(array))
        choices = ", ".join("decimal(p,s) within 38 digits" if kind is Kind.DECIMAL else kind for kind in Kind)
        raise ValueError(f"{text!r} is no Delta type; use {choices}, or array<...> of one")

    @property
    def element_name(self) -> str:
        return f"decimal({self.precision},{self.scale})" if self.kind is Kind.DECIMAL else self.kind.value

    def __str__(self) -> str:
        return f"array<{self.element_name}>" if self.array else self.element_name

    def holds(self, other: ColumnType) -> bool:
        """Whether every value of `other` is one of this type too."""
        is_exact = other.kind in INTEGERS and self.kind in (*INTEGERS, Kind.DECIMAL)
        is_alike = is_exact or self.kind is other.kind or (other.kind, self.kind) == (Kind.FLOAT, Kind.DOUBLE)
        return is_alike and self.array == other.array and self.scale >= other.scale and self.digits >= other.digits

    @property
    def digits(self) -> float:
        """Before the decimal point. Not every number of an integer's last digit fits."""
        return INTEGERS[self.kind] - 0.5 if self.kind in INTEGERS else self.precision - self.scale


STRING = ColumnType(Kind.STRING)


@dataclass(frozen=True)
class Fill:
    """What the rows that are older than a column hold in it."""

    type: ColumnType
    row: str  # an Avro row of this one column, in hex


@dataclass(frozen=True)
class Column:
    id: int  # the attnum, which a rename keeps; negative for a column of an event that the table no longer has
    name: str
    type: ColumnType
    fill: Fill | None = None
    can_rescue: bool = True  # a source value may not fit, and so leave its text in `_rescued_data`
    overridden: bool = False  # a setting chose its type
    hashed: str = ""  # tells one key from another
    former_id: int | None = None  # where the lake keeps the values of a column that the source no longer has

    def takes(self, other: Column) -> bool:
        """Whether the values that it had as `other` still stand."""
        return self.type.holds(other.type) and self.hashed == other.hashed


@dataclass(frozen=True)
class Shape:
    columns: tuple[Column, ...]
    key: tuple[int, ...]  # column ids; none makes the table a multiset of whole rows
    partitioned: bool = False
    added: tuple[Column, ...] = ()  # by the lake, under a table's mode and options

    @property
    def all_columns(self) -> tuple[Column, ...]:
        return self.columns + self.added

    @property
    def key_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.id in self.key)

    @property
    def identity(self) -> tuple[Column, ...]:
        """The columns that tell which row an update or delete means."""
        return self.key_columns or self.columns
