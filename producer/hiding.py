"""Which columns `include_columns` and `exclude_columns` keep out of Kafka.

A rule is held against every name that a column has had, so renaming it or its table neither shows nor hides it.
"""

from collections.abc import Collection
from dataclasses import replace

from producer.source import Heap, SourceTable
from producer.vetting import Refusal, Verdict
from schemas.names import parse_regex
from schemas.settings import Settings

Names = dict[int, frozenset[str]]  # by attnum


def _rules(settings: Settings) -> tuple[set[str], set[str]]:
    return set(settings.include_columns), set(settings.exclude_columns)


def column_names(settings: Settings, root: Heap, earlier: Names) -> Names:
    """None are kept without rules. Dropped columns stay, since events that hold them may still come."""
    if not any(_rules(settings)):
        return {}
    now = {column.number: f"{root.name.schema}.{root.name.name}.{column.name}" for column in root.columns}
    return earlier | {number: earlier.get(number, frozenset()) | {name} for number, name in now.items()}


def hidden_columns(settings: Settings, root: Heap, names: Names, key: Collection[str]) -> frozenset[int]:
    included, excluded = (list(map(parse_regex, rules)) for rules in _rules(settings))
    key_numbers = {column.number for column in root.columns if column.name in key}

    def is_hidden(number: int) -> bool:
        is_included, is_excluded = (
            any(rule.fullmatch(name) for rule in rules for name in names[number]) for rules in (included, excluded)
        )
        return is_excluded or bool(included and not is_included and number not in key_numbers)

    return frozenset(filter(is_hidden, names))


def refusing_hidden_key(verdict: Verdict, table: SourceTable, hidden: Collection[int]) -> Verdict:
    for column in table.root.columns:
        if column.number in hidden and column.name in verdict.key:
            cause = f"The excluded column {column.name} is in the key of {table.root.name}, which every event holds"
            refusal = Refusal(cause, advice="give the table another replica identity, or change exclude_columns.")
            return replace(verdict, refusals=dict.fromkeys(table.heaps, refusal))
    return verdict
