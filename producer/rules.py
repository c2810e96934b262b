"""Finds the settings that apply to a table, and the columns that they name.

Settings follow a table, and rules a column, through renames: each stays bound to what has once answered to its name.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from producer.bindings import Bindings, FullName
from producer.legacies import Legacy
from producer.source import Heap
from schemas.names import TablePattern, display_name, parse_regex
from schemas.settings import Settings
from schemas.table_settings import PRIVACY, Section, TableSettings, by_branch, merged


def named_columns(settings: TableSettings) -> Iterable[str]:
    lists = (settings.columns or (), settings.exclude, settings.hash, settings.partition_by, settings.cluster_by)
    return (name for names in (*lists, settings.types) for name in names)


@dataclass(frozen=True)
class Rules:
    """Of one source table, as the catalog has it now."""

    root: Heap
    branches: dict[str, TableSettings]
    bindings: Bindings
    required: frozenset[str]  # private columns that a section names for this very table
    has_lost_name: bool  # another table has a name under which it had settings

    def number_of(self, name: str) -> int | None:
        """The first column that had the name and is still there."""
        alive = {column.number for column in self.root.columns}
        return next((number for number in self.bindings.columns.get(name, ()) if number in alive), None)

    def present_name(self, name: str) -> str | None:
        return self.root.attributes[number - 1].name if (number := self.number_of(name)) else None

    def all_named(self, names: Iterable[str]) -> set[int]:
        """Every column that has had one of these names, since any may hold private values."""
        return {number for name in names for number in self.bindings.columns.get(name, ())}

    def hidden(self, settings: Settings, own: TableSettings, key: Collection[str]) -> frozenset[int]:
        def matched(regexes: Sequence[str]) -> set[int]:
            return {number for regex in regexes for number in self.bindings.regexes[regex]}

        shown = {column.number for column in self.root.columns}
        if own.columns:
            shown.intersection_update(map(self.number_of, own.columns))
        if settings.include_columns:
            shown &= matched(settings.include_columns) | {c.number for c in self.root.columns if c.name in key}
        shown -= self.all_named(own.exclude) | matched(settings.exclude_columns)
        return frozenset(column.number for column in self.root.columns) - shown


class Rulebook:
    def __init__(
        self, settings: Settings, sections: Iterable[tuple[str, Section]], legacies: Mapping[str, Legacy]
    ) -> None:
        self._legacies = legacies
        self._regexes = (*settings.include_columns, *settings.exclude_columns)
        self._sections = [(TablePattern.parse(text), section) for text, section in sections]

    def _matching(self, name: FullName) -> list[tuple[TablePattern, Section]]:
        return [(pattern, section) for pattern, section in self._sections if pattern.matches(*name)]

    def rules_of(self, root: Heap, earlier: Bindings, taken: Collection[FullName]) -> Rules:
        """`taken` are the present names of all tables. One that has passed to another leaves only privacy behind."""
        name = root.name.schema, root.name.name
        if name not in earlier.names and (legacy := self._legacies.get(display_name(*name))):
            earlier = legacy.passed_to(root, earlier)
        names = [*(each for each in earlier.names if each != name), name]
        names = [each for each in names if self._regexes or self._matching(each)]
        lost = {each for each in names if each != name and each in taken}
        sections = (
            {key: value for key, value in section.items() if matched - lost or key in PRIVACY}
            for pattern, section in self._sections
            if (matched := {each for each in names if pattern.matches(*each)})
        )
        branches = by_branch(merged(sections))
        exact = merged(section for pattern, section in self._matching(name) if pattern.is_exact)
        required = frozenset(column for each in by_branch(exact).values() for column in (*each.exclude, *each.hash))
        return Rules(root, branches, self._bind(root, earlier, names, branches), required, bool(lost))

    def _bind(
        self, root: Heap, earlier: Bindings, names: list[FullName], branches: Mapping[str, TableSettings]
    ) -> Bindings:
        numbers = {column.name: [column.number] for column in root.columns}
        columns = {
            name: found
            for settings in branches.values()
            for name in named_columns(settings)
            if (found := tuple(dict.fromkeys([*earlier.columns.get(name, ()), *numbers.get(name, ())])))
        }
        whole = [(".".join((*name, column.name)), column.number) for name in names for column in root.columns]
        regexes = {
            regex: earlier.regexes.get(regex, frozenset()).union(
                n for text, n in whole if parse_regex(regex).fullmatch(text)
            )
            for regex in self._regexes
        }
        texts = {settings.where for settings in branches.values()}
        conditions = {text: bound for text, bound in earlier.conditions.items() if text in texts}
        return Bindings(tuple(names), columns, regexes, conditions)
