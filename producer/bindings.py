"""What the names in a table's settings have been found to mean."""

from dataclasses import dataclass, field

type FullName = tuple[str, str]


@dataclass(frozen=True)
class Bindings:
    """Of one source table."""

    names: tuple[FullName, ...] = ()  # those under which it has had settings, the newest last
    columns: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by name, the attnums that have had it in turn
    regexes: dict[str, frozenset[int]] = field(default_factory=dict)
    conditions: dict[str, dict[str, int]] = field(default_factory=dict)  # by the text of a `where`, its names' attnums
