"""New columns that are kept back, since the settings that came with them were refused."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from producer.source import Name
from schemas.names import TablePattern
from schemas.table_settings import Section


@dataclass(frozen=True)
class Hold:
    oid: int
    columns: tuple[str, ...]
    pattern: str  # of the settings
    fault: str

    def is_answered_by(self, patterns: Iterable[str], table: Name, section: Section, *, is_informed: bool) -> bool:
        """Whether these settings decide on its columns. `is_informed` if their author could know of the refusal.

        Other settings for the table, or another wildcard, may not have been meant for them.
        """
        parsed = (TablePattern.parse(text) for text in patterns)
        if not any(
            each.text == self.pattern or (each.is_exact and each.matches(table.schema, table.name)) for each in parsed
        ):
            return False
        private = {*section.get("exclude", ()), *section.get("hash", ())}
        is_deliberate = not section or section.get("columns") or private.intersection(self.columns)
        return private.issuperset(self.columns) or bool(is_informed and is_deliberate)


def fault_of(holds: Collection[Hold], table: str) -> str:
    columns = ", ".join(column for hold in holds for column in hold.columns)
    faults = " ".join(dict.fromkeys(hold.fault for hold in holds))
    return (
        f"New columns of {table} may be private ({columns}), and their settings were refused ({faults}): "
        "add the table again and exclude or hash those that are, or add it with no settings to let them flow."
    )
