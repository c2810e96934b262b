"""What `verify` and `versions` return, and print with `--json`."""

from enum import StrEnum

from pydantic import BaseModel, Field, computed_field

from schemas.names import feed_label
from walbrook.comparison.result import Comparison


class Verdict(StrEnum):
    EQUAL = "equal"
    DIFFERENT = "different"
    REPAIRED = "repaired"  # it was different, and its new copy is equal
    SKIPPED = "skipped"  # `copy = false` left rows out on purpose
    UNVERIFIED = "unverified"


class TableVersion(BaseModel):
    model_config = {"serialize_by_alias": True, "validate_by_name": True}

    schema_name: str = Field(alias="schema")
    table: str
    branch: str = ""  # its name under `also`
    path: str
    version: int | None

    def __str__(self) -> str:
        return feed_label(self.schema_name, self.table, self.branch)


class Versions(BaseModel):
    lsn: str
    tables: list[TableVersion]

    def __getitem__(self, name: str) -> TableVersion:
        return {str(table): table for table in self.tables}[name]

    def __contains__(self, name: str) -> bool:
        return name in map(str, self.tables)


class TableReport(TableVersion):
    verdict: Verdict
    lsn: str | None = None
    reason: str | None = None  # why it was not compared
    comparison: Comparison | None = None


class Report(BaseModel):
    tables: list[TableReport]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not any(table.verdict in (Verdict.DIFFERENT, Verdict.UNVERIFIED) for table in self.tables)


class Update(BaseModel):
    """A line of the API's answer. One comes about every second, so that each side notices when the other is gone."""

    doing: str | None = None
    table: TableReport | None = None
    versions: Versions | None = None
    error: str | None = None
    is_outage: bool = False
    is_last: bool = False
