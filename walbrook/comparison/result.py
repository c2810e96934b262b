"""What a comparison found. The command line imports this, so it stays light."""

from typing import Literal

from pydantic import BaseModel, JsonValue


class ColumnDifference(BaseModel):
    column: str
    source: JsonValue
    lake: JsonValue


class Difference(BaseModel):
    kind: Literal["missing", "extra", "changed"]  # in the lake
    key: dict[str, JsonValue]  # the whole row, in a table with no key
    partition: int | None = None  # the OID of the leaf
    count: int = 1  # of equal rows
    columns: list[ColumnDifference] = []  # of a changed row


class Comparison(BaseModel):
    source_rows: int = 0
    lake_rows: int = 0
    missing: int = 0
    extra: int = 0
    changed: int = 0
    is_complete: bool = True  # otherwise the three counts above are lower bounds
    differences: list[Difference] = []
    problem: str | None = None  # of the table as a whole

    @property
    def is_equal(self) -> bool:
        return self.is_complete and not (self.problem or self.missing or self.extra or self.changed)
