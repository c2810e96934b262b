"""Lets a table that takes another's name find the columns that were renamed under its rules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from producer.bindings import Bindings
from producer.source import Heap, Reading
from schemas.names import display_name, parse_regex


@dataclass(frozen=True)
class Legacy:
    bindings: Bindings
    spellings: dict[int, str]  # the last name of each bound column

    def passed_to(self, heir: Heap, own: Bindings) -> Bindings:
        by_name = {column.name: column.number for column in heir.columns}
        numbers = {old: by_name[name] for old, name in self.spellings.items() if name in by_name}

        def moved(olds: Iterable[int]) -> list[int]:
            return [numbers[old] for old in olds if old in numbers]

        old = self.bindings
        columns = {name: (*moved(olds), *own.columns.get(name, ())) for name, olds in old.columns.items()}
        regexes = {text: frozenset((*moved(olds), *own.regexes.get(text, ()))) for text, olds in old.regexes.items()}
        conditions = {
            text: {name: numbers[number] for name, number in bound.items() if number in numbers}
            for text, bound in old.conditions.items()
        }
        return replace(
            own, columns=own.columns | columns, regexes=own.regexes | regexes, conditions=conditions | own.conditions
        )


def legacies_after(
    reading: Reading, bindings: Mapping[int, Bindings], earlier: Mapping[str, Legacy]
) -> dict[str, Legacy]:
    """By table name, from the table that has it, or else had it last. They outlast a table that is dropped."""
    found: dict[str, Legacy | None] = dict(earlier)
    roots = (reading.tables[oid].root for oid in sorted(reading.tables.keys() & bindings.keys()))
    had = [(display_name(*name), root) for root in roots for name in bindings[root.name.oid].names]
    for name, root in sorted(had, key=lambda each: each[0] == str(each[1].name)):
        found[name] = _legacy_of(root, bindings[root.name.oid])
    return {name: legacy for name, legacy in found.items() if legacy}


def _legacy_of(root: Heap, bindings: Bindings) -> Legacy | None:
    """None where names alone would do."""
    present = {column.number: column.name for column in root.columns}
    named = [(name, number) for name, numbers in bindings.columns.items() for number in numbers]
    named += [pair for bound in bindings.conditions.values() for pair in bound.items()]
    matched = [(parse_regex(text), number) for text, numbers in bindings.regexes.items() for number in numbers]
    is_renamed = any(present.get(number, name) != name for name, number in named) or any(
        number in present and not regex.fullmatch(f"{root.name.schema}.{root.name.name}.{present[number]}")
        for regex, number in matched
    )
    spellings = {number: present[number] for _, number in (*named, *matched) if number in present}
    return Legacy(bindings, spellings) if is_renamed else None
